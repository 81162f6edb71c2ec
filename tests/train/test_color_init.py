"""Color back-projection and filling, on inputs with a known result."""

import torch

from splatkin.train import TrainingView
from splatkin.train.color_init import compute_visibility, fill_unobserved_colors, gather_pixel_colors
from splatkin_dev.samples import make_front_camera, make_toy_avatar


def test_gather_pixel_colors_ignores_background():
    rgba = torch.zeros(96, 96, 4, dtype=torch.uint8)
    rgba[:, :48] = torch.tensor([51, 102, 204, 255])
    posed_view = (make_toy_avatar().pose(), TrainingView(rgba, make_front_camera()))
    colors, pixel_counts = gather_pixel_colors([posed_view], torch.tensor([0, 0, 1.0]).expand(400, 3))
    is_observed = pixel_counts > 0.1
    assert 50 < is_observed.sum() < 300
    torch.testing.assert_close(colors[is_observed].mean(0), torch.tensor([0.2, 0.4, 0.8]))


def test_unobserved_splats_get_color_of_neighbors():
    positions = torch.arange(60.0)[:, None] * torch.ones(3)
    expected = (positions > 30).float()
    unobserved_indices = [5, 55]
    colors = expected.clone()
    colors[unobserved_indices] = 0.5
    pixel_counts = torch.ones(60)
    pixel_counts[unobserved_indices] = 0
    visibility = compute_visibility(pixel_counts, torch.ones(60))
    assert torch.equal(fill_unobserved_colors(colors, visibility, positions), expected)
