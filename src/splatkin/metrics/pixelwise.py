"""PSNR, and SSIM as defined by Wang et al., for images (H, W, C) with values from 0 to 1."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from splatkin.metrics.lazy_image import LazyImage

SSIM_RADIUS = 5
_SSIM_SIGMA = 1.5
SSIM_WINDOW = torch.softmax(-0.5 * (torch.arange(-SSIM_RADIUS, SSIM_RADIUS + 1.0).double() / _SSIM_SIGMA) ** 2, 0)
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
# The metrics are computed in tiles, which fit in the CPU cache and bound the memory use.
_TILE_HEIGHT = 128
_TILE_WIDTH = 1024


def compute_psnr(a: Tensor | LazyImage, b: Tensor | LazyImage) -> Tensor:
    """Return the PSNR of `a` and `b` in decibels; 100 for identical images."""
    mean_squared_error = _compute_tiled_mean(lambda tile_a, tile_b: (tile_a - tile_b).square(), a, b, overlap=0)
    return -10 * mean_squared_error.clamp_min(1e-10).log10()


def compute_ssim(a: Tensor | LazyImage, b: Tensor | LazyImage) -> Tensor:
    """Return the mean SSIM of `a` and `b` over the windows that lie entirely inside the image."""
    return _compute_tiled_mean(compute_ssim_map, a, b, overlap=2 * SSIM_RADIUS)


def _compute_tiled_mean(
    compute_map: Callable[[Tensor, Tensor], Tensor], a: Tensor | LazyImage, b: Tensor | LazyImage, overlap: int
) -> Tensor:
    """Return the mean of `compute_map(a, b)`, a local function whose result is `overlap` pixels smaller per axis."""
    height = a.shape[0] - overlap
    width = a.shape[1] - overlap
    if min(height, width) < 1:
        raise ValueError(f"a and b must have over {overlap} pixels per side, got {a.shape[1]}x{a.shape[0]}")
    windows = (
        (slice(top, top + _TILE_HEIGHT + overlap), slice(left, left + _TILE_WIDTH + overlap))
        for top in range(0, height, _TILE_HEIGHT)
        for left in range(0, width, _TILE_WIDTH)
    )
    # A running sum, because a list of small tensors between large temporary ones fragments the heap.
    total = reduce(torch.add, (compute_map(a[window], b[window]).sum() for window in windows))
    return total / (height * width * math.prod(a.shape[2:]))


def compute_ssim_map(a: Tensor, b: Tensor) -> Tensor:
    """Return the SSIM of `a` and `b` in each window, as (H - 10, W - 10, C)."""
    moments = torch.cat([a, b, a * a + b * b, a * b], -1).permute(2, 0, 1)[None]
    window = SSIM_WINDOW.to(a).expand(moments.shape[1], 1, 1, -1)
    for weights in (window, window.mT):
        moments = torch.nn.functional.conv2d(moments, weights, groups=len(weights))
    mean_a, mean_b, mean_of_squares, mean_of_product = moments[0].permute(1, 2, 0).chunk(4, -1)
    product_of_means = mean_a * mean_b
    squares_of_means = mean_a * mean_a + mean_b * mean_b
    numerator = (2 * product_of_means + SSIM_C1) * (2 * (mean_of_product - product_of_means) + SSIM_C2)
    denominator = (squares_of_means + SSIM_C1) * (mean_of_squares - squares_of_means + SSIM_C2)
    return numerator / denominator
