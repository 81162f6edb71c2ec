"""The image loss and its gradient on the CPU, computed per tile so that SSIM's seven blurred maps stay in cache.

A tile's gradient needs SSIM up to one window radius outside the tile, which needs a halo of two radii in the images.
Tiles in which both images are equal are skipped. Most tiles are, because they show only the background.
In the SSIM formulas, `a` is the rendered image and `b` is the target.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import (
    LANE_COUNT,
    Lanes,
    absolute,
    allocate_aligned,
    broadcast,
    extract_byte,
    fetch_and_increment,
    get_lane_indices,
    load,
    load_columns,
    reduce_sum,
    select,
    store,
    store_columns,
)
from splatkin.metrics.pixelwise import SSIM_C1, SSIM_C2, SSIM_RADIUS, SSIM_WINDOW

_TILE_PX = 64
_TAP_COUNT = 2 * SSIM_RADIUS + 1
_WINDOW = tuple(np.float32(weight) for weight in SSIM_WINDOW.tolist())
_HALO_PX = 2 * SSIM_RADIUS
_ROW_STRIDE = _TILE_PX + 3 * LANE_COUNT  # Includes the halo, and vectors that start inside it.
_PLANE_STRIDE = _ROW_STRIDE * (_TILE_PX + 2 * _HALO_PX) + LANE_COUNT
# Offsets in the scratch buffer.
_IMAGE = 0  # Three planes.
_TARGET = 3 * _PLANE_STRIDE  # Three planes.
_GRADIENT = 6 * _PLANE_STRIDE  # Three planes.
_ROW_BLURRED = 9 * _PLANE_STRIDE  # Four planes, after the horizontal pass of the blur.
_PARTIALS = 13 * _PLANE_STRIDE  # Three planes of SSIM's partial derivatives.
_SCRATCH_SIZE = 16 * _PLANE_STRIDE


class _LossArguments(NamedTuple):
    color: Array
    alpha: Array
    target: Array  # (H, W) int32: packed RGBA bytes
    background: Array
    l1_weight: float
    ssim_weight: float
    mask_weight: float
    d_color: Array
    d_alpha: Array


def compute_loss_and_gradients(
    color: Tensor, alpha: Tensor, target_rgba: Tensor, background: Tensor, weights: tuple[float, float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss summed over pixels, and its gradients with respect to `color` and `alpha`.

    `weights` multiply the L1 error, 1 - SSIM and the mask error, in that order.
    """
    packed_target = target_rgba.view(torch.int32).numpy()[:, :, 0]
    d_color = np.empty(color.shape, np.float32)
    d_alpha = np.empty(alpha.shape, np.float32)
    args = _LossArguments(color.numpy(), alpha.numpy(), packed_target, background.numpy(), *weights, d_color, d_alpha)
    tile_losses = _compute_tile_losses(args, numba.get_num_threads())
    return torch.tensor(tile_losses.sum(), dtype=torch.float32), torch.from_numpy(d_color), torch.from_numpy(d_alpha)


@njit_inline
def _blur(planes: Array, offset: int, stride: int) -> Lanes:
    """Apply the 1D SSIM window to the taps that start at `offset` and are `stride` apart."""
    result = _WINDOW[SSIM_RADIUS] * load(planes, offset + SSIM_RADIUS * stride)
    for tap in range(SSIM_RADIUS):
        mirrored_tap = _TAP_COUNT - 1 - tap
        result += _WINDOW[tap] * (load(planes, offset + tap * stride) + load(planes, offset + mirrored_tap * stride))
    return result


@njit_inline
def _compute_l1_gradient(error: Lanes, weight: float) -> Lanes:
    """Return `weight` * sign(`error`)."""
    return select(error > 0.0, weight, select(error < 0.0, -weight, 0.0))


