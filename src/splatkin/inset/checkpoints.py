"""Load StyleGAN2 generators from the common checkpoint formats, without executing any code that a file contains."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import check_values
from splatkin.errors import SplatkinError
from splatkin.inset.generator_keys import (
    AFFINE,
    AFFINE_BIAS,
    AFFINE_WEIGHT,
    BIAS,
    CONSTANT_INPUT_KEY,
    CONVOLUTION,
    MEAN_LATENT_KEY,
    NOISE,
    NOISE_STRENGTH,
    TO_RGB,
    UPSAMPLING_CONVOLUTION,
    WEIGHT,
    format_mapping_layer,
    format_synthesis_layer,
)
from splatkin.inset.stylegan import FILTER_TAPS, MAPPING_LR_MULTIPLIER, StyleGAN2
from splatkin.io.pickles import read_pickle, read_torch_checkpoint
from splatkin.io.read import read_safetensors, wrap_read_errors
from splatkin.limits import MAX_GENERATOR_WIDTH, check_limit
from splatkin.option_types import PathLike

_FILE_DESCRIPTION = (
    "a StyleGAN2 generator (NVIDIA's or StyleGAN-Human's .pkl, rosinality's .pt, or a recipe's .safetensors)"
)
_MAX_NAME_LENGTH = 100
_MAX_BLOCK_INDEX = 32  # Bounds the shift that turns an untrusted layer index into a resolution.
_STYLEGAN3_KEY = "synthesis.input.weight"

# NVIDIA's settings that cannot be inferred from the weights' shapes, with the only values that are implemented.
_SUPPORTED_SYNTHESIS_SETTINGS = {
    "activation": "lrelu",
    "nonlinearity": "lrelu",
    "mapping_nonlinearity": "lrelu",
    "architecture": "skip",
}
_SUPPORTED_MAPPING_SETTINGS = {"activation": "lrelu", "bias_gain": MAPPING_LR_MULTIPLIER}
_SUPPORTED_TENSORFLOW_SETTINGS = _SUPPORTED_SYNTHESIS_SETTINGS | {
    "mapping_lrmul": MAPPING_LR_MULTIPLIER,
    "resample_kernel": [1, 3, 3, 1],
    "normalize_latents": True,
}

# From the names in other formats to those of `generator_keys`.
_ROSINALITY_PARAMETERS = {
    "conv.weight": WEIGHT,
    "conv.modulation.weight": AFFINE_WEIGHT,
    "conv.modulation.bias": AFFINE_BIAS,
    "activate.bias": BIAS,
    "bias": BIAS,
    "noise.weight": NOISE_STRENGTH,
}
_TENSORFLOW_LAYERS = {"Conv": CONVOLUTION, "Conv1": CONVOLUTION, "Conv0_up": UPSAMPLING_CONVOLUTION, "ToRGB": TO_RGB}


def load_generator(path: PathLike) -> StyleGAN2:
    """Load the generator at `path`. If the file has both, load the moving average and not the training weights."""
    path = Path(path)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise SplatkinError(f"{path} is not a file. Give {_FILE_DESCRIPTION}.")
    if suffix not in (".pkl", ".pt", ".pth", ".safetensors"):
        raise SplatkinError(f"{path} has the unsupported extension {path.suffix!r}. Give {_FILE_DESCRIPTION}.")
    with wrap_read_errors(path, _FILE_DESCRIPTION):
        conv_clamp = None
        if suffix == ".pkl":
            tensors, conv_clamp = _read_nvidia_pickle(path)
        elif suffix == ".safetensors":
            tensors, _ = read_safetensors(path)
        else:
            tensors = _read_rosinality_checkpoint(path)
        _check_tensor_sizes(tensors, path.stat().st_size)
        if _STYLEGAN3_KEY in tensors:
            raise ValueError("it is a StyleGAN3, which is not supported")
        for key in [key for key in tensors if key.endswith(("resample_filter", ".kernel"))]:
            if not _is_supported_filter(tensors.pop(key).float()):
                raise ValueError(f"the resampling filter must be 1, 3, 3, 1, but {key[:_MAX_NAME_LENGTH]} differs")
        tensors = {key: tensor.detach().float() for key, tensor in tensors.items()}
        check_values(*tensors.values(), np.array(conv_clamp or 0))
        return StyleGAN2.from_tensors(tensors, conv_clamp)


def _check_tensor_sizes(tensors: Mapping[str, Tensor], file_size: int) -> None:
    element_count = sum(tensor.numel() for tensor in tensors.values())
    if element_count > file_size:
        raise ValueError(f"its tensors expand to {element_count:,} values, more than its {file_size:,} bytes can store")
    dimensions = {size for tensor in tensors.values() for size in tensor.shape}
    if 0 in dimensions:
        raise ValueError("it contains an empty tensor")
    check_limit(max(dimensions, default=0), MAX_GENERATOR_WIDTH, "channels or pixels per side")


def _is_supported_filter(kernel: Tensor) -> bool:
    expected = torch.outer(FILTER_TAPS, FILTER_TAPS)
    return kernel.shape == expected.shape and torch.allclose(expected.sum() * kernel / kernel.sum(), expected)


def _check_settings(settings: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    for name, value in supported.items():
        if settings.get(name, value) != value:
            raise ValueError(f"its {name} is {str(settings[name])[:40]}, and only {value} is implemented")


def _read_nvidia_pickle(path: Path) -> tuple[dict[str, Tensor], float | None]:
    """Return the tensors and the `conv_clamp` of a pickle written by NVIDIA's PyTorch or TensorFlow code."""
    # TensorFlow's pickle is a tuple of the generator, the discriminator and, at index 2, the moving average.
    entries = read_pickle(path, "G_ema", "2")
    if tensorflow_network := entries.get("2"):
        settings = tensorflow_network["static_kwargs"]
        _check_settings(settings, _SUPPORTED_TENSORFLOW_SETTINGS)
        arrays = dict(_convert_tensorflow_variables(tensorflow_network))
        conv_clamp = settings.get("conv_clamp")
    else:
        modules = dict(_iter_modules(entries["G_ema"], ""))
        for prefix, module in modules.items():
            if re.fullmatch(r"synthesis\.b\d+\.(conv\d\.)?", prefix):
                _check_settings(module, _SUPPORTED_SYNTHESIS_SETTINGS)
            elif prefix.startswith("mapping.fc"):
                _check_settings(module, _SUPPORTED_MAPPING_SETTINGS)
        arrays = {
            prefix + name[:_MAX_NAME_LENGTH]: value
            for prefix, module in modules.items()
            for name, value in (module["_parameters"] | module["_buffers"]).items()
            if value is not None
        }
        conv_clamp = modules.get(f"{_format_convolution_layer(0)}.", {}).get("conv_clamp")
    tensors = {key: torch.from_numpy(np.array(array, np.float32)) for key, array in arrays.items()}
    return tensors, None if conv_clamp is None else float(conv_clamp)


