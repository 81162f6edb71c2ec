"""The reference rasterizer, in plain PyTorch. It defines what the kernels compute, and costs O(splats × pixels)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatkin.camera import Camera
from splatkin.splat.model import (
    BLUR_PX2,
    GUARD_BAND,
    MAX_ALPHA,
    MIN_ALPHA,
    MIN_TRANSMITTANCE,
    NEAR_PLANE_M,
    Rendering,
    SkinWeights,
    Splats,
    clamp_keeping_gradient,
)


@dataclass(frozen=True, eq=False)
class Projection:
    """Splats as 2D Gaussians in the image."""

    centers_px: Tensor  # (N, 2)
    covariances_px2: Tensor  # (N, 2, 2), including the blur
    depths: Tensor  # (N,)
    compensations: Tensor  # (N,): the opacity factor that compensates for the area added by the blur


def project_splats(splats: Splats, camera: Camera, world_from_rest: Tensor | None = None) -> Projection:
    """Project `splats` through `camera`, after applying the optional (N, 4, 4) per-splat `world_from_rest`."""
    pixel_from_rest = camera.pixel_from_world.to(splats.means).expand(len(splats.means), 3, 4)
    if world_from_rest is not None:
        pixel_from_rest = pixel_from_rest @ world_from_rest
    linear = pixel_from_rest[:, :, :3]
    points = (linear @ splats.means[:, :, None])[:, :, 0] + pixel_from_rest[:, :, 3]
    depths = points[:, 2].clamp_min(NEAR_PLANE_M)
    centers = points[:, :2] / depths[:, None]

    image_size = centers.new_tensor([camera.width, camera.height])
    clamped_centers = centers.clamp(-GUARD_BAND * image_size, (1 + GUARD_BAND) * image_size)
    jacobians = (linear[:, :2] - clamped_centers[:, :, None] * linear[:, 2:]) / depths[:, None, None]
    quat_w, quat_xyz = torch.nn.functional.normalize(splats.quats_wxyz, dim=1)[:, None].split([1, 3], 2)
    identity = torch.eye(3).to(quat_w)
    skew = torch.linalg.cross(identity[None], quat_xyz)
    rotations = identity + 2 * quat_w * skew + 2 * skew @ skew
    factors = jacobians @ rotations * splats.scales[:, None]
    covariances = factors @ factors.mT + BLUR_PX2 * torch.eye(2).to(factors)
    unblurred_areas = torch.linalg.cross(factors[:, 0], factors[:, 1]).norm(dim=1)
    return Projection(centers, covariances, points[:, 2], unblurred_areas / torch.linalg.det(covariances).sqrt())


def draw_reference(
    splats: Splats,
    camera: Camera,
    *,
    skin: SkinWeights | None = None,
    world_from_rest: Tensor | None = None,
    background: Tensor | None = None,
    antialias: bool = False,
) -> Rendering:
    """Compute `splatkin.splat.draw` in plain PyTorch."""
    transforms = None if skin is None or world_from_rest is None else skin.blend_transforms(world_from_rest)
    projection = project_splats(splats, camera, transforms)
    opacities = clamp_keeping_gradient(splats.opacities, 0, 1) * (projection.depths > NEAR_PLANE_M)
    if antialias:
        opacities = opacities * projection.compensations

    rows, columns = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    offsets = torch.stack([columns, rows], -1).to(projection.depths)[:, :, None] + 0.5 - projection.centers_px
    conics = torch.linalg.inv(projection.covariances_px2)
    squared_distances = torch.einsum("hwni,nij,hwnj->hwn", offsets, conics, offsets)
    depth_order = projection.depths.argsort(stable=True)
    alphas = (opacities * torch.exp(-0.5 * squared_distances)).clamp(max=MAX_ALPHA)[:, :, depth_order]
    alphas = alphas * (alphas >= MIN_ALPHA)

    transmittances = torch.cumprod(1 - alphas, -1) / (1 - alphas)
    weights = alphas * transmittances * (transmittances >= MIN_TRANSMITTANCE)
    color = weights @ splats.colors[depth_order]
    alpha = weights.sum(-1)
    return Rendering(color if background is None else color + (1 - alpha[:, :, None]) * background, alpha)