@njit_inline
def _load_tile(args: _LossArguments, left: int, top: int, planes: Array) -> bool:
    """Copy both images' tile at (`left`, `top`) and its halo into `planes`. Return whether the two differ."""
    height, width = args.alpha.shape
    error_sum = broadcast(0.0)
    for row in range(_TILE_PX + 2 * _HALO_PX):
        y = top + row - _HALO_PX
        # Vectors start on multiples of 16, so none straddles the image's left edge.
        for column in range(0, _TILE_PX + 2 * LANE_COUNT, LANE_COUNT):
            x = left + column - LANE_COUNT
            count = min(LANE_COUNT, max(width - x, 0)) if 0 <= y < height and x >= 0 else 0
            rendered = load_columns(args.color, (y * width + x) * 3, count, 3)
            packed = load_columns(args.target, y * width + x, count, 1)[0]
            target_bytes = (extract_byte(packed, 0), extract_byte(packed, 1), extract_byte(packed, 2))
            transparency = 1.0 - extract_byte(packed, 3) * (1 / 255)
            for channel in range(3):
                offset = channel * _PLANE_STRIDE + row * _ROW_STRIDE + column
                background = args.background[channel]
                image = select(get_lane_indices() < count, rendered[channel], background)
                target = target_bytes[channel] * (1 / 255) + transparency * background
                store(planes, _IMAGE + offset, image)
                store(planes, _TARGET + offset, target)
                error_sum += absolute(image - target)
    return reduce_sum(error_sum) != 0


@njit_inline
def _compute_ssim_partials(args: _LossArguments, left: int, top: int, channel: int, planes: Array) -> Lanes:
    """Store SSIM's partial derivatives for the window means of a, a² and ab. Return the tile's sum of 1 - SSIM.

    They are stored without the constant factors that `_compute_channel_gradient` applies.
    """
    height, width = args.alpha.shape
    for row in range(_TILE_PX + 2 * _HALO_PX):
        for column in range(0, _TILE_PX + LANE_COUNT, LANE_COUNT):
            offset = row * _ROW_STRIDE + column
            first_tap = channel * _PLANE_STRIDE + row * _ROW_STRIDE + column + LANE_COUNT - _HALO_PX
            mean_a = mean_b = mean_squares = mean_ab = broadcast(0.0)
            for tap in range(_TAP_COUNT):
                a = load(planes, _IMAGE + first_tap + tap)
                b = load(planes, _TARGET + first_tap + tap)
                weighted_a = _WINDOW[tap] * a
                weighted_b = _WINDOW[tap] * b
                mean_a += weighted_a
                mean_b += weighted_b
                mean_ab += weighted_a * b
                mean_squares += weighted_a * a + weighted_b * b
            for plane, value in enumerate((mean_a, mean_b, mean_squares, mean_ab)):
                store(planes, _ROW_BLURRED + plane * _PLANE_STRIDE + offset, value)
    dissimilarity_sum = broadcast(0.0)
    for column in range(0, _TILE_PX + LANE_COUNT, LANE_COUNT):
        x = get_lane_indices() + (left + column - SSIM_RADIUS)
        for row in range(_TILE_PX + _HALO_PX):
            offset = row * _ROW_STRIDE + column
            y = top + row - SSIM_RADIUS
            mean_a = _blur(planes, _ROW_BLURRED + offset, _ROW_STRIDE)
            mean_b = _blur(planes, _ROW_BLURRED + _PLANE_STRIDE + offset, _ROW_STRIDE)
            mean_squares = _blur(planes, _ROW_BLURRED + 2 * _PLANE_STRIDE + offset, _ROW_STRIDE)
            mean_ab = _blur(planes, _ROW_BLURRED + 3 * _PLANE_STRIDE + offset, _ROW_STRIDE)
            product_of_means = mean_a * mean_b
            squared_means = mean_a * mean_a + mean_b * mean_b
            # SSIM is the product of two ratios: luminance, and contrast-structure.
            luminance_num = 2.0 * product_of_means + SSIM_C1
            structure_num = 2.0 * (mean_ab - product_of_means) + SSIM_C2
            luminance_den = squared_means + SSIM_C1
            structure_den = mean_squares - squared_means + SSIM_C2
            in_image = (x >= 0.0) & (x < (width if 0 <= y < height else 0))
            inverse_den = select(in_image, 1.0 / (luminance_den * structure_den), 0.0)
            ssim = luminance_num * structure_num * inverse_den
            mean_partial = mean_b * (structure_num - luminance_num) - mean_a * ssim * (structure_den - luminance_den)
            store(planes, _PARTIALS + offset, mean_partial * inverse_den)
            store(planes, _PARTIALS + _PLANE_STRIDE + offset, ssim * luminance_den * inverse_den)
            store(planes, _PARTIALS + 2 * _PLANE_STRIDE + offset, luminance_num * inverse_den)
            if top <= y < top + _TILE_PX:
                dissimilarity_sum += select(in_image & (x >= left) & (x < left + _TILE_PX), 1.0 - ssim, 0.0)
    return dissimilarity_sum


