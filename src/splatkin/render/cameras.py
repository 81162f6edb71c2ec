"""Camera paths that keep people in frame. The world has y up, and people face +z at the start."""

from typing import get_args

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from splatkin.body import JOINT, Pose
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.camera import Camera, CameraTrajectory
from splatkin.option_types import CameraPreset

CAMERA_PRESETS = get_args(CameraPreset)
REVOLUTION_DURATION_S = 4.0  # Of a turntable, and the minimum for an orbit.
UP = torch.tensor([0.0, 1, 0])

_RELATIVE_FOCAL_LENGTH = 2.0  # In image heights: a portrait lens.
_FRONT_CAMERA_FROM_WORLD = torch.diag(torch.tensor([1.0, -1, -1]))
_MAX_FIXED_TRAVEL_M = 2.0  # "auto" follows people who travel farther, because a fixed camera would show them too small.
_MIN_VISIBLE_DEPTH_M = 0.5

_FACE_JOINTS = [JOINT[name] for name in ("left_eye", "right_eye", "jaw", "head")]
_HAND_JOINT_NAMES = ("wrist", "middle1", "middle3", "thumb3")
_FACE_CENTER_OFFSET_M = 0.01  # Above the mean of the face joints.
_HEAD_TOP_OFFSET_M = 0.17  # The crown and the hair are well above the head joint.
_FACE_MARGIN_M = 0.17
_HAND_MARGIN_M = 0.14
_BODY_MARGIN_M = 0.1

# Standard deviations of the Gaussian filters that smooth the camera motion.
_CLOSE_UP_DIRECTION_SIGMA_S = 0.4
_CLOSE_UP_TARGET_SIGMA_S = 0.04
_FOLLOW_HORIZONTAL_SIGMA_S = 0.3
_FOLLOW_VERTICAL_SIGMA_S = 1.5


def make_portrait_camera(width: int, height: int) -> Camera:
    return Camera.from_focal_length(_RELATIVE_FOCAL_LENGTH * height, width, height)


def is_away_from_origin(camera: Camera) -> bool:
    """Return whether `camera` has a nonzero translation. One at the origin would be inside a person standing there."""
    return bool(camera.camera_from_world[:3, 3].any())


def is_upright_in_view(camera: Camera, pose: Pose) -> bool:
    """Return whether a person in `pose` has the pelvis inside the image of `camera`, and the head above it."""
    joints = MEAN_SKELETON.posed_joints(pose)
    (pelvis_x, pelvis_y), (_, head_y) = camera.project(joints[[0, JOINT["head"]]]).tolist()
    is_in_front = bool(camera.compute_depths(joints[0]) > _MIN_VISIBLE_DEPTH_M)
    return is_in_front and 0 < pelvis_x < camera.width and 0 < pelvis_y < camera.height and head_y < pelvis_y


def compute_camera_path(
    preset: CameraPreset, joints: Tensor, fps: float, camera: Camera, rotate_with_person: bool = True
) -> CameraTrajectory:
    """Return a path with the intrinsics of `camera` that frames (people, F, J, 3) `joints` according to `preset`.

    A close-up shows the first person, and stays in front of them if `rotate_with_person`.
    """
    if preset in ("face", "left-hand", "right-hand"):
        return _compute_close_up_path(preset, joints[0], fps, camera, rotate_with_person)

    frame_count = joints.shape[1]
    head_tops = joints[:, :, JOINT["head"]].transpose(0, 1) + _HEAD_TOP_OFFSET_M * UP
    points = torch.cat([joints.transpose(0, 1).flatten(1, 2), head_tops], 1)
    targets = compute_follow_targets(joints[:, :, 0].mean(0), fps)
    travel_m = (targets.amax(0) - targets.amin(0)).norm()
    if preset == "fixed" or (preset == "auto" and travel_m < _MAX_FIXED_TRAVEL_M):
        targets = torch.zeros(frame_count, 3)
    if preset == "orbit":
        azimuths = torch.arange(frame_count) * (2 * np.pi / max(frame_count, REVOLUTION_DURATION_S * fps))
    else:
        azimuths = torch.zeros(frame_count)
    return _fit_path_to_points(points, targets, azimuths, camera, _BODY_MARGIN_M)


