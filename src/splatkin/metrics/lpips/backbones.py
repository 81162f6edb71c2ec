"""The three LPIPS backbones in plain PyTorch: the reference implementation, also used on the GPU and for training.

A tap is a layer whose output LPIPS compares.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, pad

from splatkin.option_types import Net

EPSILON = 1e-10  # Added to a feature vector's norm before dividing by it.


@dataclass(frozen=True)
class Conv:
    """A convolution followed by a ReLU. `name` is the layer's name in torchvision."""

    name: str
    in_channels: int
    out_channels: int
    kernel_size: int = 3
    padding: int = 1
    stride: int = 1
    is_tap: bool = False
    # The name of SqueezeNet's parallel 1x1 convolution, whose output comes first. `out_channels` counts both.
    pointwise_name: str | None = None

    def get_parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        kernel_sizes = {self.name: self.kernel_size}
        if self.pointwise_name:
            kernel_sizes[self.pointwise_name] = 1
        channels = self.out_channels // len(kernel_sizes)
        weights = {f"{name}.weight": (channels, self.in_channels, size, size) for name, size in kernel_sizes.items()}
        biases = {f"{name}.bias": (channels,) for name in kernel_sizes}
        return {**weights, **biases}

    def get_parameters(self, state_dict: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return this layer's weight and bias from `state_dict`, with the 1x1 branch merged in as 3x3 filters."""
        weight = state_dict[f"{self.name}.weight"]
        bias = state_dict[f"{self.name}.bias"]
        if self.pointwise_name is None:
            return weight, bias
        pointwise_weight = pad(state_dict[f"{self.pointwise_name}.weight"], (1, 1, 1, 1))
        pointwise_bias = state_dict[f"{self.pointwise_name}.bias"]
        return torch.cat([pointwise_weight, weight]), torch.cat([pointwise_bias, bias])

    def compute_output_size(self, input_size: int) -> int:
        return (input_size + 2 * self.padding - self.kernel_size) // self.stride + 1


@dataclass(frozen=True)
class MaxPool:
    """Max pooling with stride 2."""

    kernel_size: int
    ceil_mode: bool = False
    stride = 2
    is_tap = False

    def compute_output_size(self, input_size: int) -> int:
        return (input_size - self.kernel_size + self.ceil_mode) // self.stride + 1


@dataclass(frozen=True)
class Backbone:
    """An architecture, without weights."""

    layers: tuple[Conv | MaxPool, ...]
    min_size_px: int  # The minimum height and width of an input.

    @property
    def tap_channels(self) -> list[int]:
        return [layer.out_channels for layer in self.layers if isinstance(layer, Conv) and layer.is_tap]

    def get_parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        convolutions = (layer for layer in self.layers if isinstance(layer, Conv))
        return {name: shape for layer in convolutions for name, shape in layer.get_parameter_shapes().items()}

    def compute_tap_sizes(self, input_size: int) -> list[int]:
        """Return each tap's height for inputs of the height `input_size`, or likewise its width."""
        sizes = []
        for layer in self.layers:
            input_size = layer.compute_output_size(input_size)
            if layer.is_tap:
                sizes.append(input_size)
        return sizes

    def compute_tap_strides(self) -> list[int]:
        """Return each tap's stride in input pixels."""
        strides = torch.tensor([layer.stride for layer in self.layers]).cumprod(0).tolist()
        return [stride for stride, layer in zip(strides, self.layers, strict=True) if layer.is_tap]


def _make_conv_block(first_index: int, layer_count: int, in_channels: int, out_channels: int) -> list[Conv]:
    """Return `layer_count` 3x3 convolutions, starting at torchvision's layer `first_index`. The last is a tap."""
    return [
        Conv(
            name=f"features.{first_index + 2 * index}",
            in_channels=out_channels if index else in_channels,
            out_channels=out_channels,
            is_tap=index == layer_count - 1,
        )
        for index in range(layer_count)
    ]


def _make_fire_module(index: int, in_channels: int, squeeze_channels: int, is_tap: bool = True) -> list[Conv]:
    """Return SqueezeNet's Fire module at torchvision's layer `index`."""
    name = f"features.{index}"
    out_channels = 8 * squeeze_channels
    return [
        Conv(f"{name}.squeeze", in_channels, squeeze_channels, kernel_size=1, padding=0),
        Conv(f"{name}.expand3x3", squeeze_channels, out_channels, is_tap=is_tap, pointwise_name=f"{name}.expand1x1"),
    ]


_ALEXNET_LAYERS: tuple[Conv | MaxPool, ...] = (
    Conv("features.0", 3, 64, kernel_size=11, padding=2, stride=4, is_tap=True),
    MaxPool(3),
    Conv("features.3", 64, 192, kernel_size=5, padding=2, is_tap=True),
    MaxPool(3),
    Conv("features.6", 192, 384, is_tap=True),
    Conv("features.8", 384, 256, is_tap=True),
    Conv("features.10", 256, 256, is_tap=True),
)
_VGG16_LAYERS: tuple[Conv | MaxPool, ...] = (
    *_make_conv_block(0, 2, 3, 64),
    MaxPool(2),
    *_make_conv_block(5, 2, 64, 128),
    MaxPool(2),
    *_make_conv_block(10, 3, 128, 256),
    MaxPool(2),
    *_make_conv_block(17, 3, 256, 512),
    MaxPool(2),
    *_make_conv_block(24, 3, 512, 512),
)
_SQUEEZENET_LAYERS: tuple[Conv | MaxPool, ...] = (
    Conv("features.0", 3, 64, padding=0, stride=2, is_tap=True),
    MaxPool(3, ceil_mode=True),
    *_make_fire_module(3, 64, 16, is_tap=False),
    *_make_fire_module(4, 128, 16),
    MaxPool(3, ceil_mode=True),
    *_make_fire_module(6, 128, 32, is_tap=False),
    *_make_fire_module(7, 256, 32),
    MaxPool(3, ceil_mode=True),
    *_make_fire_module(9, 256, 48),
    *_make_fire_module(10, 384, 48),
    *_make_fire_module(11, 384, 64),
    *_make_fire_module(12, 512, 64),
)
BACKBONES: dict[Net, Backbone] = {
    "alex": Backbone(_ALEXNET_LAYERS, min_size_px=31),
    "vgg": Backbone(_VGG16_LAYERS, min_size_px=16),
    "squeeze": Backbone(_SQUEEZENET_LAYERS, min_size_px=17),
}


def extract_features(backbone: Backbone, state_dict: Mapping[str, Tensor], inputs: Tensor) -> list[Tensor]:
    """Return the features (N, h, w, C) at each tap, from normalized `inputs` (N, H, W, 3)."""
    features = []
    activations = inputs.permute(0, 3, 1, 2)
    for layer in backbone.layers:
        if isinstance(layer, MaxPool):
            activations = max_pool2d(activations, layer.kernel_size, layer.stride, ceil_mode=layer.ceil_mode)
        else:
            activations = conv2d(activations, *layer.get_parameters(state_dict), layer.stride, layer.padding).relu_()
        if layer.is_tap:
            features.append(activations.permute(0, 2, 3, 1))
    return features


def compute_squared_differences(a: Tensor, b: Tensor) -> Tensor:
    """Return the elementwise squared differences of the features `a` and `b` (..., C), each scaled to unit length."""
    # Unlike the square root of a sum, `norm` has a finite gradient at zero.
    unit_a = a / (a.norm(dim=-1, keepdim=True) + EPSILON)
    unit_b = b / (b.norm(dim=-1, keepdim=True) + EPSILON)
    return (unit_a - unit_b).square()