@njit_inline
def _compute_channel_gradient(args: _LossArguments, channel: int, planes: Array) -> Lanes:
    """Store the gradient of `channel`: the blurred SSIM partials plus L1's. Return the tile's absolute error sum."""
    for plane in range(3):
        for row in range(_TILE_PX + _HALO_PX):
            for column in range(0, _TILE_PX, LANE_COUNT):
                offset = plane * _PLANE_STRIDE + row * _ROW_STRIDE + column
                store(planes, _ROW_BLURRED + offset, _blur(planes, _PARTIALS + offset, 1))
    error_sum = broadcast(0.0)
    for column in range(0, _TILE_PX, LANE_COUNT):
        for row in range(_TILE_PX):
            offset = row * _ROW_STRIDE + column
            pixel = channel * _PLANE_STRIDE + offset + _HALO_PX * _ROW_STRIDE + LANE_COUNT
            a = load(planes, _IMAGE + pixel)
            b = load(planes, _TARGET + pixel)
            half_d_ssim = _blur(planes, _ROW_BLURRED + offset, _ROW_STRIDE)
            half_d_ssim -= a * _blur(planes, _ROW_BLURRED + _PLANE_STRIDE + offset, _ROW_STRIDE)
            half_d_ssim += b * _blur(planes, _ROW_BLURRED + 2 * _PLANE_STRIDE + offset, _ROW_STRIDE)
            gradient = _compute_l1_gradient(a - b, args.l1_weight / 3) - half_d_ssim * (2 / 3 * args.ssim_weight)
            store(planes, _GRADIENT + channel * _PLANE_STRIDE + offset, gradient)
            error_sum += absolute(a - b)
    return error_sum


@njit_loop_body
def _run_worker(args: _LossArguments, tile_losses: Array, job_counter: Array) -> None:
    """Process tiles until none remain."""
    height, width = args.alpha.shape
    planes = allocate_aligned(_SCRATCH_SIZE)
    while True:
        tile = fetch_and_increment(job_counter)
        if tile >= tile_losses.size:
            return
        tile_y, tile_x = divmod(tile, tile_losses.shape[1])
        left, top = tile_x * _TILE_PX, tile_y * _TILE_PX
        loss = broadcast(0.0)
        images_differ = _load_tile(args, left, top, planes)
        for channel in range(3 if images_differ else 0):
            loss += _compute_ssim_partials(args, left, top, channel, planes) * (args.ssim_weight / 3)
            loss += _compute_channel_gradient(args, channel, planes) * (args.l1_weight / 3)
        for row in range(min(_TILE_PX, height - top)):
            for column in range(0, min(_TILE_PX, width - left), LANE_COUNT):
                pixel = (top + row) * width + left + column
                count = min(LANE_COUNT, width - left - column)
                offset = _GRADIENT + row * _ROW_STRIDE + column
                d_red = d_green = d_blue = broadcast(0.0)
                if images_differ:
                    d_red = load(planes, offset)
                    d_green = load(planes, offset + _PLANE_STRIDE)
                    d_blue = load(planes, offset + 2 * _PLANE_STRIDE)
                store_columns(args.d_color, pixel * 3, count, (d_red, d_green, d_blue))
                target_alpha = extract_byte(load_columns(args.target, pixel, count, 1)[0], 3) * (1 / 255)
                alpha_error = load_columns(args.alpha, pixel, count, 1)[0] - target_alpha
                store_columns(args.d_alpha, pixel, count, (_compute_l1_gradient(alpha_error, args.mask_weight),))
                loss += absolute(alpha_error) * args.mask_weight
        tile_losses[tile_y, tile_x] = reduce_sum(loss)


@njit_parallel
def _compute_tile_losses(args: _LossArguments, thread_count: int) -> Array:
    """Fill `args.d_color` and `args.d_alpha`, and return the loss of each tile."""
    height, width = args.alpha.shape
    tile_losses = np.empty((-(-height // _TILE_PX), -(-width // _TILE_PX)))
    job_counter = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        _run_worker(args, tile_losses, job_counter)
    return tile_losses
