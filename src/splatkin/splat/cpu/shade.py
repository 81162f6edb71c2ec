"""CPU kernels for `shading.shade_reference` and its gradients, 16 splats at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import (
    LANE_COUNT,
    Lanes,
    broadcast,
    load,
    load_columns,
    maximum,
    minimum,
    select,
    sqrt,
    store,
    store_columns,
)
from splatkin.splat.cpu.layout import count_chunks, get_chunk_range
from splatkin.splat.cpu.vectors import Vector, add, blend_transforms, combine, dot, multiply, scale
from splatkin.splat.model import SH_CONSTANTS

_SH_CONSTANTS = tuple(np.float32(constant) for constant in SH_CONSTANTS)


class _ShadingArrays(NamedTuple):
    colors: Array
    normals: Array
    sh_coefficients: Array
    light: Array
    gains: Array
    means: Array
    weights: Array
    camera_from_rest: Array
    joints: Array


class _ShadedBatch(NamedTuple):
    """The factors of 16 splats' shaded colors, with the intermediate values that the backward pass needs."""

    linear: tuple[Vector, Vector, Vector]  # The rows of the blended transform's linear part.
    normal: Vector  # In the camera frame, normalized.
    inverse_normal_norm: Lanes
    view_basis: tuple[Lanes, ...]
    normal_basis: tuple[Lanes, ...]
    color: Vector
    irradiance: Vector
    gain: Lanes


def shade_forward(tensors: Sequence[Tensor]) -> Tensor:
    """Return the (N, 3) shaded colors. `tensors` are the fields of `_ShadingArrays`, in order."""
    inputs = _ShadingArrays(*(tensor.detach().numpy() for tensor in tensors))
    shaded = np.empty_like(inputs.colors)
    _shade_splats(inputs, shaded)
    return torch.from_numpy(shaded)


def shade_backward(tensors: Sequence[Tensor], d_shaded: Tensor) -> list[Tensor]:
    """Return the gradients of the first five `tensors`."""
    inputs = _ShadingArrays(*(tensor.detach().numpy() for tensor in tensors))
    d_colors = np.empty_like(inputs.colors)
    d_normals = np.empty_like(inputs.normals)
    d_sh = np.empty_like(inputs.sh_coefficients)
    d_gains = np.empty_like(inputs.gains)
    d_light = _shade_splats_backward(inputs, d_shaded.numpy(), (d_colors, d_normals, d_sh, d_gains)).sum((0, 3))
    return [torch.from_numpy(gradient) for gradient in (d_colors, d_normals, d_sh, d_light, d_gains)]


@njit_inline
def _evaluate_sh_basis(unit_direction: Vector) -> tuple[Lanes, ...]:
    x, y, z = unit_direction
    return (
        y * _SH_CONSTANTS[0],
        z * _SH_CONSTANTS[1],
        x * _SH_CONSTANTS[2],
        x * y * _SH_CONSTANTS[3],
        y * z * _SH_CONSTANTS[4],
        (3.0 * z * z - 1.0) * _SH_CONSTANTS[5],
        x * z * _SH_CONSTANTS[6],
        (x * x - y * y) * _SH_CONSTANTS[7],
    )


@njit_inline
def _broadcast_row(array: Array, row: int) -> Vector:
    return broadcast(array[row, 0]), broadcast(array[row, 1]), broadcast(array[row, 2])


@njit_inline
def _multiply_transposed(rows: tuple[Vector, Vector, Vector], a: Vector) -> Vector:
    """Return Mᵀ · `a`, where the 3x3 matrix M has the given `rows`."""
    return add(combine(rows[0], a[0], rows[1], a[1]), scale(rows[2], a[2]))


@njit_inline
def _shade_batch(inputs: _ShadingArrays, first: int, count: int, scratch: Array) -> _ShadedBatch:
    """Evaluate the shading of the `count` splats that start at index `first`."""
    blend_transforms(inputs.joints, inputs.weights, inputs.camera_from_rest, first, count, scratch)
    sh_coefficients = inputs.sh_coefficients
    light = inputs.light
    matrix = load_columns(scratch, 0, LANE_COUNT, 16)
    linear = matrix[0:3], matrix[4:7], matrix[8:11]
    mean = load_columns(inputs.means, first * 3, count, 3)
    rest_normal = load_columns(inputs.normals, first * 3, count, 3)
    position = dot(linear[0], mean) + matrix[3], dot(linear[1], mean) + matrix[7], dot(linear[2], mean) + matrix[11]
    view_direction = _multiply_transposed(linear, position)
    view_basis = _evaluate_sh_basis(scale(view_direction, 1.0 / sqrt(dot(view_direction, view_direction) + 1e-24)))
    posed_normal = dot(linear[0], rest_normal), dot(linear[1], rest_normal), dot(linear[2], rest_normal)
    inverse_normal_norm = 1.0 / sqrt(dot(posed_normal, posed_normal) + 1e-24)
    normal = scale(posed_normal, inverse_normal_norm)
    normal_basis = _evaluate_sh_basis(normal)
    color = load_columns(inputs.colors, first * 3, count, 3)
    irradiance = broadcast(1.0), broadcast(1.0), broadcast(1.0)
    for term in range(len(sh_coefficients)):
        coefficient = load_columns(sh_coefficients, (term * sh_coefficients.shape[1] + first) * 3, count, 3)
        color = add(color, scale(coefficient, view_basis[term]))
    for term in range(8):
        irradiance = add(irradiance, scale(_broadcast_row(light, term), normal_basis[term]))
    gain = load_columns(inputs.gains, first, count, 1)[0]
    return _ShadedBatch(linear, normal, inverse_normal_norm, view_basis, normal_basis, color, irradiance, gain)


