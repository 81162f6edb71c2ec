"""A regressor's output, and the virtual camera that it is expressed in."""

from dataclasses import dataclass

import roma
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from splatkin.body import PARENTS
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.track.sparse_body import BODY_JOINT_COUNT

_CROP_RADIUS = 1.9  # In RMS distances of the keypoints from their centroid: a standing person about fills the crop.
_OUTPUT_SCALE = 0.3  # Of a network's rotation and camera outputs, which are offsets from the identity.


@dataclass(frozen=True, eq=False)
class VirtualCamera:
    """A batch of cameras, each rotated to look straight at a person, with a square crop that spans -1 to 1."""

    virtual_from_camera: Tensor  # (B, 3, 3)
    half_tangents: Tensor  # (B,): the tangent of half the field of view

    @staticmethod
    def from_rays(rays: Tensor) -> "VirtualCamera":
        """Frame the (B, P, 3) `rays` to a person's keypoints, given in the real camera's coordinates."""
        forward = normalize(normalize(rays, dim=2).mean(1), dim=1)
        axes = torch.stack([forward[:, 1], -forward[:, 0], torch.zeros(len(forward))], 1)
        rotations = rotvec_to_rotmat(normalize(axes, dim=1) * torch.atan2(axes.norm(dim=1), forward[:, 2])[:, None])
        tangents = VirtualCamera(rotations, torch.ones(len(rays))).project(rays)
        return VirtualCamera(rotations, (_CROP_RADIUS * tangents.square().sum(2).mean(1).sqrt()).clamp_min(1e-4))

    def project(self, rays: Tensor) -> Tensor:
        """Project (B, P, 3) `rays` of the real camera to (B, P, 2) crop coordinates."""
        rotated = rays @ self.virtual_from_camera.mT
        return rotated[:, :, :2] / (rotated[:, :, 2:].clamp_min(1e-2) * self.half_tangents[:, None, None])


@dataclass(frozen=True, eq=False)
class Estimate:
    """A regressor's output for a batch of crops, in the axes of each crop's virtual camera."""

    rotations: Tensor  # (B, BODY_JOINT_COUNT, 3, 3)
    shape: Tensor  # (B, S)
    camera: Tensor  # (B, 3): crop units per meter at the pelvis, and the pelvis's x and y in meters
    feature: Tensor  # (B, any): a hidden layer, whose change is DynaBOA's stopping criterion

    def compute_pelvis(self, half_tangents: Tensor) -> Tensor:
        """Return the (B, 3) pelvis in meters, for virtual cameras with the (B,) `half_tangents`."""
        return torch.cat([self.camera[:, 1:], 1 / (self.camera[:, :1].clamp_min(1e-3) * half_tangents[:, None])], 1)


def decode_outputs(outputs: Tensor, feature: Tensor) -> Estimate:
    """Decode a network's `outputs`: a 6D rotation for each joint, the shape, and three camera values.

    The rotations are global, not relative to the parent joint, which makes them nearly linear in the keypoints.
    """
    rotations_6d, shape, camera = outputs.tensor_split([6 * BODY_JOINT_COUNT, -3], 1)
    columns = _OUTPUT_SCALE * rotations_6d.unflatten(1, (-1, 2, 3)) + torch.eye(2, 3, device=outputs.device)
    global_rotations = roma.special_gramschmidt(columns.mT, epsilon=1e-12)
    camera = _OUTPUT_SCALE * camera + pad(camera.new_ones(1), (0, 2))
    local_rotations = global_rotations[:, PARENTS[1:BODY_JOINT_COUNT]].mT @ global_rotations[:, 1:]
    return Estimate(torch.cat([global_rotations[:, :1], local_rotations], 1), shape, camera, feature)


def project_to_crop(points: Tensor, pelvis: Tensor, half_tangents: Tensor) -> Tensor:
    """Project (B, P, 3) `points`, relative to the (B, 3) `pelvis`, to (B, P, 2) crop coordinates."""
    points_camera = points + pelvis[:, None]
    return points_camera[:, :, :2] / (points_camera[:, :, 2:].clamp_min(0.1) * half_tangents[:, None, None])
