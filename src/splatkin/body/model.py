"""A body model in SMPL-X's form: linear in shape and expression, skinned to 55 joints, with a T pose at rest."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from splatkin.body.skeleton import Skeleton

# How far the face region extends behind and above the eye joints.
_FACE_BEHIND_EYES_M = 0.05
_FACE_ABOVE_EYES_M = 0.07


class Region(IntEnum):
    """The body region of a triangle."""

    BODY = 0
    FACE = 1
    HEAD = 2  # Excluding the face.
    HANDS = 3
    FEET = 4
    INSIDE = 5  # Mouth, tongue, eye sockets and the backs of the eyes.


@dataclass(frozen=True, eq=False)
class SkinnedPoints:
    """Points with a linear shape model and skin weights: a body's vertices or landmarks."""

    template: Tensor  # (P, 3) meters, y up, facing +z
    shape_basis: Tensor  # (P, 3, S), for coefficients of unit variance
    weights: Tensor  # (P, J) skin weights

    def __getitem__(self, index: Tensor | slice) -> "SkinnedPoints":
        return SkinnedPoints(self.template[index], self.shape_basis[index], self.weights[index])

    def apply_shape(self, shape: Tensor) -> Tensor:
        """Return the (P, 3) rest positions for (S,) `shape` coefficients."""
        return self.template + self.shape_basis @ shape

    def apply_skinning(self, rest: Tensor, world_from_rest: Tensor) -> Tensor:
        """Skin (P, 3) `rest` positions by (F, J, 4, 4) transforms, giving (F, P, 3), in one matrix product."""
        homogeneous = torch.nn.functional.pad(rest, (0, 1), value=1)
        weighted = (self.weights[:, :, None] * homogeneous[:, None]).flatten(1)
        return (world_from_rest[:, :, :3].transpose(1, 2).flatten(2) @ weighted.T).mT


@dataclass(frozen=True, eq=False)
class Body:
    """A parametric body model."""

    name: str  # Shape and expression coefficients are specific to the body of this name.
    vertices: SkinnedPoints
    triangles: Tensor  # (T, 3), counterclockwise seen from outside
    regions: Tensor  # (T,) of Region
    expression_basis: Tensor  # (V, 3, E)
    joint_template: Tensor  # (J, 3): SMPL-X's joint regressor, applied to the vertex template
    joint_shape_basis: Tensor  # (J, 3, S): the same regressor, applied to the vertex shape basis
    landmarks: SkinnedPoints  # In the order that `splatkin.body.landmarks` defines.

    def get_mean_shape(self) -> Tensor:
        """Return the (S,) shape coefficients of the mean body, which are zero."""
        return torch.zeros_like(self.joint_shape_basis[0, 0])

    def build_skeleton(self, shape: Tensor) -> Skeleton:
        """Return the rest skeleton for (S,) `shape` coefficients."""
        return Skeleton(self.joint_template + self.joint_shape_basis @ shape)


def is_in_face_bounds(offsets_from_eyes_m: Tensor) -> Tensor:
    """Return which points of the head belong to the face, given their (N, 3) rest offsets from the eye joints."""
    _, up, forward = offsets_from_eyes_m.unbind(1)
    return (forward > -_FACE_BEHIND_EYES_M) & (up < _FACE_ABOVE_EYES_M)


def compute_area_vectors(vertices: Tensor, triangles: Tensor) -> Tensor:
    """Return (T, 3) vectors: each triangle's outward normal times its area."""
    first, second, third = vertices[triangles].unbind(1)
    return 0.5 * torch.linalg.cross(second - first, third - first)


def compute_vertex_normals(vertices: Tensor, triangles: Tensor) -> Tensor:
    """Return (V, 3) unit normals, as the area-weighted mean over each vertex's triangles."""
    corner_vectors = compute_area_vectors(vertices, triangles).repeat_interleave(3, 0)
    sums = torch.zeros_like(vertices).index_add(0, triangles.flatten(), corner_vectors)
    return torch.nn.functional.normalize(sums, dim=1)


def sample_farthest_vertices(body: Body, count: int) -> Tensor:
    """Return the indices of `count` vertices outside `Region.INSIDE`, by farthest point sampling."""
    candidates = body.triangles[body.regions != Region.INSIDE].unique()
    x, y, z = body.vertices.template[candidates].T.contiguous().numpy()
    min_squared_distances = np.full_like(x, np.inf)
    selected = []
    for _ in range(count):
        index = int(min_squared_distances.argmax())
        selected.append(index)
        squared_distances = (x - x[index]) ** 2 + (y - y[index]) ** 2 + (z - z[index]) ** 2
        np.minimum(min_squared_distances, squared_distances, out=min_squared_distances)
    return candidates[selected]