@njit_inline
def _clamp_color(value: Lanes) -> Lanes:
    return minimum(maximum(value, 0.0), 1.0)


@njit_inline
def _clamp_color_backward(value: Lanes, gradient: Lanes) -> Lanes:
    return select((value >= 0.0) & (value <= 1.0), gradient, 0.0)


@njit_loop_body
def _shade_chunk(inputs: _ShadingArrays, chunk: int, shaded: Array) -> None:
    scratch = np.zeros(LANE_COUNT * LANE_COUNT, np.float32)
    start, stop = get_chunk_range(chunk, len(shaded))
    for first in range(start, stop, LANE_COUNT):
        count = min(LANE_COUNT, stop - first)
        batch = _shade_batch(inputs, first, count, scratch)
        red, green, blue = scale(multiply(batch.color, batch.irradiance), batch.gain)
        store_columns(shaded, first * 3, count, (_clamp_color(red), _clamp_color(green), _clamp_color(blue)))


@njit_parallel
def _shade_splats(inputs: _ShadingArrays, shaded: Array) -> None:
    for chunk in prange(count_chunks(len(shaded))):
        _shade_chunk(inputs, np.int64(chunk), shaded)


@njit_loop_body
def _shade_chunk_backward(
    inputs: _ShadingArrays, chunk: int, d_shaded: Array, gradients: tuple[Array, ...], d_light: Array
) -> None:
    d_colors, d_normals, d_sh, d_gains = gradients
    light = inputs.light
    scratch = np.zeros(LANE_COUNT * LANE_COUNT, np.float32)
    start, stop = get_chunk_range(chunk, len(d_shaded))
    for first in range(start, stop, LANE_COUNT):
        count = min(LANE_COUNT, stop - first)
        batch = _shade_batch(inputs, first, count, scratch)
        d_clamped = load_columns(d_shaded, first * 3, count, 3)
        lit_color = multiply(batch.color, batch.irradiance)
        red, green, blue = scale(lit_color, batch.gain)
        d_unclamped = (
            _clamp_color_backward(red, d_clamped[0]),
            _clamp_color_backward(green, d_clamped[1]),
            _clamp_color_backward(blue, d_clamped[2]),
        )
        store_columns(d_gains, first, count, (dot(d_unclamped, lit_color),))
        d_color = scale(multiply(d_unclamped, batch.irradiance), batch.gain)
        d_irradiance = scale(multiply(d_unclamped, batch.color), batch.gain)
        store_columns(d_colors, first * 3, count, d_color)
        for term in range(len(d_sh)):
            store_columns(d_sh, (term * len(d_colors) + first) * 3, count, scale(d_color, batch.view_basis[term]))
        for term in range(8):
            for channel in range(3):
                offset = (3 * term + channel) * LANE_COUNT
                store(d_light, offset, load(d_light, offset) + d_irradiance[channel] * batch.normal_basis[term])
            store(scratch, term * LANE_COUNT, dot(d_irradiance, _broadcast_row(light, term)) * _SH_CONSTANTS[term])

        # `scratch` now holds the gradients of the polynomials y, z, x, xy, yz, 3z² - 1, xz and x² - y².
        x, y, z = batch.normal
        d_xy = load(scratch, 3 * LANE_COUNT)
        d_yz = load(scratch, 4 * LANE_COUNT)
        d_xz = load(scratch, 6 * LANE_COUNT)
        twice_d_xx_minus_yy = 2.0 * load(scratch, 7 * LANE_COUNT)
        d_normal = (
            load(scratch, 2 * LANE_COUNT) + d_xy * y + d_xz * z + twice_d_xx_minus_yy * x,
            load(scratch, 0) + d_xy * x + d_yz * z - twice_d_xx_minus_yy * y,
            load(scratch, LANE_COUNT) + d_yz * y + d_xz * x + 6.0 * load(scratch, 5 * LANE_COUNT) * z,
        )
        inverse_norm = batch.inverse_normal_norm
        d_posed_normal = combine(d_normal, inverse_norm, batch.normal, 0.0 - dot(d_normal, batch.normal) * inverse_norm)
        store_columns(d_normals, first * 3, count, _multiply_transposed(batch.linear, d_posed_normal))


@njit_parallel
def _shade_splats_backward(inputs: _ShadingArrays, d_shaded: Array, gradients: tuple[Array, ...]) -> Array:
    """Fill `gradients`. Return the light's gradient as (chunks, 8, 3, lanes) partial sums."""
    d_light = np.zeros((count_chunks(len(d_shaded)), 8, 3, LANE_COUNT), np.float32)
    for chunk in prange(len(d_light)):
        _shade_chunk_backward(inputs, np.int64(chunk), d_shaded, gradients, d_light[chunk])
    return d_light
