"""The image loss: L1, SSIM and a mask term. One fused pass computes its value and its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.arrays import check_shapes
from splatkin.compute import devices
from splatkin.metrics.pixelwise import SSIM_RADIUS, compute_ssim_map
from splatkin.splat import Rendering

_L1_WEIGHT = 0.8
_SSIM_WEIGHT = 0.2
_MASK_WEIGHT = 0.3  # Of the L1 error between the rendered alpha and the target's.


def compute_image_loss(image: Rendering, target_rgba: Tensor, background: Tensor) -> Tensor:
    """Return the mean per-pixel loss of `image`, which was rendered over the (3,) color `background`.

    `target_rgba` is (H, W, 4) uint8, with premultiplied alpha.
    """
    check_shapes(color=(image.color, "H W 3"), alpha=(image.alpha, "H W"), target=(target_rgba, "H W 4"))
    color = image.color.float().contiguous()
    alpha = image.alpha.float().contiguous()
    return _ImageLoss.apply(color, alpha, target_rgba.contiguous(), background.float().contiguous())


def compute_reference_loss(image: Rendering, target_rgba: Tensor, background: Tensor) -> Tensor:
    """Compute `compute_image_loss` in plain PyTorch. For SSIM, both images are padded with `background`."""
    target = target_rgba.to(image.color) / 255
    target_color = target[:, :, :3] + (1 - target[:, :, 3:]) * background
    padding = (0, 0, *[2 * SSIM_RADIUS] * 4)
    padded_image = pad(image.color - background, padding) + background
    padded_target = pad(target_color - background, padding) + background
    ssim = compute_ssim_map(padded_image, padded_target)[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS]
    color_loss = _L1_WEIGHT * (image.color - target_color).abs() + _SSIM_WEIGHT * (1 - ssim)
    return color_loss.mean() + _MASK_WEIGHT * (image.alpha - target[:, :, 3]).abs().mean()


class _ImageLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, color: Tensor, alpha: Tensor, target: Tensor, background: Tensor) -> Tensor:
        # Each backend is imported on first use, so that the CPU path never requires Triton.
        if devices.get_backend(color.device) == "cpu":
            from splatkin.train.loss_cpu import compute_loss_and_gradients
        else:
            from splatkin.train.loss_gpu import compute_loss_and_gradients

        pixel_count = alpha.numel()
        weights = (_L1_WEIGHT / pixel_count, _SSIM_WEIGHT / pixel_count, _MASK_WEIGHT / pixel_count)
        loss, *ctx.gradients = compute_loss_and_gradients(color.detach(), alpha.detach(), target, background, weights)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_color, d_alpha = ctx.gradients
        # `d_loss` is almost always 1. On the CPU, checking for that saves a pass over the image.
        if d_loss.is_cpu and d_loss == 1:
            return d_color, d_alpha, None, None
        return d_loss * d_color, d_loss * d_alpha, None, None
