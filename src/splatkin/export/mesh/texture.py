"""Bake a texture for an extracted surface from its scans, and transform the mesh to the rest pose."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample, normalize

from splatkin.arrays import Array
from splatkin.body.model import compute_vertex_normals
from splatkin.export.mesh.atlas import ATLAS_SIZE_PX, GUTTER_PX, build_atlas
from splatkin.export.mesh.surface import Surface
from splatkin.progress import track_progress
from splatkin.splat import SkinWeights
from splatkin.splat.model import transform_points, transform_vectors

_DEFAULT_NORMAL = torch.tensor([0.0, 1, 0])  # For a vertex whose triangles' normals cancel.
_SUBPIXEL_BITS = 4  # OpenCV's `shift` parameter.
_MIN_BARYCENTRIC = -0.3  # Limits the extrapolation into the gutter.
_VISIBILITY_TOLERANCE_M = 0.012
_MIN_VIEW_COSINE = 0.3
_VIEW_COSINE_EXPONENT = 12
_ELEVATION_FALLOFF = 4  # Favors level scans, because the splats are sharpest from the height they were filmed at.


@dataclass(frozen=True, eq=False)
class TexturedMesh:
    """A skinned mesh in the rest pose."""

    vertices: Tensor  # (V, 3)
    normals: Tensor  # (V, 3)
    uvs: Tensor  # (V, 2), with v down
    triangles: Tensor  # (T, 3)
    skin: SkinWeights
    texture: Array  # (ATLAS_SIZE_PX, ATLAS_SIZE_PX, 3) uint8 sRGB


def bake_texture(surface: Surface) -> TexturedMesh:
    """Unwrap `surface`, color its texels from the scans, and return it in the rest pose."""
    normals = compute_vertex_normals(surface.vertices, surface.triangles)
    normals[normals.norm(dim=1) < 0.5] = _DEFAULT_NORMAL
    source_vertices, triangles, uvs_px = build_atlas(surface, normals)

    vertex_attributes = torch.cat([surface.vertices, normals], 1)[source_vertices]
    texel_indices, texel_attributes = _rasterize_attributes(uvs_px, triangles, vertex_attributes)
    colors = _sample_colors(surface, texel_attributes[:, :3].contiguous(), normalize(texel_attributes[:, 3:], dim=1))
    texture = np.zeros((ATLAS_SIZE_PX, ATLAS_SIZE_PX, 3), np.uint8)
    texture[:] = (255 * colors.mean(0)).numpy()
    texture[texel_indices] = (255 * colors.clamp(0, 1)).round().numpy()

    rest_from_world = surface.skin.blend_transforms(surface.posed.world_from_rest).inverse()
    rest_vertices = transform_points(rest_from_world, surface.vertices)
    rest_normals = normalize(transform_vectors(rest_from_world, normals), dim=1)
    return TexturedMesh(
        vertices=rest_vertices[source_vertices],
        normals=rest_normals[source_vertices],
        uvs=uvs_px / ATLAS_SIZE_PX,
        triangles=triangles,
        skin=SkinWeights(surface.skin.joints[source_vertices], surface.skin.weights[source_vertices]),
        texture=texture,
    )


def _rasterize_attributes(uvs_px: Tensor, triangles: Tensor, attributes: Tensor) -> tuple[tuple[Array, ...], Tensor]:
    """Return the rows and columns of the texels in `triangles` or their gutters, and (V, C) `attributes` at them."""
    triangle_ids = np.zeros((ATLAS_SIZE_PX, ATLAS_SIZE_PX), np.float32)  # The triangle index plus 1, or 0 if empty.
    fixed_point_corners = (2**_SUBPIXEL_BITS * (uvs_px[triangles] - 0.5)).round().int().numpy()
    for triangle_id, corners in enumerate(fixed_point_corners, 1):
        cv2.fillConvexPoly(triangle_ids, corners, (triangle_id,), cv2.LINE_4, _SUBPIXEL_BITS)
    for _ in range(GUTTER_PX):
        np.copyto(triangle_ids, cv2.dilate(triangle_ids, np.ones((3, 3), np.uint8)), where=triangle_ids == 0)
    rows, columns = triangle_ids.nonzero()
    texel_triangles = torch.from_numpy(triangle_ids[rows, columns]).long() - 1

    origins_px = uvs_px[triangles[:, 0]]
    inverse_edges = torch.linalg.pinv(uvs_px[triangles[:, 1:]] - origins_px[:, None])
    offsets_px = torch.from_numpy(np.stack([columns, rows], 1)).float() + 0.5 - origins_px[texel_triangles]
    barycentrics = (offsets_px[:, :, None] * inverse_edges[texel_triangles]).sum(1)
    barycentrics = torch.cat([1 - barycentrics.sum(1, keepdim=True), barycentrics], 1).clamp_min(_MIN_BARYCENTRIC)
    barycentrics /= barycentrics.sum(1, keepdim=True)
    values = embedding_bag(triangles[texel_triangles], attributes, mode="sum", per_sample_weights=barycentrics)
    return (rows, columns), values


def _sample_colors(surface: Surface, points: Tensor, normals: Tensor) -> Tensor:
    """Return (P, 3) colors at `points`, blended from the scans with most weight on those that view along `normals`.

    A point that is visible in no scan gets the color of the nearest splat.
    """
    weighted_sums = torch.zeros(len(points), 3)
    weight_sums = torch.zeros(len(points))
    for scan in track_progress(surface.scans, "Baking the texture"):
        cosines = normals @ scan.direction_to_camera
        [front_facing] = torch.where(cosines > _MIN_VIEW_COSINE)
        distances_m, grid = scan.compute_signed_distances(points.index_select(0, front_facing))
        weights = (distances_m.abs() < _VISIBILITY_TOLERANCE_M) * cosines[front_facing] ** _VIEW_COSINE_EXPONENT
        weights *= (-_ELEVATION_FALLOFF * scan.direction_to_camera[1] ** 2).exp()
        scan_colors = grid_sample(scan.colors[None].float(), grid, align_corners=False)[0, :, 0]
        weighted_sums.index_add_(0, front_facing, (scan_colors * weights).T)
        weight_sums.index_add_(0, front_facing, weights)
    colors = weighted_sums / weight_sums[:, None].clamp_min(1e-20)
    is_occluded = weight_sums == 0
    nearest_splats = KDTree(surface.posed.means).query(points[is_occluded], workers=-1)[1]
    colors[is_occluded] = surface.posed.splats.colors[nearest_splats]
    return colors
