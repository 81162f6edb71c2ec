"""Refine the depth map of a close-up.

An avatar's splats lie in loose layers, and their mean depth misses a brow or an eye by millimeters. A sharp texture
reveals that error from the side. The depth is therefore refined by multi-view stereo between renders of the avatar.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, normalize

from splatkin.inset.face.align import CloseUp
from splatkin.inset.face.head import OCCLUSION_DEPTH_M, HeadView, compute_normals
from splatkin.inset.face.images import IMAGE_SIZE_PX, sample_image
from splatkin.inset.regions import resize_image

_OPTIMIZATION_SIZE_PX = IMAGE_SIZE_PX // 3
_GRID_SIZES = (8, 16, 32, 64)  # The depth offset is the sum of a pyramid of grids with this many cells per side.
_LEARNING_RATE_M = 2e-4
_REGULARIZER_WEIGHT = 2.0
_MIN_VALIDITY = 0.1
_MIN_VIEW_COSINE = 0.3  # Between a point's normal and the direction to a view that contributes to its depth.
_MAX_VIEW_WEIGHT = 0.4


def refine_depth(close_up: CloseUp, stereo_views: Sequence[HeadView], step_count: int) -> CloseUp:
    """Move the surface points of `close_up` along their rays, until their colors agree with `stereo_views`."""
    view = close_up.view
    channels = torch.cat([view.composite_over(0.5), view.points_m, view.normals, close_up.validity[:, :, None]], 2)
    channels = _downscale_for_optimization(channels)
    valid_mask = channels[:, :, -1] > _MIN_VALIDITY
    colors, points_m, normals, _ = channels[valid_mask].split(3, 1)
    rays = normalize(points_m - view.camera.position_m, dim=1)
    view_weights = torch.stack([_compute_view_weights(stereo_view, points_m, normals) for stereo_view in stereo_views])
    view_weights = view_weights / view_weights.sum(0).clamp_min(1)
    images = [_downscale_for_optimization(stereo_view.composite_over(0.5)) for stereo_view in stereo_views]
    image_batch = torch.stack(images).movedim(3, 1)

    def project_points(offset_m: float) -> Tensor:
        """Return the (views, N, 2) `grid_sample` coordinates of the points, moved by `offset_m` along their rays."""
        moved_m = points_m + offset_m * rays
        return torch.stack(
            [2 * stereo_view.camera.project(moved_m) / IMAGE_SIZE_PX - 1 for stereo_view in stereo_views]
        )

    # Over about a centimeter, a point's projection is linear in its offset.
    initial_coordinates = project_points(0)
    jacobians = (project_points(OCCLUSION_DEPTH_M) - initial_coordinates) / OCCLUSION_DEPTH_M

    grids = [torch.zeros(1, 1, size, size, requires_grad=True) for size in _GRID_SIZES]
    optimizer = torch.optim.Adam(grids, _LEARNING_RATE_M)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    with torch.enable_grad():
        for _ in range(step_count):
            offsets_m = _sum_pyramid(grids, _OPTIMIZATION_SIZE_PX)[valid_mask][:, None]
            coordinates = initial_coordinates + jacobians * offsets_m
            sampled_colors = grid_sample(image_batch, coordinates[:, None], align_corners=False)[:, :, 0]
            photometric_loss = (view_weights * (sampled_colors - colors.T).square().sum(1)).sum(0).mean()
            regularizer = sum(size * grid.square().mean() for size, grid in zip(_GRID_SIZES, grids, strict=True))
            optimizer.zero_grad()
            (photometric_loss + _REGULARIZER_WEIGHT * regularizer).backward()
            optimizer.step()
            scheduler.step()
    offsets_m = _sum_pyramid(grids, IMAGE_SIZE_PX).detach()[:, :, None]
    refined_m = view.points_m + offsets_m * normalize(view.points_m - view.camera.position_m, dim=2)
    return replace(close_up, view=replace(view, points_m=refined_m, normals=compute_normals(refined_m)))


def _downscale_for_optimization(image: Tensor) -> Tensor:
    return resize_image(image, _OPTIMIZATION_SIZE_PX, _OPTIMIZATION_SIZE_PX)


def _sum_pyramid(grids: Sequence[Tensor], size_px: int) -> Tensor:
    """Upsample and add (1, 1, n, n) `grids` from coarse to fine. Return a (`size_px`, `size_px`) map."""
    total = grids[0]
    for grid in grids[1:]:
        total = grid + interpolate(total, grid.shape[2:], mode="bicubic")
    return interpolate(total, size_px, mode="bicubic")[0, 0]


def _compute_view_weights(view: HeadView, points_m: Tensor, normals: Tensor) -> Tensor:
    """Return how directly `view` faces each of the (N, 3) `points_m`, and 0 for the occluded ones."""
    visible_points_m = sample_image(view.points_m, view.camera.project(points_m))
    is_visible = (visible_points_m - points_m).norm(dim=1) < OCCLUSION_DEPTH_M
    cosines = (normalize(view.camera.position_m - points_m, dim=1) * normals).sum(1)
    return (cosines - _MIN_VIEW_COSINE).clamp(0, _MAX_VIEW_WEIGHT) * is_visible
