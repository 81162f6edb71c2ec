"""Sample initial splat positions on the body surface, more densely on the face and hands."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from splatkin.body import Body, Region
from splatkin.body.model import compute_area_vectors, compute_vertex_normals

MIN_EXPRESSION_OFFSET_M = 2e-4  # Smaller expression offsets are treated as zero.
_RELATIVE_DENSITIES = {
    Region.BODY: 1.0,
    Region.FACE: 5.0,
    Region.HEAD: 2.0,
    Region.HANDS: 3.0,
    Region.FEET: 1.0,
    Region.INSIDE: 0.0,
}
# The R2 low-discrepancy sequence, which covers the unit square more evenly than random points.
_R2_INCREMENTS = torch.tensor([0.7548776662466927, 0.5698402909980532], dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class SurfaceSamples:
    """Points on a shaped body in the rest pose. The K points that expressions move come first."""

    positions: Tensor  # (N, 3)
    normals: Tensor  # (N, 3)
    spacings_m: Tensor  # (N,): the square root of the surface area per sample
    curvatures: Tensor  # (N,) in 1/m, positive where the surface is convex
    weights: Tensor  # (N, J) skin weights
    expression_basis: Tensor  # (K, 3, E)

    def compute_quats_wxyz(self) -> Tensor:
        """Return the orientations (N, 4) of splats that are tangent to the surface."""
        return compute_quats_from_normals(self.normals)


def compute_quats_from_normals(normals: Tensor) -> Tensor:
    """Return wxyz quaternions (N, 4) that rotate +z to `normals` (N, 3).

    A splat is symmetric, so the negated normal is used where it is closer to +z.
    """
    x, y, z = (normals * torch.where(normals[:, 2:] < 0, -1, 1)).unbind(1)
    return normalize(torch.stack([1 + z, -y, x, torch.zeros_like(x)], 1), dim=1)


def sample_surface(body: Body, shape: Tensor, count: int, by_region: bool = True) -> SurfaceSamples:
    """Return `count` deterministic samples on `body` with the coefficients `shape`.

    The density depends on the body region if `by_region`, and is otherwise uniform over the outer surface.
    """
    vertices = body.vertices.apply_shape(shape)
    normals = compute_vertex_normals(vertices, body.triangles)
    densities = torch.tensor([_RELATIVE_DENSITIES[region] for region in Region])[body.regions.long()]
    if not by_region:
        densities = densities.sign()

    # Systematic sampling of triangles by weighted area, then a uniform position within each triangle.
    cumulative_areas = (compute_area_vectors(vertices, body.triangles).norm(dim=1) * densities).double().cumsum(0)
    total_area = cumulative_areas[-1]
    triangle_indices = torch.searchsorted(cumulative_areas, (torch.arange(count) + 0.5) * total_area / count)
    u, v = (torch.arange(count)[:, None] * _R2_INCREMENTS).frac().float().unbind(1)
    barycentric = torch.stack([1 - u.sqrt(), u.sqrt() * (1 - v), u.sqrt() * v], 1)

    is_vertex_moving = (body.expression_basis.abs() > MIN_EXPRESSION_OFFSET_M).flatten(1).any(1)
    is_moving = is_vertex_moving[body.triangles[triangle_indices]].any(1)
    order = is_moving.logical_not().argsort(stable=True)
    triangle_indices = triangle_indices[order]
    barycentric = barycentric[order]
    corners = body.triangles[triangle_indices]

    def interpolate_vertices(values: Tensor, row_count: int = count) -> Tensor:
        return embedding_bag(corners[:row_count], values, mode="sum", per_sample_weights=barycentric[:row_count])

    edges = vertices[corners] - vertices[corners.roll(1, 1)]
    normal_differences = normals[corners] - normals[corners.roll(1, 1)]
    expression_basis = torch.zeros(0, *body.expression_basis.shape[1:])
    if is_moving.any():
        flat_basis = interpolate_vertices(body.expression_basis.flatten(1), int(is_moving.sum()))
        expression_basis = flat_basis.unflatten(1, (3, -1))
    return SurfaceSamples(
        positions=interpolate_vertices(vertices),
        normals=normalize(interpolate_vertices(normals), dim=1),
        spacings_m=(float(total_area) / count / densities[triangle_indices]).sqrt(),
        curvatures=(edges * normal_differences).sum((1, 2)) / edges.square().sum((1, 2)),
        weights=interpolate_vertices(body.vertices.weights),
        expression_basis=expression_basis,
    )
