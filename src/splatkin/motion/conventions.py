"""Infer the up axis and the length unit of an imported motion. Every file format goes through this module.

Few formats state either, and files often violate the ones that do. A format's default is kept unless the body
contradicts it, so that a motion that lies down, swims or jumps is not changed.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from splatkin.arrays import Array, sample_uniform_indices
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import JOINT, SIDES, Pose
from splatkin.motion.ground import (
    ANKLES,
    FOOT_JOINTS,
    canonicalize_heading,
    compute_body_axes,
    estimate_ground_from_world,
)

DEFAULT_IMPORT_FPS = 30.0

_WRISTS = [JOINT[f"{side}_wrist"] for side in SIDES]
_SIGNED_AXES = np.vstack([np.eye(3), -np.eye(3)])
_CAMERA_UP = np.array([0.0, -1, 0])  # OpenCV's axes.
_MAX_SAMPLED_FRAMES = 500

# Unit estimation.
_UNITS_M = np.array([1, 0.01, 0.001])
_STEP_INTERVAL_S = 0.1
_MAX_FOOT_SLIDE_RATIO = 0.8  # The right unit reduces foot sliding below this fraction of that of a fixed root.
_MIN_FOOT_SLIDE_M = 0.002  # Per interval. Feet that move less relative to the root do not constrain the unit.
_MAX_HEIGHT_M = 30
_MAX_CAMERA_DEPTH_M = 100  # Regressors that assume a long focal length report depths of tens of meters.
_MAX_SPEED_M_PER_S = 30
_TYPICAL_HEIGHT_M = 1.2
_TYPICAL_CAMERA_DEPTH_M = 4
_TYPICAL_SPEED_M_PER_S = 1

# Up axis estimation.
_MIN_STANDING_HEIGHT_M = 0.9  # From the ankles to the neck.
_MIN_CROUCHING_HEIGHT_M = 0.4
_MIN_FLAT_SOLE_COSINE = 0.8
_MIN_PLANTED_SOLE_COSINE = 0.95
_MIN_KNEE_BEND_M = 0.01  # The interquartile range of the pelvis height, beyond twice that of the feet.
_DEFAULT_AXIS_STANDING_FRACTION = 0.03  # The default axis is kept if the person stands along it in more frames.
_CANDIDATE_AXIS_UPRIGHT_FRACTION = 0.25  # Another axis needs at least this fraction of upright frames.
_GROUND_TOLERANCE_M = 0.15
_FLOATING_MARGIN_M = 0.2
_MIN_PELVIS_HEIGHT_M = 0.06
_MIN_CAMERA_DEPTH_M = 1.2  # Above the height of a bed, or of the bench on which swimming is captured.
_MIN_EXTENDED_HEIGHT_M = 1.25  # From the ankles to the neck. A less extended body does not indicate a camera's tilt.
_LEVEL_CAMERA_COSINE = np.cos(np.radians(15))  # A smaller tilt cannot be distinguished from a person who leans.


@dataclass(frozen=True, eq=False)
class ExternalMotion:
    """Another program's motion on SMPL-X's joints, in the file's axes and unit."""

    poses: Pose
    fps: float | None  # None if the file states no frame rate.
    default_up: Array  # (3,)
    is_up_specified: bool = False  # Whether the format's specification requires `default_up`.
    is_scale_specified: bool = False  # Whether the file gives the body's size in the unit of its root translation.
    rest_pelvis_m: tuple[float, float, float] = (0, 0, 0)  # The part of `poses.pelvis` that is not from the file.


def canonicalize_motion(motion: ExternalMotion) -> Pose:
    """Return the poses of `motion` in meters, with y up, and starting above the origin, facing +z."""
    poses = motion.poses
    unit_m = _estimate_unit_m(motion)
    if unit_m != 1:
        rest_pelvis = torch.tensor(motion.rest_pelvis_m)
        poses = replace(poses, pelvis=unit_m * (poses.pelvis - rest_pelvis) + rest_pelvis)
    sampled_poses = poses[sample_uniform_indices(len(poses.pelvis), _MAX_SAMPLED_FRAMES)]
    up = _estimate_up_axis(sampled_poses, motion.default_up, motion.is_up_specified)
    if np.array_equal(up, _CAMERA_UP):
        up = _correct_camera_tilt(sampled_poses)
    return canonicalize_heading(poses, up)


