"""Estimate a motion's ground plane, and move it to the canonical frame: y up, facing +z."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin.arrays import Array, sample_uniform_indices
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import JOINT, SIDES, Pose, Skeleton, transform_poses

ANKLES = [JOINT[f"{side}_ankle"] for side in SIDES]
FOOT_JOINTS = [*ANKLES, *(JOINT[f"{side}_foot"] for side in SIDES)]

_MAX_HIP_UP_COSINE = 0.9  # Above this the person lies on one side, and the hips give no heading.

# Ground plane estimation.
_TOE_ABOVE_SOLE_M = 0.025
_MAX_SAMPLED_FRAMES = 2000
_LOWEST_FRAME_QUANTILE = 0.1
_PLANE_FIT_ITERATIONS = 4
_CONTACT_QUANTILE = 0.75  # Frames whose lowest foot is above this quantile may be jumps.
_SLOPE_REGULARIZATION_M = 0.25  # Contacts with a smaller standard deviation barely constrain the slope.


def canonicalize_heading(poses: Pose, up: Array) -> Pose:
    """Transform `poses` so that the direction `up` becomes +y and the first frame is above the origin, facing +z."""
    joints = MEAN_SKELETON.posed_joints(poses[:1]).double().numpy()[0]
    hip_axis = joints[JOINT["left_hip"]] - joints[JOINT["right_hip"]]
    if abs(hip_axis @ up) < _MAX_HIP_UP_COSINE * np.linalg.norm(hip_axis):
        left = hip_axis
    else:
        left = np.cross(up, joints[JOINT["neck"]] - joints[0])
    rotation = Rotation.align_vectors([[0, 1, 0], [1, 0, 0]], [up, left], weights=[np.inf, 1])[0]
    transform = torch.eye(4)
    transform[:3, :3] = torch.tensor(rotation.as_matrix())
    transform[::2, 3] = -(transform[:3, :3] @ poses.pelvis[0])[::2]
    return transform_poses(poses, transform)


def shift_to_ground(poses: Pose, skeleton: Skeleton) -> Pose:
    """Translate the y-up `poses` along y, so that the body rests on y = 0 in its lowest frames."""
    sampled_poses = poses[sample_uniform_indices(len(poses.pelvis), _MAX_SAMPLED_FRAMES)]
    lowest_heights_m = skeleton.posed_joints(sampled_poses)[:, :, 1].amin(1)
    ground_height_m = lowest_heights_m.quantile(_LOWEST_FRAME_QUANTILE) - _TOE_ABOVE_SOLE_M
    return replace(poses, pelvis=poses.pelvis - ground_height_m * torch.tensor([0, 1, 0]))


def place_on_ground(poses: Pose, skeleton: Skeleton, forward: Tensor) -> Pose:
    """Transform `poses` to the frame that `estimate_ground_from_world` estimates."""
    return transform_poses(poses, estimate_ground_from_world(poses, skeleton, forward))


def estimate_ground_from_world(poses: Pose, skeleton: Skeleton, forward: Tensor) -> Tensor:
    """Return a (4, 4) transform to y up, the ground at y = 0, a start above the origin, and `forward` nearest to +z.

    Up is the body's mean axis in its most extended frames, corrected by a plane fitted to the foot contacts.
    """
    joints = skeleton.posed_joints(poses).double().numpy()
    body_axes = compute_body_axes(joints)
    lengths = np.linalg.norm(body_axes, axis=1)
    up = body_axes[lengths >= np.median(lengths)].mean(0)
    rotation = Rotation.align_vectors([[0, 1, 0], [0, 0, 1]], [up, forward.numpy()], weights=[np.inf, 1])[0]

    rest_heights_m = skeleton.joints[FOOT_JOINTS, 1].numpy()
    soles = joints[:, FOOT_JOINTS] @ rotation.as_matrix().T
    soles[:, :, 1] -= rest_heights_m - rest_heights_m.min() + _TOE_ABOVE_SOLE_M
    normal = np.array([0.0, 1, 0])
    for _ in range(_PLANE_FIT_ITERATIONS):
        lowest = soles[np.arange(len(soles)), (soles @ normal).argmin(1)]
        heights = lowest @ normal
        contacts = lowest[heights <= np.quantile(heights, _CONTACT_QUANTILE)]
        # Ridge regression of the contacts' y on their x and z.
        covariance = np.cov(contacts.T, bias=True)
        regularized = covariance[::2, ::2] + _SLOPE_REGULARIZATION_M**2 * np.eye(2)
        normal[::2] = -np.linalg.solve(regularized, covariance[::2, 1])
    ground_height_m = np.median(contacts @ normal) / np.linalg.norm(normal)

    rotation = Rotation.align_vectors([0, 1, 0], normal)[0] * rotation
    start_x, _, start_z = rotation.apply(joints[0, 0])
    transform = torch.eye(4)
    transform[:3, :3] = torch.tensor(rotation.as_matrix())
    transform[:3, 3] = -torch.tensor([start_x, ground_height_m, start_z])
    return transform


def compute_body_axes(joints: Array) -> Array:
    """Return the (F, 3) vectors from the midpoint of the ankles to the neck, for (F, J, 3) `joints`."""
    return joints[:, JOINT["neck"]] - joints[:, ANKLES].mean(1)
