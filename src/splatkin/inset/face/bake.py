"""Project the close-ups onto the head, and fit subdivided splats to views of the result from all around."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product
from operator import itemgetter

import roma
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar import Avatar
from splatkin.avatar.surface_sampling import compute_quats_from_normals
from splatkin.compute.devices import detach_tensors, map_tensors
from splatkin.inset.face.align import CloseUp
from splatkin.inset.face.depth import refine_depth
from splatkin.inset.face.head import Head, HeadView
from splatkin.inset.face.images import IMAGE_SIZE_PX
from splatkin.inset.face.replacement import replace_splats
from splatkin.inset.face.reprojection import sample_close_ups
from splatkin.inset.settings import FaceInsetSettings
from splatkin.progress import track_progress
from splatkin.splat import Splats, draw

_MIN_REPLACE_CONFIDENCE = 0.05  # Splats that the photos show with a lower confidence are left unchanged.
_MIN_SNAP_CONFIDENCE = 0.7  # New splats with a higher confidence are initialized as discs on the surface.

_SPLAT_SPACING_M = 0.0011
_DENSITY_NEIGHBOR_COUNT = 12
_MIN_SPLIT_AREA = 2.5  # In units of the squared spacing. A splat that covers less is not split.
_MAX_CHILD_COUNT = 12
_SPIRAL_RADIUS = 1.4  # In standard deviations of the parent.
_DISC_SCALES = (0.7, 0.7, 0.2)  # In units of the spacing.
_DISC_OPACITY = 0.8

_ALPHA_CONTRAST = 2.5
_MIN_VIEW_STRIDE = 7
_MEANS_LR = 1.2e-4
_QUATS_LR = 0.01
_LOG_SCALES_LR = 0.02
_OPACITY_LOGITS_LR = 0.06
_COLORS_LR = 0.012


def bake_close_ups(avatar: Avatar, head: Head, close_ups: Sequence[CloseUp], settings: FaceInsetSettings) -> Avatar:
    """Return `avatar` with the detail of `close_ups` on its `head`. Splats that no photo shows are unchanged."""
    views = [
        head.render_view(head.make_camera(IMAGE_SIZE_PX, math.radians(yaw_deg), math.radians(pitch_deg)))
        for yaw_deg, pitch_deg in product(settings.view_yaws_deg, settings.view_pitches_deg)
    ]
    close_ups = [refine_depth(close_up, views, settings.depth_step_count) for close_up in close_ups]
    is_replaced = sample_close_ups(close_ups, head.splats.means).confidence[:, 0] > _MIN_REPLACE_CONFIDENCE
    child_counts = _compute_child_counts(head.splats.means)[is_replaced]
    parents = map_tensors(head.splats, itemgetter(is_replaced))
    fixed_splats = map_tensors(head.splats, itemgetter(~is_replaced))
    targets = [_build_target(view, close_ups) for view in track_progress(views, "Projecting the photos")]
    children = _snap_to_surface(_split_splats(parents, child_counts), close_ups)
    children = _fit_splats(children, fixed_splats, targets, settings.bake_step_count)
    return replace_splats(avatar, head.indices[is_replaced], child_counts, children)


def _build_target(view: HeadView, close_ups: Sequence[CloseUp]) -> HeadView:
    """Return `view` textured with `close_ups`, with its silhouette sharpened to match them."""
    samples = sample_close_ups(close_ups, view.points_m, view.camera.position_m)
    alpha = view.alpha[:, :, None]
    colors = (view.color / alpha.clamp_min(1e-3)).lerp(samples.colors, samples.confidence)
    alpha = (0.5 + _ALPHA_CONTRAST * (alpha - 0.5)).clamp(0, 1)
    return replace(view, color=colors * alpha, alpha=alpha[:, :, 0])


def _compute_child_counts(means: Tensor) -> Tensor:
    """Return the number of children that each splat needs for a spacing of `_SPLAT_SPACING_M`."""
    neighbor_count = min(_DENSITY_NEIGHBOR_COUNT, len(means) - 1)
    distances_m, _ = KDTree(means).query(means, [neighbor_count + 1])
    radii_m = torch.from_numpy(distances_m[:, 0])
    areas = math.pi * radii_m.square() / neighbor_count / _SPLAT_SPACING_M**2
    return areas.round().clamp(max=_MAX_CHILD_COUNT).long().where(areas > _MIN_SPLIT_AREA, 1)


def _split_splats(parents: Splats, child_counts: Tensor) -> Splats:
    """Replace each parent with its children, on a golden-angle spiral in the plane of its two longest axes."""
    children = map_tensors(parents, lambda values: values.repeat_interleave(child_counts, 0))
    indices = torch.arange(len(children.means))
    sibling_counts = child_counts.repeat_interleave(child_counts)
    sibling_indices = indices - (child_counts.cumsum(0) - child_counts).repeat_interleave(child_counts)
    radii = _SPIRAL_RADIUS * ((sibling_indices + 0.5) / sibling_counts).sqrt() * (sibling_counts > 1)
    angles = indices * math.pi * (3 - math.sqrt(5))
    spiral = torch.stack([radii * angles.cos(), radii * angles.sin(), torch.zeros_like(radii)], 1)
    axes_by_length = children.scales.argsort(1, descending=True)
    local_offsets = children.scales * torch.empty_like(spiral).scatter(1, axes_by_length, spiral)
    quats_xyzw = normalize(children.quats_wxyz.roll(-1, 1), dim=1)
    means = children.means + roma.quat_action(quats_xyzw, local_offsets)
    return replace(children, means=means, scales=children.scales / sibling_counts[:, None].sqrt())


def _snap_to_surface(splats: Splats, close_ups: Sequence[CloseUp]) -> Splats:
    """Turn the `splats` that `close_ups` show clearly into small discs on their surface, with their colors."""
    samples = sample_close_ups(close_ups, splats.means)
    is_snapped = samples.confidence > _MIN_SNAP_CONFIDENCE  # (N, 1)
    disc_quats = compute_quats_from_normals(normalize(samples.normals, dim=1))
    return Splats(
        means=torch.where(is_snapped, samples.points_m, splats.means),
        quats_wxyz=torch.where(is_snapped, disc_quats, splats.quats_wxyz),
        scales=torch.where(is_snapped, torch.tensor(_DISC_SCALES) * _SPLAT_SPACING_M, splats.scales),
        opacities=torch.where(is_snapped[:, 0], _DISC_OPACITY, splats.opacities),
        colors=torch.where(is_snapped, samples.colors.clamp(0, 1), splats.colors),
    )


def _fit_splats(initial: Splats, fixed_splats: Splats, targets: Sequence[HeadView], step_count: int) -> Splats:
    """Optimize `initial`, rendered together with `fixed_splats`, to match `targets` over random backgrounds."""
    means = initial.means.clone().requires_grad_()
    quats_wxyz = initial.quats_wxyz.clone().requires_grad_()
    log_scales = initial.scales.log().requires_grad_()
    opacity_logits = initial.opacities.logit(0.02).requires_grad_()
    colors = initial.colors.clone().requires_grad_()
    parameter_groups = [
        {"params": means, "lr": _MEANS_LR},
        {"params": quats_wxyz, "lr": _QUATS_LR},
        {"params": log_scales, "lr": _LOG_SCALES_LR},
        {"params": opacity_logits, "lr": _OPACITY_LOGITS_LR},
        {"params": colors, "lr": _COLORS_LR},
    ]
    optimizer = torch.optim.Adam(parameter_groups, eps=1e-15, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    rng = torch.Generator().manual_seed(0)
    # Consecutive steps use distant views. The stride is coprime to the number of views, so that all are visited.
    view_stride = next(stride for stride in count(_MIN_VIEW_STRIDE) if math.gcd(stride, len(targets)) == 1)

    def build_splats() -> Splats:
        return Splats(means, quats_wxyz, log_scales.exp(), opacity_logits.sigmoid(), colors)

    with torch.enable_grad():
        for step in track_progress(range(step_count), "Baking the detail"):
            target = targets[step * view_stride % len(targets)]
            background = torch.rand(3, generator=rng)
            splats = Splats.concatenate([build_splats(), fixed_splats])
            rendered = draw(splats, target.camera, background=background, antialias=True).color
            loss = (rendered - target.composite_over(background)).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            colors.detach().clamp_(0, 1)
    return detach_tensors(build_splats())
