"""Losses that keep the refined poses near their initialization."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.body import JOINT, Pose, Skeleton
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.track.losses.priors import compute_cauchy_loss
from splatkin.track.sparse_body import BODY_JOINT_COUNT

_REGRESSOR_STD_M = 0.08
# The standard deviations of the difference from given poses, and of that difference's variation over time.
_ROTATION_BIAS_STD_RAD = 0.15
_ROTATION_VARIATION_STD_RAD = 0.04
_PELVIS_BIAS_STD_M = 0.05
_PELVIS_VARIATION_STD_M = 0.02


def compute_regressor_loss(transforms: Tensor, skeleton: Skeleton, regressed_joints: Tensor) -> Tensor:
    """Compare the joints under the (F, J, 4, 4) `transforms` with `regressed_joints`, up to translation.

    The regressor resolves what the keypoints cannot: whether a limb points toward the camera or away from it.
    """
    rest_joints = pad(skeleton.joints[:BODY_JOINT_COUNT], (0, 1), value=1)
    errors = (transforms[:, :BODY_JOINT_COUNT, :3] * rest_joints[:, None]).sum(3) - regressed_joints
    return compute_cauchy_loss((errors - errors.mean(1, keepdim=True)).square().sum(2) / _REGRESSOR_STD_M**2).sum()


def compute_given_pose_loss(poses: Pose, given: Pose, include_root: bool) -> Tensor:
    """The `given` poses fit another body, so a constant difference from them costs less than a varying one."""
    joints = slice(0 if include_root else 1, JOINT["left_wrist"])
    relative = rotvec_to_rotmat(given.rotations[:, joints]).mT @ rotvec_to_rotmat(poses.rotations[:, joints])
    rotation_errors = (relative - torch.eye(3)).flatten(2) / math.sqrt(2)  # For small angles, its norm is the angle.
    loss = _compute_bias_loss(rotation_errors, _ROTATION_BIAS_STD_RAD, _ROTATION_VARIATION_STD_RAD)
    if include_root:
        loss += _compute_bias_loss(poses.pelvis - given.pelvis, _PELVIS_BIAS_STD_M, _PELVIS_VARIATION_STD_M)
    return loss


def _compute_bias_loss(errors: Tensor, bias_std: float, variation_std: float) -> Tensor:
    variation_loss = compute_cauchy_loss(((errors - errors.mean(0)) / variation_std).square().sum(-1)).sum()
    return variation_loss + (errors / bias_std).square().sum() / 2
