"""The image loss and its gradient in two Triton kernels: one computes SSIM's partial derivatives, one blurs them.

Each lane handles one channel of one pixel and reads its whole 2D window, mostly from cache. At an avatar's image sizes
that is faster than the additional kernel launches of a separable blur. The notation is that of `loss_cpu`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splatkin.compute.devices import TRITON_OPTIONS, get_device_constant
from splatkin.metrics.pixelwise import SSIM_C1, SSIM_C2, SSIM_RADIUS, SSIM_WINDOW

_BLOCK_SIZE = tl.constexpr(512)
_RADIUS = tl.constexpr(SSIM_RADIUS)
_TAP_COUNT = tl.constexpr(len(SSIM_WINDOW))
_C1 = tl.constexpr(SSIM_C1)
_C2 = tl.constexpr(SSIM_C2)


def compute_loss_and_gradients(
    color: Tensor, alpha: Tensor, target_rgba: Tensor, background: Tensor, weights: tuple[float, float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """See `loss_cpu.compute_loss_and_gradients`."""
    height, width = alpha.shape
    grid = (triton.cdiv(color.numel(), _BLOCK_SIZE.value),)
    partials = color.new_empty(height, width, 3, 4)
    block_losses = color.new_empty(grid)
    d_color = torch.empty_like(color)
    d_alpha = torch.empty_like(alpha)
    window = get_device_constant(SSIM_WINDOW, color.device)
    shared_args = color, target_rgba, background, window, partials, width, height
    with torch.cuda.device_of(color):
        _compute_ssim_partials[grid](*shared_args, **TRITON_OPTIONS)
        _compute_gradients[grid](*shared_args, alpha, block_losses, d_color, d_alpha, *weights, **TRITON_OPTIONS)
    return block_losses.sum(), d_color, d_alpha


@triton.jit
def _get_lane_coordinates(width, height):
    """Return each lane's flat element index, pixel index, channel, x and y, and whether it is in range."""
    element = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    pixel = (element // 3).to(tl.int32)
    return element, pixel, (element % 3).to(tl.int32), pixel % width, pixel // width, pixel < width * height


@triton.jit
def _compute_sign(values):
    return tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))


@triton.jit
def _load_images(color, target, pixel, channel, background_value, in_image):
    """Return the rendered and target values, both `background_value` where not `in_image`, and the target's alpha."""
    target_alpha = tl.load(target + pixel * 4 + 3, in_image, 0).to(tl.float32) * (1 / 255)
    premultiplied = tl.load(target + pixel * 4 + channel, in_image, 0).to(tl.float32) * (1 / 255)
    target_value = premultiplied + (1 - target_alpha) * background_value
    return tl.load(color + pixel * 3 + channel, in_image, background_value), target_value, target_alpha


@triton.jit
def _get_tap(window, tap, x, y, width, height, in_range):
    """Return the weight and pixel index of the row-major window position `tap`, and whether it is in the image."""
    row = tap // _TAP_COUNT
    column = tap - row * _TAP_COUNT
    tap_x = x + column - _RADIUS
    tap_y = y + row - _RADIUS
    in_image = in_range & (tap_x >= 0) & (tap_x < width) & (tap_y >= 0) & (tap_y < height)
    return tl.load(window + row) * tl.load(window + column), tap_y * width + tap_x, in_image


@triton.jit(do_not_specialize=["width", "height"])
def _compute_ssim_partials(color, target, background, window, partials, width, height):
    """Fill `partials` with SSIM's derivatives for the window means of a, a² and ab, and with SSIM itself.

    The derivatives are stored without the constant factors that `_compute_gradients` applies.
    """
    element, _, channel, x, y, in_range = _get_lane_coordinates(width, height)
    background_value = tl.load(background + channel)
    mean_a = 0 * background_value
    mean_b = 0 * background_value
    mean_squares = 0 * background_value
    mean_ab = 0 * background_value
    for tap in range(_TAP_COUNT * _TAP_COUNT):
        weight, neighbor, in_image = _get_tap(window, tap, x, y, width, height, in_range)
        a, b, _alpha = _load_images(color, target, neighbor, channel, background_value, in_image)
        mean_a += weight * a
        mean_b += weight * b
        mean_squares += weight * (a * a + b * b)
        mean_ab += weight * a * b
    product_of_means = mean_a * mean_b
    squared_means = mean_a * mean_a + mean_b * mean_b
    luminance_num = 2 * product_of_means + _C1
    structure_num = 2 * (mean_ab - product_of_means) + _C2
    luminance_den = squared_means + _C1
    structure_den = mean_squares - squared_means + _C2
    inverse_den = 1 / (luminance_den * structure_den)
    ssim = luminance_num * structure_num * inverse_den
    output = partials + element * 4
    mean_partial = mean_b * (structure_num - luminance_num) - mean_a * ssim * (structure_den - luminance_den)
    tl.store(output, mean_partial * inverse_den, in_range)
    tl.store(output + 1, ssim / structure_den, in_range)
    tl.store(output + 2, luminance_num * inverse_den, in_range)
    tl.store(output + 3, ssim, in_range)


@triton.jit(do_not_specialize=["width", "height"])
def _compute_gradients(
    color, target, background, window, partials, width, height, alpha, block_losses, d_color, d_alpha,
    l1_weight, ssim_weight, mask_weight,
):  # fmt: skip
    """Fill `d_color`, `d_alpha` and this program's entry of `block_losses`."""
    element, pixel, channel, x, y, in_range = _get_lane_coordinates(width, height)
    a, b, target_alpha = _load_images(color, target, pixel, channel, tl.load(background + channel), in_range)
    half_d_ssim = 0 * a
    for tap in range(_TAP_COUNT * _TAP_COUNT):
        weight, neighbor, in_image = _get_tap(window, tap, x, y, width, height, in_range)
        pointer = partials + (neighbor * 3 + channel).to(tl.int64) * 4
        derivative = tl.load(pointer, in_image, 0.0) - a * tl.load(pointer + 1, in_image, 0.0)
        derivative += b * tl.load(pointer + 2, in_image, 0.0)
        half_d_ssim += weight * derivative
    tl.store(d_color + element, (l1_weight * _compute_sign(a - b) - 2 * ssim_weight * half_d_ssim) / 3, in_range)
    alpha_error = tl.load(alpha + pixel, in_range, 0.0) - target_alpha
    tl.store(d_alpha + pixel, mask_weight * _compute_sign(alpha_error), in_range & (channel == 0))
    l1_loss = l1_weight * tl.abs(a - b)
    ssim = tl.load(partials + element * 4 + 3, in_range, 1.0)
    loss = l1_loss + ssim_weight * (1 - ssim) + mask_weight * tl.abs(alpha_error)
    tl.store(block_losses + tl.program_id(0), tl.sum(loss) / 3)