def _iter_modules(module: dict[str, Any], prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the key prefix and the pickled state of `module` and of each of its descendants."""
    if len(prefix) > _MAX_NAME_LENGTH:
        raise ValueError(f"module names must have at most {_MAX_NAME_LENGTH} characters, got {len(prefix):,}")
    yield prefix, module
    for name, child in module["_modules"].items():
        yield from _iter_modules(child, f"{prefix}{name}.")


def _convert_tensorflow_variables(network: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the variables of `network` with the keys and the axis order of `generator_keys`."""
    variables = list(network["variables"])
    for component in network["components"].values():
        variables.extend(component["variables"])
    for name, value in variables:
        # "Dense0/weight" gives ["Dense", "0", "weight"], and "8x8/Conv1/bias" gives ["8", "Conv1", "bias"].
        separated = re.sub(r"^(Dense|noise)(?=\d)|x\d+", r"\1 ", name)
        match re.findall(r"\d+|[^\W\d]\w*", separated):
            case ["lod"]:
                pass
            case ["dlatent_avg"]:
                yield MEAN_LATENT_KEY, value
            case ["Dense", index, parameter]:
                yield f"{format_mapping_layer(int(index))}.{parameter}", value.T
            case ["noise", index]:
                yield _format_noise_key(int(index)), value[0, 0]
            case ["4", "Const", "const"]:
                yield CONSTANT_INPUT_KEY, value[0]
            case [resolution, layer, parameter] if layer in _TENSORFLOW_LAYERS:
                if parameter == "weight":
                    if layer == "Conv0_up":
                        value = value[::-1, ::-1]
                    value = value.transpose(3, 2, 0, 1)
                elif parameter == "mod_bias":
                    value = value + 1
                elif parameter.startswith("mod_"):
                    value = value.T
                parameter = parameter.replace("mod_", f"{AFFINE}.")
                yield f"synthesis.b{resolution}.{_TENSORFLOW_LAYERS[layer]}.{parameter}", value
            case _:
                yield name, value


def _format_convolution_layer(convolution_index: int) -> str:
    """Return the key prefix of a convolution. Index 0 is the only one of the first block; later blocks have two."""
    block_index = min((convolution_index + 1) // 2, _MAX_BLOCK_INDEX)
    return format_synthesis_layer(block_index, UPSAMPLING_CONVOLUTION if convolution_index % 2 else CONVOLUTION)


def _format_noise_key(convolution_index: int) -> str:
    return f"{_format_convolution_layer(convolution_index)}.{NOISE}"


def _read_rosinality_checkpoint(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        checkpoint = read_torch_checkpoint(file)
    state = checkpoint.get("g_ema", checkpoint)
    tensors = dict(_convert_rosinality_tensor(name, value) for name, value in state.items() if torch.is_tensor(value))
    if "latent_avg" in checkpoint:
        tensors[MEAN_LATENT_KEY] = checkpoint["latent_avg"].flatten()
    return tensors


def _convert_rosinality_tensor(name: str, value: Tensor) -> tuple[str, Tensor]:
    """Return one entry of rosinality's state dict with the key and the shape of `generator_keys`."""
    match name.split("."):
        case ["style", index, parameter]:
            return f"{format_mapping_layer(int(index) - 1)}.{parameter}", value
        case ["input", "input"]:
            return CONSTANT_INPUT_KEY, value[0]
        case ["noises", noise_name]:
            return _format_noise_key(int(noise_name.removeprefix("noise_"))), value[0, 0]
        case ["conv1", *parameter_path]:
            layer = _format_convolution_layer(0)
        case ["convs", index, *parameter_path]:
            layer = _format_convolution_layer(int(index) + 1)
        case ["to_rgb1", *parameter_path]:
            layer = format_synthesis_layer(0, TO_RGB)
        case ["to_rgbs", index, *parameter_path]:
            layer = format_synthesis_layer(min(int(index), _MAX_BLOCK_INDEX) + 1, TO_RGB)
        case _:
            return name, value
    parameter = ".".join(parameter_path)
    parameter = _ROSINALITY_PARAMETERS.get(parameter, parameter)
    if parameter in (WEIGHT, NOISE_STRENGTH):
        value = value[0]
    elif parameter == BIAS:
        value = value.flatten()
    return f"{layer}.{parameter}", value