def compute_follow_targets(pelvis: Tensor, fps: float) -> Tensor:
    """Smooth (F, 3) `pelvis` positions into camera targets that follow a climb but not a jump."""
    horizontal = _smooth_over_time(pelvis, _FOLLOW_HORIZONTAL_SIGMA_S * fps)
    vertical = _smooth_over_time(pelvis, _FOLLOW_VERTICAL_SIGMA_S * fps)
    return torch.lerp(horizontal, vertical, UP)


def _compute_close_up_path(
    preset: CameraPreset, joints: Tensor, fps: float, camera: Camera, rotate_with_person: bool
) -> CameraTrajectory:
    """Frame the face or a hand of one person's (F, J, 3) `joints`."""
    if preset == "face":
        points = joints[:, _FACE_JOINTS].mean(1, keepdim=True) + _FACE_CENTER_OFFSET_M * UP
        margin_m = _FACE_MARGIN_M
        directions = torch.linalg.cross(joints[:, JOINT["left_eye"]] - joints[:, JOINT["right_eye"]], UP[None])
    else:
        side = preset.removesuffix("-hand")
        points = joints[:, [JOINT[f"{side}_{name}"] for name in _HAND_JOINT_NAMES]].mean(1, keepdim=True)
        margin_m = _HAND_MARGIN_M
        shoulder_axes = joints[:, JOINT["left_shoulder"]] - joints[:, JOINT["right_shoulder"]]
        directions = torch.linalg.cross(shoulder_axes, UP[None]) + points[:, 0] - joints[:, JOINT["spine3"]]
    x, _, z = _smooth_over_time(directions, _CLOSE_UP_DIRECTION_SIGMA_S * fps).T
    targets = _smooth_over_time(points[:, 0], _CLOSE_UP_TARGET_SIGMA_S * fps)
    return _fit_path_to_points(points, targets, x.atan2(z) * rotate_with_person, camera, margin_m)


def _smooth_over_time(values: Tensor, sigma_frames: float) -> Tensor:
    return torch.from_numpy(gaussian_filter1d(values.numpy(), max(sigma_frames, 0.1), 0, mode="nearest"))


def _fit_path_to_points(
    points: Tensor, targets: Tensor, azimuths: Tensor, camera: Camera, margin_m: float
) -> CameraTrajectory:
    """Return level cameras at (F,) `azimuths` and one constant offset from the (F, 3) `targets`.

    The offset is the smallest that keeps the (F, P, 3) `points` in the image, with `margin_m` around each.
    """
    rotations = _FRONT_CAMERA_FROM_WORLD @ rotvec_to_rotmat(-azimuths[:, None] * UP)
    local_points = ((points - targets[:, None]) @ rotations.mT).flatten(0, 1)
    center = (local_points.amin(0) + local_points.amax(0)) / 2
    offsets = local_points - center

    principal_point = camera.intrinsic[:2, 2]
    half_size_px = torch.minimum(principal_point, torch.tensor([camera.width, camera.height]) - principal_point)
    min_depths_m = (offsets[:, :2].abs() + margin_m) * camera.intrinsic.diagonal()[:2] / half_size_px.clamp_min(1)

    camera_from_world = torch.eye(4).repeat(len(targets), 1, 1)
    camera_from_world[:, :3, :3] = rotations
    camera_from_world[:, :3, 3] = -(rotations * targets[:, None]).sum(2) - center
    camera_from_world[:, 2, 3] += (min_depths_m.amax(1) - offsets[:, 2]).max()
    return CameraTrajectory.from_camera(camera, camera_from_world)
