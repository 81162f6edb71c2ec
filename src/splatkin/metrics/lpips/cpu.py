"""Numba kernels for the LPIPS backbones and feature distance, in float32. Gradients are computed for images only.

`backbones.py` has the PyTorch reference. Activations are (N, H, W, C), with C padded to a multiple of `LANE_COUNT`.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import LANE_COUNT, allocate_aligned, broadcast, load, maximum, reduce_sum, select, store
from splatkin.metrics.lpips.backbones import EPSILON, Backbone, Conv, MaxPool
from splatkin.metrics.lpips.winograd import WinogradConv


class CpuBackbone:
    """A backbone with fixed weights."""

    def __init__(self, backbone: Backbone, state_dict: Mapping[str, Tensor]) -> None:
        self.layers = backbone.layers
        self.convolutions = {
            layer: _make_convolution(layer, state_dict) for layer in backbone.layers if isinstance(layer, Conv)
        }

    @cached_property
    def transposed_convolutions(self) -> dict[Conv, WinogradConv]:
        return {layer: convolution.transpose() for layer, convolution in self.convolutions.items()}

    def __call__(self, inputs: Tensor, differentiable_count: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features of `inputs[:differentiable_count]`, with gradients, and those of the rest, without."""
        first_layer = self.layers[0]
        assert isinstance(first_layer, Conv)
        if first_layer.stride > 1:
            kernel_blocks = -(-first_layer.kernel_size // first_layer.stride)
            block_counts = [first_layer.compute_output_size(size) + kernel_blocks - 1 for size in inputs.shape[1:3]]
            inputs = _apply_space_to_depth(inputs, first_layer.stride, first_layer.padding, *block_counts)
        inputs = pad(inputs, (0, -inputs.shape[3] % LANE_COUNT)).contiguous()
        features = _ExtractFeatures.apply(inputs, self, differentiable_count)
        tap_count = len(features) // 2
        return list(features[:tap_count]), list(features[tap_count:])


def _make_convolution(layer: Conv, state_dict: Mapping[str, Tensor]) -> WinogradConv:
    """Return `layer` at stride 1. A strided layer then expects inputs from `_apply_space_to_depth`."""
    weight, bias = layer.get_parameters(state_dict)
    if layer.stride == 1:
        return WinogradConv(weight, bias, layer.padding)
    block_count = -(-layer.kernel_size // layer.stride)
    weight = _apply_space_to_depth(weight.permute(0, 2, 3, 1), layer.stride, 0, block_count, block_count)
    return WinogradConv(weight.permute(0, 3, 1, 2), bias, 0)


def _apply_space_to_depth(images: Tensor, block_size: int, padding: int, row_count: int, column_count: int) -> Tensor:
    """Move each `block_size`² block of `images` (N, H, W, C) into the channels of one pixel.

    This turns a convolution of stride `block_size` into one of stride 1. `padding` is added at the top and left, and
    the other sides are padded or cropped to `row_count` x `column_count` blocks.
    """
    bottom_padding = row_count * block_size - images.shape[1] - padding
    right_padding = column_count * block_size - images.shape[2] - padding
    padded = pad(images, (0, 0, padding, right_padding, padding, bottom_padding))
    return padded.reshape(len(images), row_count, block_size, column_count, -1).transpose(2, 3).flatten(3)


class _ExtractFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, backbone: CpuBackbone, differentiable_count: int) -> tuple[Tensor, ...]:
        activations = inputs.detach().numpy()
        layer_outputs = []
        features = []
        constant_features = []
        for layer in backbone.layers:
            if isinstance(layer, Conv):
                activations = backbone.convolutions[layer](activations)
            else:
                activations = _apply_max_pool(activations, layer)
            if layer.is_tap or ctx.needs_input_grad[0]:
                layer_outputs.append(torch.from_numpy(activations[:differentiable_count]))
            if layer.is_tap:
                features.append(layer_outputs[-1])
                constant_features.append(torch.from_numpy(activations[differentiable_count:]))
        ctx.backbone = backbone
        ctx.constant_count = len(inputs) - differentiable_count
        ctx.save_for_backward(*layer_outputs)
        ctx.mark_non_differentiable(*constant_features)
        return *features, *constant_features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_features: Tensor) -> tuple[Tensor, None, None]:
        backbone: CpuBackbone = ctx.backbone
        layer_outputs = [tensor.detach().numpy() for tensor in ctx.saved_tensors]
        d_taps = list(d_features[: len(d_features) // 2])
        gradient = d_taps.pop().contiguous().numpy()
        for index, layer in reversed(list(enumerate(backbone.layers))):
            if layer.is_tap and index < len(layer_outputs) - 1:
                torch.from_numpy(gradient).add_(d_taps.pop())
            if isinstance(layer, Conv):
                gradient = backbone.transposed_convolutions[layer](gradient, layer_outputs[index])
            else:
                pool_inputs = layer_outputs[index - 1]
                d_pool_inputs = _allocate_array(pool_inputs.shape)
                _pool_backward(pool_inputs, layer_outputs[index], layer.kernel_size, gradient, d_pool_inputs)
                gradient = d_pool_inputs
        d_inputs = torch.from_numpy(gradient)
        if ctx.constant_count:
            d_inputs = pad(d_inputs, (0, 0, 0, 0, 0, 0, 0, ctx.constant_count))
        return d_inputs, None, None


def compute_distance_map(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """Return `compute_squared_differences(a, b) @ weights` as (N, h, w), for features (N, h, w, C)."""
    return _DistanceMap.apply(a.contiguous(), b.contiguous(), weights)


class _DistanceMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, weights)
        distances = np.empty(a.shape[:3], np.float32)
        _compute_distances(a.detach().numpy(), b.detach().numpy(), weights.numpy(), distances.reshape(-1))
        return torch.from_numpy(distances)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_distances: Tensor) -> tuple[Tensor | None, ...]:
        a, b, weights = (tensor.detach().numpy() for tensor in ctx.saved_tensors)

        def compute_gradient(features: Array, other_features: Array) -> Tensor:
            d_features = _allocate_array(features.shape)
            d_flat_distances = d_distances.contiguous().numpy().reshape(-1)
            _compute_distances_backward(features, other_features, weights, d_flat_distances, d_features)
            return torch.from_numpy(d_features)

        d_a = compute_gradient(a, b) if ctx.needs_input_grad[0] else None
        d_b = compute_gradient(b, a) if ctx.needs_input_grad[1] else None
        return d_a, d_b, None


def _allocate_array(shape: tuple[int, ...]) -> Array:
    return allocate_aligned(math.prod(shape)).reshape(shape)


def _apply_max_pool(inputs: Array, layer: MaxPool) -> Array:
    image_count, height, width, channels = inputs.shape
    outputs = _allocate_array(
        (image_count, layer.compute_output_size(height), layer.compute_output_size(width), channels)
    )
    _pool_forward(inputs, layer.kernel_size, outputs)
    return outputs


@njit_parallel
def _pool_forward(inputs: Array, kernel_size: int, outputs: Array) -> None:
    for row in prange(outputs.shape[0] * outputs.shape[1]):
        _pool_row_forward(inputs, kernel_size, outputs, np.int64(row))


@njit_loop_body
def _pool_row_forward(inputs: Array, kernel_size: int, outputs: Array, row: int) -> None:
    """Write one row of `outputs`. `row` counts through all images."""
    _, height, width, channels = inputs.shape
    _, output_height, output_width, _ = outputs.shape
    image = row // output_height
    top = row % output_height * 2
    for output_x in range(output_width):
        for channel in range(0, channels, LANE_COUNT):
            largest = broadcast(0.0)  # Every pooling layer follows a ReLU, so `inputs` is non-negative.
            for y in range(top, min(top + kernel_size, height)):
                for x in range(2 * output_x, min(2 * output_x + kernel_size, width)):
                    largest = maximum(load(inputs, ((image * height + y) * width + x) * channels + channel), largest)
            store(outputs, (row * output_width + output_x) * channels + channel, largest)


@njit_parallel
def _pool_backward(inputs: Array, outputs: Array, kernel_size: int, d_outputs: Array, d_inputs: Array) -> None:
    for row in prange(inputs.shape[0] * inputs.shape[1]):
        _pool_row_backward(inputs, outputs, kernel_size, d_outputs, d_inputs, np.int64(row))


@njit_loop_body
def _pool_row_backward(
    inputs: Array, outputs: Array, kernel_size: int, d_outputs: Array, d_inputs: Array, row: int
) -> None:
    """Write one row of `d_inputs`. Windows overlap, so each row gathers its gradient instead of being scattered to.

    Of equal maxima in a window, the first receives the whole gradient.
    """
    _, height, width, channels = inputs.shape
    _, output_height, output_width, _ = outputs.shape
    image = row // height
    input_y = row % height
    for offset in range(row * width * channels, (row + 1) * width * channels, LANE_COUNT):
        store(d_inputs, offset, broadcast(0.0))
    for output_y in range(max((input_y - kernel_size + 2) // 2, 0), min(input_y // 2 + 1, output_height)):
        for output_x in range(output_width):
            for channel in range(0, channels, LANE_COUNT):
                output_offset = ((image * output_height + output_y) * output_width + output_x) * channels + channel
                largest = load(outputs, output_offset)
                d_remaining = load(d_outputs, output_offset)
                for y in range(2 * output_y, input_y + 1):
                    for x in range(2 * output_x, min(2 * output_x + kernel_size, width)):
                        offset = ((image * height + y) * width + x) * channels + channel
                        d_input = select(load(inputs, offset) >= largest, d_remaining, 0.0)
                        d_remaining -= d_input
                        if y == input_y:
                            store(d_inputs, offset, load(d_inputs, offset) + d_input)


@njit_parallel
def _compute_distances(a: Array, b: Array, weights: Array, distances: Array) -> None:
    for pixel in prange(len(distances)):
        distances[pixel] = _compute_pixel_distance(a, b, weights, np.int64(pixel) * len(weights))


@njit_parallel
def _compute_distances_backward(a: Array, b: Array, weights: Array, d_distances: Array, d_a: Array) -> None:
    for pixel in prange(len(d_distances)):
        _compute_pixel_distance_backward(a, b, weights, np.int64(pixel) * len(weights), d_distances[pixel], d_a)


@njit_inline
def _compute_inverse_norm(features: Array, offset: int, channels: int) -> np.float32:
    squares = broadcast(0.0)
    for index in range(offset, offset + channels, LANE_COUNT):
        squares += load(features, index) * load(features, index)
    return np.float32(1) / (np.sqrt(reduce_sum(squares)) + np.float32(EPSILON))


@njit_inline
def _subtract_scaled(a: Array, b: Array, offset: int, scale_a: np.float32, scale_b: np.float32) -> Any:
    """Return `a * scale_a - b * scale_b` for the SIMD vector at `offset`."""
    # Features are non-negative. `maximum` only prevents a fused multiply-add, which is nonzero for equal features.
    return maximum(load(a, offset) * scale_a, 0.0) - maximum(load(b, offset) * scale_b, 0.0)


@njit_inline
def _compute_pixel_distance(a: Array, b: Array, weights: Array, offset: int) -> np.float32:
    scale_a = _compute_inverse_norm(a, offset, len(weights))
    scale_b = _compute_inverse_norm(b, offset, len(weights))
    weighted_squares = broadcast(0.0)
    for channel in range(0, len(weights), LANE_COUNT):
        difference = _subtract_scaled(a, b, offset + channel, scale_a, scale_b)
        weighted_squares += load(weights, channel) * difference * difference
    return reduce_sum(weighted_squares)


@njit_inline
def _compute_pixel_distance_backward(
    a: Array, b: Array, weights: Array, offset: int, d_distance: np.float32, d_a: Array
) -> None:
    scale_a = _compute_inverse_norm(a, offset, len(weights))
    scale_b = _compute_inverse_norm(b, offset, len(weights))
    # Normalization removes the component of the gradient that is parallel to `a`.
    products = broadcast(0.0)
    for channel in range(0, len(weights), LANE_COUNT):
        index = offset + channel
        products += load(weights, channel) * _subtract_scaled(a, b, index, scale_a, scale_b) * load(a, index)
    projection = reduce_sum(products) * scale_a * scale_a
    for channel in range(0, len(weights), LANE_COUNT):
        index = offset + channel
        d_unit = load(weights, channel) * _subtract_scaled(a, b, index, scale_a, scale_b)
        store(d_a, index, (d_unit - load(a, index) * projection) * (np.float32(2) * d_distance * scale_a))
