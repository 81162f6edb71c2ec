"""Published weights are verified and cached, and trained weights are validated. Downloads use a loopback server."""

import hashlib
import io
import os
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch

from splatkin import LPIPS, SplatkinError
from splatkin.io.download import Download
from splatkin.io.model_files import get_user_models_directory
from splatkin.io.read import get_cache_directory, read_safetensors
from splatkin.metrics.lpips import BACKBONES, Weights
from splatkin.metrics.lpips.weights import _BACKBONE_SOURCES, _hash_tensors, load_published_backbone

RELEASED_WEIGHTS = Path(__file__).parents[1] / "released/lpips-weights.safetensors"


def make_random_backbone(net="squeeze"):
    return {name: torch.randn(shape) for name, shape in BACKBONES[net].get_parameter_shapes().items()}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves `server.content`. It records each Range header in `server.ranges` but ignores it, as some servers do."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.ranges.append(self.headers["Range"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.content)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.ranges = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("SPLATKIN_MODELS", "")
    monkeypatch.setenv("SPLATKIN_CACHE", str(tmp_path))
    yield server
    server.shutdown()
    server.server_close()


def serve_backbone(server, monkeypatch, backbone, suffix, tensors_sha256=None):
    """Serve `backbone` followed by an unused classifier, as in the real files. Return the download's size in bytes."""
    tensors = backbone | {"head.weight": torch.randn(1000)}
    if suffix == ".pth":
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        server.content = buffer.getvalue()
        downloaded = server.content
    else:
        server.content = safetensors.torch.save(tensors)
        downloaded = server.content[: -tensors["head.weight"].nbytes]
    download = Download(f"{{hub}}/model{suffix}", len(downloaded), hashlib.sha256(downloaded).hexdigest())
    source = replace(_BACKBONE_SOURCES["squeeze"], download=download, tensors_sha256=tensors_sha256)
    monkeypatch.setitem(_BACKBONE_SOURCES, "squeeze", source)
    return len(downloaded)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_backbone_is_downloaded_once_and_cached_without_classifier(server, monkeypatch, tmp_path, suffix):
    backbone = make_random_backbone()
    byte_count = serve_backbone(server, monkeypatch, backbone, suffix, _hash_tensors(backbone))
    for _ in range(2):
        torch.testing.assert_close(load_published_backbone("squeeze"), backbone)
    assert server.ranges == [f"bytes=0-{byte_count - 1}"]
    [cache_path] = (tmp_path / "models").iterdir()
    assert cache_path.name == "squeeze-trunk.safetensors"
    assert safetensors.torch.load_file(cache_path).keys() == backbone.keys()

    # A corrupt cache file is replaced.
    cache_path.write_bytes(cache_path.read_bytes()[:-4] + b"flip")
    torch.testing.assert_close(load_published_backbone("squeeze"), backbone)


def test_backbone_without_tensor_digest_is_verified_against_file_digest(server, monkeypatch, tmp_path):
    backbone = make_random_backbone()
    serve_backbone(server, monkeypatch, backbone, ".pth")
    other_backbone = make_random_backbone()
    (tmp_path / "models").mkdir()
    torch.save(other_backbone, tmp_path / "models/squeezenet1_1-b8a52dc0.pth")
    metadata = {"sha256": _hash_tensors(other_backbone)}
    safetensors.torch.save_file(other_backbone, tmp_path / "models/squeeze-trunk.safetensors", metadata)
    for _ in range(2):
        torch.testing.assert_close(load_published_backbone("squeeze"), backbone)
    assert len(server.ranges) == 1


def test_trained_weights_with_unknown_net_are_rejected(tmp_path):
    path = tmp_path / "trained.safetensors"
    header = '{"version": 1, "net": "resnet", "origin": "lin"}'
    safetensors.torch.save_file({"linear.0": torch.ones(64)}, path, {"splatkin_lpips": header})
    with pytest.raises(SplatkinError, match="net must be one of alex, vgg, squeeze, got 'resnet'"):
        Weights.load(path)