def _estimate_unit_m(motion: ExternalMotion) -> float:
    """Return the length in meters of one unit of the root translation of `motion`: one of `_UNITS_M`."""
    frame_count = len(motion.poses.pelvis)
    fps = motion.fps or DEFAULT_IMPORT_FPS
    stride = min(max(1, round(fps * _STEP_INTERVAL_S)), frame_count - 1)
    start_indices = np.array(sample_uniform_indices(frame_count - stride, _MAX_SAMPLED_FRAMES))
    pose_pairs = motion.poses[torch.from_numpy(np.stack([start_indices, start_indices + stride]))]
    joints = _compute_joints(replace(pose_pairs, pelvis=torch.zeros_like(pose_pairs.pelvis)))
    translations = pose_pairs.pelvis.double().numpy() - motion.rest_pelvis_m
    root_steps = translations[1] - translations[0]
    foot_steps_m = (joints[1] - joints[0])[:, FOOT_JOINTS]

    def measure_foot_slide_m(unit_m: float) -> float:
        return np.linalg.norm(foot_steps_m + unit_m * root_steps[:, None], axis=2).min(1).mean()

    # The legs are in meters, so only the right unit keeps a planted foot stationary.
    best_unit_m = min(_UNITS_M, key=measure_foot_slide_m)
    fixed_root_slide_m = measure_foot_slide_m(0)
    if fixed_root_slide_m > _MIN_FOOT_SLIDE_M and (
        measure_foot_slide_m(best_unit_m) < _MAX_FOOT_SLIDE_RATIO * fixed_root_slide_m
    ):
        return float(best_unit_m)
    if motion.is_scale_specified:
        return 1

    # There are no footsteps, so the unit is meters unless the height, depth or speed is then implausible.
    body_up = _find_nearest_axis(compute_body_axes(joints[0]).mean(0))
    distances = np.abs(translations).reshape(-1, 3)
    if np.array_equal(body_up, _CAMERA_UP):
        if distances[:, 2].min() > _MAX_CAMERA_DEPTH_M:
            return _select_submeter_unit_m(np.median(distances[:, 2]), _TYPICAL_CAMERA_DEPTH_M)
        up_axes = [body_up]
    else:
        up_axes = [body_up, motion.default_up]  # The person may be lying down.
    heights = (distances @ np.abs(up_axes).T).max(1)
    if heights.min() > _MAX_HEIGHT_M:
        return _select_submeter_unit_m(np.median(heights), _TYPICAL_HEIGHT_M)
    speed = np.median(np.linalg.norm(root_steps, axis=1)) * fps / max(stride, 1)
    return _select_submeter_unit_m(speed, _TYPICAL_SPEED_M_PER_S) if speed > _MAX_SPEED_M_PER_S else 1


def _select_submeter_unit_m(value: float, typical_value: float) -> float:
    """Return the unit below a meter that brings `value` nearest to `typical_value`, by ratio."""
    return float(min(_UNITS_M[1:], key=lambda unit_m: abs(np.log(unit_m * value / typical_value))))


