"""The StyleGAN2 generator (Karras et al. 2020), for any image width and height, with fixed noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, leaky_relu, linear

from splatkin.arrays import check_shapes
from splatkin.compute.devices import get_device_constant
from splatkin.inset.generator_keys import (
    AFFINE,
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
from splatkin.limits import MAX_GENERATOR_WIDTH

MAPPING_LR_MULTIPLIER = 0.01
FILTER_TAPS = torch.tensor([1.0, 3, 3, 1])
# Sums to 4, which compensates for the zeros that upsampling inserts.
_UPSAMPLING_FILTER = torch.outer(FILTER_TAPS / 4, FILTER_TAPS / 4)
_LEAKY_RELU_SLOPE = 0.2
_ACTIVATION_GAIN = math.sqrt(2)
_MEAN_SAMPLE_COUNT = 10_000
_SPREAD_SAMPLE_COUNT = 1000


@dataclass(frozen=True, eq=False)
class _Linear:
    weight: Tensor  # (out, in)
    bias: Tensor  # (out,)

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class _ModulatedConvolution:
    """The styles scale the features instead of the weights, so that a whole batch shares one convolution."""

    affine: _Linear
    weight: Tensor  # (out, in, 3, 3), or (in, out, 3, 3) if `is_upsampling`
    squared_norms: Tensor  # (out, in): of each 3 × 3 kernel, for demodulation
    bias: Tensor  # (out, 1, 1)
    noise: Tensor  # (height, width)
    is_upsampling: bool

    def __call__(self, features: Tensor, latent: Tensor) -> Tensor:
        styles = self.affine(latent)
        features = features * styles[:, :, None, None]
        if self.is_upsampling:
            features = conv_transpose2d(features, self.weight, stride=2)
            features = conv2d(features, _get_upsampling_filter(features), padding=1, groups=features.shape[1])
        else:
            features = conv2d(features, self.weight, padding=1)
        demodulation = _ACTIVATION_GAIN * (linear(styles.square(), self.squared_norms) + 1e-8).rsqrt()
        features = (features * demodulation[:, :, None, None]).add_(_ACTIVATION_GAIN * self.bias)
        return leaky_relu(features.add_(self.noise, alpha=_ACTIVATION_GAIN), _LEAKY_RELU_SLOPE, inplace=True)


@dataclass(frozen=True, eq=False)
class _SynthesisBlock:
    convolutions: list[_ModulatedConvolution]
    rgb_affine: _Linear
    rgb_projection: _Linear

    def to_rgb(self, features: Tensor, latent: Tensor) -> Tensor:
        weights = self.rgb_projection.weight * self.rgb_affine(latent)[:, None]
        colors = features.flatten(2).mT @ weights.mT + self.rgb_projection.bias
        return colors.mT.unflatten(2, features.shape[2:])


@dataclass(frozen=True, eq=False)
class StyleGAN2:
    mapping: list[_Linear]
    constant_input: Tensor  # (C, height, width)
    blocks: list[_SynthesisBlock]
    mean_latent: Tensor  # (D,)
    conv_clamp: float | None = None  # The bound on the magnitude of each layer's output, if any.

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor], conv_clamp: float | None = None) -> "StyleGAN2":
        """Build a generator that is differentiable with respect to `tensors`, which follow `generator_keys`.

        Raises KeyError for a missing tensor, and ValueError for an unexpected tensor or shape.
        """
        remaining = dict(tensors)
        constant_input = remaining.pop(CONSTANT_INPUT_KEY)
        mapping = _pop_mapping_network(remaining)
        check_shapes(const=(constant_input, "C H W"))
        latent_size = len(mapping[-1].bias)
        blocks = _pop_synthesis_blocks(remaining, tuple(constant_input.shape), latent_size)
        mean_latent = remaining.pop(MEAN_LATENT_KEY, None)
        if mean_latent is None:
            mean_latent = _run_mapping_network(mapping, _sample_codes(_MEAN_SAMPLE_COUNT, mapping[0], seed=0)).mean(0)
        check_shapes(w_avg=(mean_latent, f"{latent_size}"))
        if remaining:
            raise ValueError(f"it has tensors that plain StyleGAN2 does not use, such as {min(remaining)[:80]}")
        return StyleGAN2(mapping, constant_input, blocks, mean_latent, conv_clamp)

    @property
    def layers(self) -> int:
        """The number of latents that the synthesis network takes."""
        return 2 * len(self.blocks)

    @property
    def size_px(self) -> tuple[int, int]:
        """The width and the height of the generated images."""
        height, width = self.blocks[-1].convolutions[-1].noise.shape
        return width, height

    @cached_property
    def spread(self) -> float:
        deviations = self.sample(seed=0, count=_SPREAD_SAMPLE_COUNT) - self.mean_latent
        return float(deviations.square().mean().sqrt())

    def sample(self, seed: int, truncation: float = 1.0, count: int = 1) -> Tensor:
        """Return (`count`, D) random latents. A `truncation` below 1 moves them toward `mean_latent`."""
        return self.mean_latent.lerp(self.map_codes(_sample_codes(count, self.mapping[0], seed)), truncation)

    def map_codes(self, codes: Tensor) -> Tensor:
        """Map normally distributed (..., Z) `codes` to (..., D) latents: StyleGAN's z to w."""
        return _run_mapping_network(self.mapping, codes)

    def expand_latent(self, latent: Tensor) -> Tensor:
        """Return (layers, D) latents that use the same (D,) or (1, D) `latent` in every layer."""
        return latent.expand(self.layers, -1)

    def __call__(self, latents: Tensor) -> Tensor:
        """Map (..., layers, D) `latents` to (..., H, W, 3) images of about 0 to 1. Fewer layers give smaller images."""
        layer_latents = latents.reshape(-1, *latents.shape[-2:]).unbind(1)
        batch_size = len(layer_latents[0])
        features = self.constant_input.expand(batch_size, -1, -1, -1).contiguous(memory_format=torch.channels_last)
        layer_index = 0
        images = torch.zeros(())
        for block_index, block in enumerate(self.blocks[: len(layer_latents) // 2]):
            for convolution in block.convolutions:
                features = self._clamp_activations(convolution(features, layer_latents[layer_index]))
                layer_index += 1
            colors = self._clamp_activations(block.to_rgb(features, layer_latents[layer_index]))
            if block_index > 0:
                colors = colors + conv_transpose2d(
                    images, _get_upsampling_filter(images), stride=2, padding=1, groups=3
                )
            images = colors
        return (0.5 + 0.5 * images).movedim(1, -1).reshape(*latents.shape[:-2], *images.shape[2:], 3)

    def _clamp_activations(self, activations: Tensor) -> Tensor:
        return activations if self.conv_clamp is None else activations.clamp(-self.conv_clamp, self.conv_clamp)


def _get_upsampling_filter(features: Tensor) -> Tensor:
    """Return the weights of the depthwise low-pass filter for (N, C, H, W) `features`."""
    return get_device_constant(_UPSAMPLING_FILTER, features.device, features.dtype).expand(features.shape[1], 1, 4, 4)


def _sample_codes(count: int, first_layer: _Linear, seed: int) -> Tensor:
    """Sample normal inputs for `first_layer`. They are drawn on the CPU, so `seed` gives the same on every device."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(count, first_layer.weight.shape[1], generator=rng).to(first_layer.weight)


def _run_mapping_network(mapping: list[_Linear], codes: Tensor) -> Tensor:
    activations = codes * (codes.square().mean(-1, keepdim=True) + 1e-8).rsqrt()
    for layer in mapping:
        activations = _ACTIVATION_GAIN * leaky_relu(layer(activations), _LEAKY_RELU_SLOPE)
    return activations


# Each function below removes the tensors that it uses, so that `from_tensors` can reject any that remain.


def _pop_mapping_network(tensors: dict[str, Tensor]) -> list[_Linear]:
    layers = [_pop_linear(tensors, format_mapping_layer(0), "I", MAPPING_LR_MULTIPLIER)]
    while f"{format_mapping_layer(len(layers))}.{WEIGHT}" in tensors:
        input_size = len(layers[-1].bias)
        layers.append(_pop_linear(tensors, format_mapping_layer(len(layers)), input_size, MAPPING_LR_MULTIPLIER))
    return layers


def _pop_synthesis_blocks(
    tensors: dict[str, Tensor], feature_shape: tuple[int, ...], latent_size: int
) -> list[_SynthesisBlock]:
    """`feature_shape` is the (C, height, width) of the first block's input."""
    blocks: list[_SynthesisBlock] = []
    while not blocks or f"{format_synthesis_layer(len(blocks), CONVOLUTION)}.{WEIGHT}" in tensors:
        convolutions = []
        for layer in (UPSAMPLING_CONVOLUTION, CONVOLUTION) if blocks else (CONVOLUTION,):
            prefix = format_synthesis_layer(len(blocks), layer)
            convolution = _pop_convolution(tensors, prefix, feature_shape, latent_size, layer == UPSAMPLING_CONVOLUTION)
            convolutions.append(convolution)
            feature_shape = (len(convolution.bias), *convolution.noise.shape)
        channel_count = feature_shape[0]
        prefix = format_synthesis_layer(len(blocks), TO_RGB)
        weight = tensors.pop(f"{prefix}.{WEIGHT}")
        bias = tensors.pop(f"{prefix}.{BIAS}")
        check_shapes(**{prefix: (weight, f"3 {channel_count} 1 1"), f"{prefix}.{BIAS}": (bias, "3")})
        rgb_projection = _Linear(weight.flatten(1) / math.sqrt(channel_count), bias)
        rgb_affine = _pop_affine(tensors, prefix, latent_size, channel_count)
        blocks.append(_SynthesisBlock(convolutions, rgb_affine, rgb_projection))
    return blocks


def _pop_linear(tensors: dict[str, Tensor], prefix: str, input_size: int | str, lr_multiplier: float = 1.0) -> _Linear:
    """`input_size` may be an axis name, which accepts any size."""
    weight = tensors.pop(f"{prefix}.{WEIGHT}")
    bias = tensors.pop(f"{prefix}.{BIAS}")
    check_shapes(**{prefix: (weight, f"O {input_size}"), f"{prefix}.{BIAS}": (bias, "O")})
    return _Linear(weight * (lr_multiplier / math.sqrt(weight.shape[1])), bias * lr_multiplier)


def _pop_affine(tensors: dict[str, Tensor], prefix: str, latent_size: int, channel_count: int) -> _Linear:
    affine = _pop_linear(tensors, f"{prefix}.{AFFINE}", latent_size)
    check_shapes(**{f"{prefix}.{AFFINE}": (affine.bias, f"{channel_count}")})
    return affine


def _pop_convolution(
    tensors: dict[str, Tensor], prefix: str, input_shape: tuple[int, ...], latent_size: int, is_upsampling: bool
) -> _ModulatedConvolution:
    weight = tensors.pop(f"{prefix}.{WEIGHT}")
    bias = tensors.pop(f"{prefix}.{BIAS}")
    noise_strength = tensors.pop(f"{prefix}.{NOISE_STRENGTH}")
    channel_count, input_height, input_width = input_shape
    scale = 2 if is_upsampling else 1
    height, width = scale * input_height, scale * input_width
    if max(height, width) > MAX_GENERATOR_WIDTH:
        raise ValueError(f"its images must be at most {MAX_GENERATOR_WIDTH} pixels per side, got {width} x {height}")
    noise = tensors.pop(f"{prefix}.{NOISE}", None)
    if noise is None:  # rosinality's earliest checkpoints store no noise.
        rng = torch.Generator().manual_seed(height + scale)
        noise = torch.randn(height, width, generator=rng).to(weight)
    check_shapes(
        **{
            prefix: (weight, f"O {channel_count} 3 3"),
            f"{prefix}.{BIAS}": (bias, "O"),
            f"{prefix}.{NOISE_STRENGTH}": (noise_strength, ""),
            f"{prefix}.{NOISE}": (noise, f"{height} {width}"),
        }
    )
    weight = weight / math.sqrt(9 * channel_count)
    kernel = (weight.transpose(0, 1) if is_upsampling else weight).contiguous(memory_format=torch.channels_last)
    return _ModulatedConvolution(
        affine=_pop_affine(tensors, prefix, latent_size, channel_count),
        weight=kernel,
        squared_norms=weight.square().sum((2, 3)),
        bias=bias[:, None, None],
        noise=noise * noise_strength,
        is_upsampling=is_upsampling,
    )
