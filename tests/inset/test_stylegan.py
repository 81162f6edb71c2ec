"""`StyleGAN2` against NVIDIA's and rosinality's code, on random weights, through the files that their code writes."""

import argparse
import importlib
import pickle
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from splatkin import SplatkinError
from splatkin.inset import load_generator
from splatkin_dev.smpl_files import PickledInstance, encode_python2_pickle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:modelscope", "ignore::FutureWarning")
LATENT_SIZE = 12
NVIDIA_SETTINGS = {
    "z_dim": 10,
    "c_dim": 0,
    "w_dim": LATENT_SIZE,
    "img_resolution": 32,
    "img_channels": 3,
    "num_fp16_res": 0,
    "channel_base": 128,
    "channel_max": 16,
    "mapping_kwargs": {"num_layers": 3},
}


def import_modelscope_module(name):
    """Import ModelScope's copy of a reference implementation, without running its packages' `__init__` files."""
    root = Path(find_spec("modelscope").submodule_search_locations[0])
    parts = name.split(".")
    for package in (["ops"], *(parts[:length] for length in range(len(parts)))):
        stub = ModuleType(".".join(["modelscope", *package]))
        stub.__path__ = [str(root.joinpath(*package))]
        stub.__spec__ = find_spec("modelscope")
        sys.modules.setdefault(stub.__name__, stub)
    return importlib.import_module(f"modelscope.{name}")


def add_parameter_noise(network):
    """Biases and noise strengths are initialized to zero, which would hide an error in their handling."""
    for parameter in network.requires_grad_(False).parameters():
        parameter += 0.3 * torch.randn_like(parameter) * max(float(parameter.abs().mean()), 1)
    return network.eval()


def make_nvidia_network(**overrides):
    torch.manual_seed(0)
    module = import_modelscope_module("models.cv.image_control_3d_portrait.network.networks_stylegan2")
    network = add_parameter_noise(module.Generator(**NVIDIA_SETTINGS | overrides))
    network.mapping.w_avg.normal_()
    return network


def make_rosinality_network():
    torch.manual_seed(0)
    module = import_modelscope_module("models.cv.face_generation.stylegan2")
    return add_parameter_noise(module.Generator(16, LATENT_SIZE, 2))


def write_nvidia_pickle(directory, network, protocol=4):
    path = directory / "network.pkl"
    path.write_bytes(pickle.dumps({"G": None, "G_ema": network, "augment_pipe": None}, protocol))
    return path


def assert_matches_reference(generator, run_reference, layer_count):
    """Compare images and latent gradients. `run_reference` maps latents to (N, 3, H, W) images from -1 to 1."""
    latents = torch.randn(2, layer_count, LATENT_SIZE, requires_grad=True)
    channel_weights = torch.randn(3)
    actual = generator(latents)
    expected = (0.5 + 0.5 * run_reference(latents)).movedim(1, -1)
    assert generator.layers == layer_count
    assert generator.size_px == expected.shape[2:0:-1]
    assert expected.std() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad((images.sin() * channel_weights).mean(), latents)[0] for images in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(("conv_clamp", "protocol"), [(None, 3), (1.5, 4)])
def test_load_generator_matches_nvidia_pickle(tmp_path, conv_clamp, protocol):
    network = make_nvidia_network(conv_clamp=conv_clamp)
    generator = load_generator(write_nvidia_pickle(tmp_path, network, protocol))
    assert_matches_reference(generator, partial(network.synthesis, noise_mode="const"), network.num_ws)
    codes = torch.randn(5, 10, generator=torch.Generator().manual_seed(7))
    torch.testing.assert_close(generator.sample(7, 0.6, 5), network.mapping(codes, None, truncation_psi=0.6)[:, 0])


def test_load_generator_supports_non_square_images(tmp_path, monkeypatch):
    network = make_nvidia_network()
    for name, tensor in network.synthesis.state_dict(keep_vars=True).items():
        if name.endswith("const"):
            tensor.data = tensor.data[..., : tensor.shape[-1] // 2].clone()
    misc_module = import_modelscope_module("ops.image_control_3d_portrait.torch_utils.misc")
    monkeypatch.setattr(misc_module, "assert_shape", lambda *_: None)
    generator = load_generator(write_nvidia_pickle(tmp_path, network))
    assert generator.size_px == (16, 32)
    assert_matches_reference(generator, partial(network.synthesis, noise_mode="const"), network.num_ws)


def test_load_generator_does_not_execute_pickled_source(tmp_path, monkeypatch):
    network = make_nvidia_network()
    monkeypatch.setattr(type(network), "_orig_module_src", f"open({str(tmp_path / 'touched')!r}, 'w')")
    path = write_nvidia_pickle(tmp_path, network)
    assert b"touched" in path.read_bytes()
    assert load_generator(path).size_px == (32, 32)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("has_mean_latent", [True, False])
def test_load_generator_matches_rosinality_checkpoint(tmp_path, has_mean_latent):
    network = make_rosinality_network()
    mean_latent = network.mean_latent(40_000)[0]
    extra_entries = {"latent_avg": mean_latent} if has_mean_latent else {"args": argparse.Namespace(size=16), "g": {}}
    torch.save({"g_ema": network.state_dict(), **extra_entries}, tmp_path / "550000.pt")
    generator = load_generator(tmp_path / "550000.pt")
    assert_matches_reference(
        generator, lambda latents: network([latents], input_is_latent=True, randomize_noise=False)[0], 6
    )
    codes = torch.randn(3, LATENT_SIZE)
    torch.testing.assert_close(generator.map_codes(codes), network.style(codes))
    torch.testing.assert_close(generator.mean_latent, mean_latent, atol=0 if has_mean_latent else 0.06, rtol=0)


def test_load_generator_seeds_missing_noise_deterministically(tmp_path):
    network = make_rosinality_network()
    latents = torch.randn(6, LATENT_SIZE)
    state = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("noises")}
    path = tmp_path / "old.pt"
    torch.save({"g_ema": state}, path)
    assert load_generator(path)(latents).equal(load_generator(path)(latents))


