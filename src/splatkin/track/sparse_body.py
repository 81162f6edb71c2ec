"""The subset of a body model that online tracking needs: its joints and its body landmarks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.body import JOINT, PARENTS, Skeleton, SkinnedPoints
from splatkin.body.skeleton import forward_kinematics

BODY_JOINT_COUNT = JOINT["jaw"]  # The joints before those of the face and the fingers.


@dataclass(frozen=True, eq=False)
class SparseBodyModel:
    joint_template: Tensor  # (J, 3)
    joint_shape_basis: Tensor  # (J, 3, S)
    landmarks: SkinnedPoints  # With skin weights for the first `BODY_JOINT_COUNT` joints.

    def build_skeleton(self, shape: Tensor) -> Skeleton:
        return Skeleton(self.joint_template + self.joint_shape_basis @ shape)

    def use_joint_landmarks(self, joints: list[int]) -> "SparseBodyModel":
        """Return a model whose landmarks are `joints`, for keypoints that come from motion capture."""
        points = SkinnedPoints(self.joint_template, self.joint_shape_basis, torch.eye(len(PARENTS), BODY_JOINT_COUNT))
        return SparseBodyModel(self.joint_template, self.joint_shape_basis, points[torch.tensor(joints)])

    def pose_landmarks(self, rotations: Tensor, shape: Tensor) -> Tensor:
        """Return (B, landmarks, 3) relative to the pelvis, for (B, joints, 3, 3) `rotations` and (B, S) `shape`."""
        joint_offsets = _apply_basis(self.joint_shape_basis[:BODY_JOINT_COUNT], shape)
        joints = self.joint_template[:BODY_JOINT_COUNT] + joint_offsets
        transforms = forward_kinematics(rotations, joints.new_zeros(len(joints), 3), joints, PARENTS[:BODY_JOINT_COUNT])
        rest = pad(self.landmarks.template + _apply_basis(self.landmarks.shape_basis, shape), (0, 1), value=1)
        blended = self.landmarks.weights @ transforms[:, :, :3].flatten(2)
        return (blended.unflatten(2, (3, 4)) * rest[:, :, None]).sum(3)


def _apply_basis(basis: Tensor, shape: Tensor) -> Tensor:
    return (shape @ basis.flatten(0, 1).T).unflatten(1, (-1, 3))