def test_truncated_download_is_not_cached(server, monkeypatch, tmp_path):
    serve_backbone(server, monkeypatch, make_random_backbone(), ".pth")
    server.content = server.content[:-1]
    with pytest.raises(SplatkinError, match="truncated or has the wrong checksum"):
        load_published_backbone("squeeze")
    assert not any(tmp_path.iterdir())


def test_backbone_loads_from_torchvision_file_in_user_directory(server, monkeypatch, tmp_path):
    backbone = make_random_backbone()
    serve_backbone(server, monkeypatch, backbone, ".pth")
    monkeypatch.setenv("SPLATKIN_MODELS", str(tmp_path))
    with pytest.raises(SplatkinError, match=r"has no squeezenet1_1-b8a52dc0\.pth"):
        load_published_backbone("squeeze")
    (tmp_path / "squeezenet1_1-b8a52dc0.pth").write_bytes(server.content)
    torch.testing.assert_close(load_published_backbone("squeeze"), backbone)
    assert not server.ranges


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_user_directory_accepts_resaved_backbone_and_rejects_other_content(monkeypatch, tmp_path):
    published = Weights.load_published("vgg")
    shutil.copy((get_user_models_directory() or get_cache_directory() / "models") / "vgg.pth", tmp_path)
    monkeypatch.setenv("SPLATKIN_MODELS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    torch.save(dict(published.backbone), "vgg16-397923af.pth")
    assert LPIPS().label == "LPIPS (vgg, standard)"
    for content, message in (
        (make_random_backbone("vgg"), "does not match torchvision's"),
        ({}, "no entry"),
        (CreatesDirectoryWhenUnpickled(), "other than tensors"),
    ):
        torch.save(content, "vgg16-397923af.pth")
        with pytest.raises(SplatkinError, match=message):
            LPIPS()
    assert not os.path.exists("executed")


def test_released_weights_file_loads_completely_and_saves_identically(tmp_path):
    stored = safetensors.torch.load_file(RELEASED_WEIGHTS)
    metric = LPIPS(weights=RELEASED_WEIGHTS)
    assert metric.label == "LPIPS (vgg, standard, lin weights from lpips-weights.safetensors)"
    loaded = {f"linear.{tap}": weight for tap, weight in enumerate(metric.weights.linear)}
    torch.testing.assert_close(loaded, stored, rtol=0, atol=0)
    torch.testing.assert_close(metric.weights.backbone, load_published_backbone("vgg"), rtol=0, atol=0)

    path = tmp_path / "saved.safetensors"
    replace(metric.weights, origin="lin").save(path, include_backbone=False)
    assert path.read_bytes() == RELEASED_WEIGHTS.read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear.6": None}, "no entry"),
        ({"features.0.bias": None}, "features.0.bias does not match"),
        ({"classifier.weight": torch.ones(1)}, "classifier.weight does not match"),
        ({"linear.0": torch.ones(63)}, "linear weights do not match"),
        ({"linear.0": -torch.ones(64)}, "negative"),
        ({"features.0.bias": torch.ones(64) / 0}, "finite"),
    ],
)
def test_trained_weights_are_validated_on_load(tmp_path, changes, message):
    path = tmp_path / "trained.safetensors"
    linear = [torch.rand(count) for count in BACKBONES["squeeze"].tap_channels]
    Weights("squeeze", make_random_backbone(), linear, "tune").save(path, include_backbone=True)
    assert LPIPS(weights=path).label == "LPIPS (squeeze, standard, tune weights from trained.safetensors)"
    with pytest.raises(SplatkinError, match="for the squeeze backbone"):
        LPIPS("vgg", weights=path)

    tensors, metadata = read_safetensors(path)
    changed_tensors = {key: tensor for key, tensor in (tensors | changes).items() if tensor is not None}
    safetensors.torch.save_file(changed_tensors, path, metadata)
    with pytest.raises(SplatkinError, match=message):
        LPIPS(weights=path)