def _estimate_up_axis(poses: Pose, default_up: Array, is_specified: bool) -> Array:
    """Return `default_up`, unless `poses` are plausible only along another axis. `is_specified` demands more."""
    joints = _compute_joints(poses)
    body_axes = compute_body_axes(joints)
    if np.mean(body_axes @ default_up > _MIN_STANDING_HEIGHT_M) > _DEFAULT_AXIS_STANDING_FRACTION:
        return default_up

    candidate_up = _find_nearest_axis(body_axes.mean(0))
    is_inverted = candidate_up @ default_up < 0
    sole_normals = MEAN_SKELETON.compute_world_from_rest(poses)[:, ANKLES, :3, 1].double().numpy()
    # A person who lies or swims is also extended along an axis, but usually with pointed feet.
    sole_cosines = sole_normals @ candidate_up
    has_flat_sole = sole_cosines.max(1) > _MIN_FLAT_SOLE_COSINE
    is_upright = has_flat_sole & (body_axes @ candidate_up > _MIN_CROUCHING_HEIGHT_M)
    if is_inverted:
        is_upright |= body_axes @ candidate_up > _MIN_STANDING_HEIGHT_M
    if is_upright.mean() < _CANDIDATE_AXIS_UPRIGHT_FRACTION:
        return default_up

    # The quartiles of the lowest joint's height, along each of the two axes.
    heights = joints @ default_up
    default_low, default_high = np.quantile(heights.min(1), [0.25, 0.75])
    candidate_low, candidate_high = np.quantile((joints @ candidate_up).min(1), [0.25, 0.75])
    is_default_below_ground = np.median(heights[:, 0]) < _MIN_PELVIS_HEIGHT_M
    is_default_grounded = max(-default_low, default_high) < _GROUND_TOLERANCE_M and not is_default_below_ground
    is_candidate_grounded = abs(candidate_low) < _GROUND_TOLERANCE_M and candidate_up[1:].sum() > 0  # +y or +z
    if is_default_grounded and is_inverted:
        # A camera at eye level also has the head at y = 0, so a handstand must be supported by the hands.
        if np.median(heights[:, JOINT["head"]] - heights[:, _WRISTS].min(1)) > 0:
            return default_up
    elif is_default_grounded:
        # Standing with the back at the origin differs from lying with the feet at the origin only in the soles.
        is_standing = is_candidate_grounded and np.median(sole_cosines.max(1)) > _MIN_PLANTED_SOLE_COSINE
        return candidate_up if is_standing and not is_specified else default_up

    is_in_camera_view = np.array_equal(candidate_up, _CAMERA_UP) and _is_in_camera_view(joints)
    is_default_floating = default_high - default_low > _FLOATING_MARGIN_M + 2 * (candidate_high - candidate_low)
    if is_in_camera_view or is_candidate_grounded or is_default_floating:
        return candidate_up
    # Valid files also have these: water is often at height 0, and a person may hang upside down.
    is_default_unlikely = is_default_below_ground or is_inverted
    pelvis_low, pelvis_high = np.quantile(joints[:, 0] @ candidate_up, [0.25, 0.75])
    is_supported_by_feet = pelvis_high - pelvis_low > _MIN_KNEE_BEND_M + 2 * (candidate_high - candidate_low)
    return candidate_up if is_default_unlikely and (is_supported_by_feet or not is_specified) else default_up


def _is_in_camera_view(joints: Array) -> bool:
    """Return whether (F, J, 3) `joints` are mostly in front of a camera at the origin, within 45° of its z axis."""
    depths_m = joints[:, :, 2].min(1)
    off_axis_distances_m = np.abs(joints[:, 0, :2]).max(1)
    return bool(np.mean(depths_m > np.maximum(_MIN_CAMERA_DEPTH_M, off_axis_distances_m)) > 0.5)


def _correct_camera_tilt(poses: Pose) -> Array:
    """Return the up direction of `poses` in a camera's frame: -y, unless the stance shows that the camera is tilted."""
    body_lengths_m = np.linalg.norm(compute_body_axes(_compute_joints(poses)), axis=1)
    if np.median(body_lengths_m) < _MIN_EXTENDED_HEIGHT_M:
        return _CAMERA_UP
    up = estimate_ground_from_world(poses, MEAN_SKELETON, forward=torch.tensor([0.0, 0, -1]))[1, :3].double().numpy()
    return _CAMERA_UP if up @ _CAMERA_UP > _LEVEL_CAMERA_COSINE else up


def _find_nearest_axis(direction: Array) -> Array:
    return _SIGNED_AXES[(_SIGNED_AXES @ direction).argmax()]


def _compute_joints(poses: Pose) -> Array:
    return MEAN_SKELETON.posed_joints(poses).double().numpy()
