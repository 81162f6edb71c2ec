"""InsetGAN's loss terms (Frühstück et al. 2022). Each is a weighted sum of L1 and LPIPS over part of an image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatkin.inset.regions import Region, resize_image
from splatkin.metrics.lpips import LPIPS

# The coarse term downscales by at least this factor, and to at most this size.
_MIN_COARSE_DOWNSCALE_FACTOR = 4
_MAX_COARSE_SIZE_PX = 64
_MAX_LPIPS_SIZE_PX = 256


@dataclass(frozen=True)
class Term:
    """The weights of L1 and of LPIPS in one loss term."""

    l1: float = 0.0
    lpips: float = 0.0


@dataclass(frozen=True)
class Weights:
    """The loss weights that apply while the latents of one generator are optimized."""

    coarse: Term = Term()
    """Between the inset and the canvas under it, both downscaled."""
    border: Term = Term()
    """Between the inset and the canvas along the edge of the region."""
    keep: Term = Term()
    """Between the current and the initial image: outside the regions for a canvas, in the interior for an inset."""
    to_mean: float = 0.0
    """Penalizes the distance from the latent that all layers share to the generator's mean."""
    offsets: float = 0.0
    """Penalizes the distance from each layer's latent to the shared one."""


def compute_consistency_loss(canvas: Tensor, inset: Tensor, region: Region, weights: Weights, metric: LPIPS) -> Tensor:
    """Return the sum of the coarse and the border term between `inset` and `region` of `canvas`."""
    canvas_patch = canvas[region.window]
    inset_patch = region.resize_to_window(inset)
    downscale_factor = max(_MIN_COARSE_DOWNSCALE_FACTOR, max(canvas_patch.shape[:2]) / _MAX_COARSE_SIZE_PX)
    mask = region.mask[region.window]
    coarse_loss = compute_masked_loss(canvas_patch, inset_patch, mask, weights.coarse, metric, downscale_factor)
    border_loss = compute_masked_loss(canvas_patch, inset_patch, region.border_mask, weights.border, metric)
    return coarse_loss + border_loss


def compute_masked_loss(
    image_a: Tensor, image_b: Tensor, mask: Tensor, term: Term, metric: LPIPS, downscale_factor: float = 1
) -> Tensor:
    """Compare two (H, W, 3) images under an (H, W) `mask`. L1 is the mean over the mask, whatever its area."""
    if term == Term():
        return image_a.new_zeros(())
    optimized, target = (image_b, image_a) if image_b.requires_grad else (image_a, image_b)
    # Outside the mask both images show the target, which gives the LPIPS features a realistic context.
    pair = torch.cat([torch.where(mask[:, :, None], optimized, target), target], 2)
    difference = torch.sub(*_downscale_pair(pair, downscale_factor, 1))
    loss = term.l1 * difference.abs().mean() / mask.float().mean().clamp_min(1e-9)
    if term.lpips:
        lpips_downscale_factor = max(downscale_factor, max(mask.shape) / _MAX_LPIPS_SIZE_PX)
        optimized, target = _downscale_pair(pair, lpips_downscale_factor, metric.min_size_px)
        loss = loss + term.lpips * metric(optimized.clamp(0, 1), target.detach().clamp(0, 1))
    return loss


def compute_border_error(canvas: Tensor, inset: Tensor, region: Region) -> float:
    """Return the mean absolute difference along the border of `region`, with both images clamped as when saved."""
    difference = canvas[region.window].clamp(0, 1) - region.resize_to_window(inset).clamp(0, 1)
    return float(difference[region.border_mask].abs().mean())


def _downscale_pair(pair: Tensor, factor: float, min_size_px: int) -> tuple[Tensor, ...]:
    """Downscale an (H, W, 6) `pair` of images, and split it into the two."""
    height, width = (max(round(size / factor), min_size_px) for size in pair.shape[:2])
    return resize_image(pair, width, height).split(3, 2)
