"""Both backends' fused image losses match the float64 PyTorch reference in value and gradient."""

import pytest
import torch

from splatkin import Rendering
from splatkin.train.loss import compute_image_loss, compute_reference_loss


def make_loss_inputs(height, width, foreground_px):
    """Return color, alpha, target and background. Only the first `foreground_px` rows and columns are not empty."""
    torch.manual_seed(0)
    background = torch.rand(3)
    mask = torch.zeros(height, width)
    mask[:foreground_px, :foreground_px] = 1
    alpha = torch.rand(height, width) * mask
    target_alpha = torch.rand(height, width, 1) * mask[:, :, None]
    color = torch.rand(height, width, 3) * alpha[:, :, None] + (1 - alpha[:, :, None]) * background
    target = (255 * torch.cat([torch.rand(height, width, 3) * target_alpha, target_alpha], 2)).byte()
    return color, alpha, target, background


def assert_matches_reference(device, size):
    color, alpha, target, background = (tensor.to(device) for tensor in make_loss_inputs(*size))

    def evaluate_loss(loss_function, dtype):
        leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in (color, alpha)]
        loss = alpha.numel() * loss_function(Rendering(*leaves), target, background.to(dtype))
        return [tensor.float() for tensor in (loss, *torch.autograd.grad(loss, leaves))]

    actual = evaluate_loss(compute_image_loss, torch.float32)
    expected = evaluate_loss(compute_reference_loss, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("size", [(1, 1, 1), (7, 21, 30), (70, 5, 70), (4, 150, 59)])
def test_image_loss_matches_reference(device, size):
    assert_matches_reference(device, size)


def test_image_loss_matches_reference_across_cpu_tile_boundaries():
    assert_matches_reference("cpu", (130, 149, 150))


def test_image_loss_rejects_target_of_different_size():
    color, alpha, target, background = make_loss_inputs(20, 20, 20)
    with pytest.raises(ValueError, match="target has shape"):
        compute_image_loss(Rendering(color, alpha), target[1:], background)
