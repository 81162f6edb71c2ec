"""Device selection for commands that do not rasterize."""

from unittest.mock import MagicMock

import pytest
import torch

from splatkin import SplatkinError
from splatkin.splat import device


@pytest.fixture(autouse=True)
def gpu_without_triton(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", MagicMock())
    monkeypatch.setattr(device, "run_self_test", lambda _: "the triton package is not installed")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_cuda_needs_triton_only_for_rasterizer(name):
    assert device.choose_device(name, needs_rasterizer=False).type == "cuda"
    with pytest.raises(SplatkinError, match="triton"):
        device.choose_device("cuda")


def test_auto_selects_cpu_if_pytorch_cannot_run_on_gpu():
    torch.ones.side_effect = RuntimeError("no kernel image is available")
    with pytest.warns(UserWarning, match="no kernel image"):
        assert device.choose_device("auto", needs_rasterizer=False).type == "cpu"