def test_load_generator_rejects_tensor_larger_than_its_file(tmp_path):
    torch.save({"g_ema": {"input.input": torch.zeros(1).expand(1, 10**6, 10**6)}}, tmp_path / "huge.pt")
    with pytest.raises(SplatkinError, match="expand to"):
        load_generator(tmp_path / "huge.pt")


def encode_tensorflow_pickle(network, **settings):
    """Written from the description of that layout, because no file from TensorFlow was available."""
    mapping_variables = []
    for index in range(3):
        layer = getattr(network.mapping, f"fc{index}")
        mapping_variables.append((f"Dense{index}/weight", layer.weight.numpy().T))
        mapping_variables.append((f"Dense{index}/bias", layer.bias.numpy()))
    synthesis_variables = [("4x4/Const/const", network.synthesis.b4.const.numpy()[None])]
    noise_variables = []
    for size in (4, 8, 16, 32):
        block = getattr(network.synthesis, f"b{size}")
        layers = {"Conv": block.conv1} if size == 4 else {"Conv0_up": block.conv0, "Conv1": block.conv1}
        for name, layer in (layers | {"ToRGB": block.torgb}).items():
            weight = layer.weight.flip(2, 3) if name == "Conv0_up" else layer.weight
            parameters = {
                "weight": weight.permute(2, 3, 1, 0),
                "bias": layer.bias,
                "mod_weight": layer.affine.weight.T,
                "mod_bias": layer.affine.bias - 1,
            }
            if name != "ToRGB":
                parameters["noise_strength"] = layer.noise_strength
                noise_variables.append((f"noise{len(noise_variables)}", layer.noise_const.numpy()[None, None]))
            synthesis_variables += [(f"{size}x{size}/{name}/{key}", value.numpy()) for key, value in parameters.items()]

    def make_network(variables, **components):
        state = {"version": 4, "static_kwargs": settings, "components": components, "variables": variables}
        return PickledInstance("dnnlib.tflib.network.Network", state)

    moving_average = make_network(
        [("lod", np.float32(0)), ("dlatent_avg", network.mapping.w_avg.numpy())],
        synthesis=make_network(noise_variables + synthesis_variables),
        mapping=make_network(mapping_variables),
    )
    return encode_python2_pickle((make_network([]), make_network([]), moving_average))


def test_load_generator_matches_tensorflow_pickle(tmp_path):
    network = make_nvidia_network(conv_clamp=None)
    path = tmp_path / "old.pkl"
    path.write_bytes(encode_tensorflow_pickle(network, resolution=32))
    generator = load_generator(path)
    assert_matches_reference(generator, partial(network.synthesis, noise_mode="const"), 8)
    codes = torch.randn(3, 10)
    torch.testing.assert_close(generator.map_codes(codes), network.mapping(codes, None)[:, 0])


def test_load_generator_rejects_unsupported_tensorflow_setting(tmp_path):
    path = tmp_path / "old.pkl"
    path.write_bytes(encode_tensorflow_pickle(make_nvidia_network(conv_clamp=None), mapping_lrmul=0.1))
    with pytest.raises(SplatkinError, match=r"mapping_lrmul is 0\.1"):
        load_generator(path)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"c_dim": 5}, "mapping.embed"),
        ({"architecture": "resnet"}, "architecture is resnet"),
        ({"activation": "relu"}, "activation is relu"),
        ({"resample_filter": [1, 2, 2, 1]}, "filter"),
        ({"img_channels": 1}, "torgb has shape"),
        ({"mapping_kwargs": {"lr_multiplier": 1}}, "bias_gain"),
    ],
)
def test_load_generator_rejects_unsupported_architecture_by_name(tmp_path, overrides, cause):
    with pytest.raises(SplatkinError, match=cause):
        load_generator(write_nvidia_pickle(tmp_path, make_nvidia_network(**overrides)))


def test_load_generator_names_supported_formats_for_invalid_file(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    torch.save([1], tmp_path / "list.pt")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"G_ema": 3}))
    for name in ("empty.pt", "empty.pkl", "empty.safetensors", "photo.jpg"):
        (tmp_path / name).touch()
    for path in [*tmp_path.iterdir(), tmp_path / "absent.pkl"]:
        with pytest.raises(SplatkinError, match=r"a StyleGAN2 generator \(NVIDIA's"):
            load_generator(path)
