"""Projective texturing: sample and blend the close-ups at points near the surface of the head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.inset.face.align import CloseUp
from splatkin.inset.face.head import OCCLUSION_DEPTH_M
from splatkin.inset.face.images import sample_image

# A photo's confidence rises from 0 to 1 between these cosines of the angle between its ray and the normal.
_GRAZING_COSINE = 0.2
_FRONTAL_COSINE = 0.45
_NEWTON_ITERATION_COUNT = 3
_BLEND_EXPONENT = 12


@dataclass(frozen=True, eq=False)
class PhotoSamples:
    """The blended color and geometry of the close-ups at points on their surface."""

    colors: Tensor  # (..., 3)
    points_m: Tensor  # (..., 3)
    normals: Tensor  # (..., 3)
    confidence: Tensor  # (..., 1), 0 to 1


def sample_close_ups(
    close_ups: Sequence[CloseUp], query_points_m: Tensor, ray_origin_m: Tensor | None = None
) -> PhotoSamples:
    """Sample `close_ups` where the rays through the (..., 3) `query_points_m` intersect their surfaces.

    The rays start at `ray_origin_m` or, by default, at the camera of each close-up.
    """
    samples = []
    confidences = []
    scores = []
    for close_up in close_ups:
        view = close_up.view
        camera = view.camera
        geometry = torch.cat([view.points_m, view.normals, close_up.validity[:, :, None]], 2)
        rays = normalize(query_points_m - (camera.position_m if ray_origin_m is None else ray_origin_m), dim=-1)
        points_m = query_points_m
        for _ in range(_NEWTON_ITERATION_COUNT):
            surface_m, normals, validity = sample_image(geometry, camera.project(points_m)).split(3, -1)
            plane_distances_m = _compute_dot_products(surface_m - points_m, normals)
            steps_m = plane_distances_m / _compute_dot_products(rays, normals).clamp(max=-_FRONTAL_COSINE)
            points_m = points_m + rays * steps_m.clamp(-OCCLUSION_DEPTH_M, OCCLUSION_DEPTH_M)
        cosines = _compute_dot_products(normalize(camera.position_m - points_m, dim=-1), normals)
        surface_distances_m = (surface_m - query_points_m).norm(dim=-1, keepdim=True)
        distance_weights = (2 - 2 * surface_distances_m / OCCLUSION_DEPTH_M).clamp(0, 1)
        angle_weights = ((cosines - _GRAZING_COSINE) / (_FRONTAL_COSINE - _GRAZING_COSINE)).clamp(0, 1)
        confidence = validity * distance_weights * angle_weights
        colors = sample_image(close_up.photo, camera.project(points_m), "bicubic")
        samples.append(torch.cat([colors, points_m, normals], -1))
        confidences.append(confidence)
        # Two photos never align exactly, so each point mostly takes the photo that faces it most directly.
        # The confidence has the same exponent, or a photo's unreliable edge would win by its angle alone.
        scores.append((confidence * cosines.clamp_min(0.1)).double() ** _BLEND_EXPONENT)
    blend_weights = normalize(torch.stack(scores), p=1, dim=0, eps=1e-300).float()
    colors, points_m, normals = (blend_weights * torch.stack(samples)).sum(0).split(3, -1)
    return PhotoSamples(colors, points_m, normals, torch.stack(confidences).amax(0))


def _compute_dot_products(vectors_a: Tensor, vectors_b: Tensor) -> Tensor:
    return (vectors_a * vectors_b).sum(-1, keepdim=True)
