"""`Motion`, its .npz format, and its construction from other sources."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array, check_shapes, check_values
from splatkin.body.mean_skeleton import MEAN_SKELETON, measure_leg_length
from splatkin.body.skeleton import JOINT_NAMES, Pose, Skeleton, apply_pose_delta, compute_pose_delta, rotvec_to_rotmat
from splatkin.camera import CAMERA_KEYS, Camera
from splatkin.compute.devices import CPU, to_device
from splatkin.errors import SplatkinError
from splatkin.io.read import read_npz, wrap_read_errors
from splatkin.io.write import write_atomically
from splatkin.limits import MAX_MOTION_FRAMES
from splatkin.motion.amass import AMASS_KEYS, encode_amass_arrays
from splatkin.motion.conventions import DEFAULT_IMPORT_FPS, ExternalMotion, canonicalize_motion
from splatkin.motion.files import check_motion_suffix, import_rig, import_smpl_parameters, resolve_motion_path
from splatkin.motion.ground import place_on_ground, shift_to_ground
from splatkin.motion.parameter_files import NPZ_SUFFIXES, PARAMETER_SUFFIXES, read_parameter_sets
from splatkin.motion.retarget import retarget_rig
from splatkin.motion.rig import Rig
from splatkin.motion.rig_files import RIG_SUFFIXES
from splatkin.motion.smpl_parameters import parse_thetas
from splatkin.option_types import PathLike

# Values of `Motion.body` for motions that splatkin did not fit.
SMPL_BODY = "smpl"
ANY_BODY = "any"

DEFAULT_FPS = 25.0
_MIN_FPS = 0.001
_MAX_FPS = 10_000
_STRIDE_TOLERANCE = 0.02  # `limit_fps` accepts a frame rate that is slightly above its limit.
_CONSTANT_RATE_TOLERANCE_S = 0.002  # Some containers round timestamps to milliseconds.
_MIN_LEG_LENGTH_M = 0.001
_MAX_JOINT_COORDINATE_M = 100

# The .npz format. These keys are written and read; they must stay as they are when a field is renamed.
MOTION_KEYS = (
    "poses",  # (F, 165): Pose.rotations, except for the root's if there is a "pelvis_rotation"
    "pelvis_rotation",  # (F, 3), optional: the root's rotation, where "poses" has it in AMASS's frame
    "pelvis",  # (F, 3): Pose.pelvis. This key identifies the format.
    "expression",  # (F, E), optional: Pose.expression
    "mocap_frame_rate",  # Motion.fps
    "times_s",  # (F,), optional: Motion.times_s
    "valid",  # (F,): Motion.valid
    "body",  # Motion.body
    "rest_joints",  # (55, 3), optional: Motion.skeleton
    "grounded",  # Motion.grounded, written only if true
    *CAMERA_KEYS,  # optional: Motion.camera
)
# These keys are derived from the others, and are written only for other programs.
DERIVED_MOTION_KEYS = (
    *(key for key in AMASS_KEYS if key not in MOTION_KEYS),
    "joints_camera",  # (F, 55, 3), if there is a skeleton: the joints in the camera's frame
)


@dataclass(frozen=True, eq=False)
class Motion:
    """A pose sequence. Index it to get a frame's `Pose`."""

    poses: Pose  # With one leading axis, of frames.
    fps: float  # The mean frame rate, if there are `times_s`.
    valid: Tensor  # (F,) bool. False where no person was detected, and the pose only fills the gap.
    body: str  # The name of the body model that it was fitted with.
    skeleton: Skeleton | None = None  # The fitted skeleton, if known.
    camera: Camera | None = None  # The camera that recorded it, if known.
    grounded: bool = False  # True: y is up, and the performer belongs on the ground. False: a camera's world frame.
    times_s: Array | None = None  # (F,) ascending timestamps from 0. None if the frame rate is constant.

    def __post_init__(self) -> None:
        tensors = {"rotations": self.poses.rotations, "pelvis": self.poses.pelvis}
        check_shapes(
            rotations=(self.poses.rotations, "F J 3"), pelvis=(self.poses.pelvis, "F 3"), valid=(self.valid, "F")
        )
        if self.poses.expression is not None:
            check_shapes(pelvis=(self.poses.pelvis, "F 3"), expression=(self.poses.expression, "F E"))
            tensors["expression"] = self.poses.expression
        if not len(self):
            raise ValueError("a motion must have at least one frame, got 0")
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"a motion's {name} must be finite, got NaN or infinity")
        if not _MIN_FPS <= self.fps <= _MAX_FPS:
            raise ValueError(f"the frame rate must be between {_MIN_FPS} and {_MAX_FPS:,} fps, got {self.fps}")
        if self.times_s is not None:
            check_shapes(valid=(self.valid, "F"), times_s=(self.times_s, "F"))
            check_values(self.times_s)
            if self.times_s[0] != 0 or (np.diff(self.times_s) < 0).any():
                raise ValueError("a motion's times_s must start at 0 and never decrease")

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, frame: int) -> Pose:
        return self.poses[frame]

    @staticmethod
    def load(path: PathLike, fps: float | None = None, *, joint_map: PathLike | None = None) -> "Motion":
        """Read a motion file, file.glb#clip, or a built-in motion by name.

        `fps` is a constant frame rate that replaces the file's timing. `joint_map` is a JSON file that maps SMPL-X's
        joint names to those of a skeleton that is not recognized.
        """
        file_path, clip = resolve_motion_path(path)
        return read_motion(file_path, clip, fps, None if joint_map is None else Path(joint_map)).canonical

    def get_times_s(self) -> Array:
        """Return the (F,) time of each frame, whether or not the frame rate is constant."""
        return np.arange(len(self)) / self.fps if self.times_s is None else self.times_s

    def replace_times(self, times_s: Array) -> "Motion":
        """Return the same poses at the (F,) `times_s`, which are stored only if they deviate from a constant `fps`."""
        times_s = times_s - times_s[0]
        is_constant = np.abs(times_s - np.arange(len(self)) / self.fps).max() <= _CONSTANT_RATE_TOLERANCE_S
        return replace(self, times_s=None if is_constant else times_s)

    def replace_fps(self, fps: float | None) -> "Motion":
        """Return the same poses at the constant rate `fps`, or the motion unchanged if `fps` is None."""
        return replace(self, fps=fps, times_s=None) if fps else self

    def resampled(self, fps: float) -> "Motion":
        """Return the motion interpolated at the constant rate `fps`, with the same duration."""
        if fps == self.fps and self.times_s is None:
            return self
        duration_frames = len(self) if self.times_s is None else self.times_s[-1] * self.fps + 1
        frame_count = max(1, round(duration_frames * fps / self.fps))
        if frame_count > max(MAX_MOTION_FRAMES, len(self)):
            raise SplatkinError(
                f"Resampled from {self.fps:g} to {fps:g} fps, the motion would have {frame_count:,} frames, and the "
                f"limit is {MAX_MOTION_FRAMES:,}. Choose a lower frame rate, or correct the motion's with --motion-fps."
            )
        if self.times_s is None:
            source_frames = np.arange(frame_count) * self.fps / fps
        else:
            source_frames = np.interp(np.arange(frame_count) / fps, self.times_s, np.arange(len(self)))
        valid = self.valid[source_frames.round().clip(max=len(self) - 1).astype(int)]
        poses = interpolate_poses(self.poses, np.arange(len(self)), source_frames)
        return replace(self, poses=poses, fps=fps, valid=valid, times_s=None)

    def limit_fps(self, fps: float) -> "Motion":
        """Return every nth frame, for the smallest n that brings the frame rate down to about `fps` or less.

        A variable frame rate is first resampled to its mean.
        """
        motion = self.resampled(self.fps)
        stride = int(np.ceil(self.fps / fps - _STRIDE_TOLERANCE)) or 1
        return replace(motion, poses=motion.poses[::stride], fps=self.fps / stride, valid=motion.valid[::stride])

    def compute_ground_poses(self) -> Pose:
        """Return the poses with y up and the ground at y = 0. Those in a camera's world get the camera toward +z."""
        skeleton = self.skeleton or MEAN_SKELETON
        if self.grounded:
            return shift_to_ground(self.poses, skeleton)
        if self.camera:
            return place_on_ground(self.poses, skeleton, -self.camera.camera_from_world[2, :3])
        return place_on_ground(self.poses, skeleton, rotvec_to_rotmat(self[0].rotations[0])[:, 2])

    def save(self, path: PathLike) -> None:
        """Write an .npz file to `path`, with splatkin's keys in the world frame, and AMASS's with z up."""
        motion = to_device(self, CPU)
        arrays = motion.to_arrays() | encode_amass_arrays(motion.compute_ground_poses(), motion.fps)
        arrays["pelvis_rotation"] = motion.poses.rotations[:, 0].numpy()
        arrays["body"] = np.array(motion.body)
        if motion.skeleton is not None:
            camera_from_world = torch.eye(4) if motion.camera is None else motion.camera.camera_from_world
            joints_world = motion.skeleton.posed_joints(motion.poses)
            arrays["joints_camera"] = (joints_world @ camera_from_world[:3, :3].T + camera_from_world[:3, 3]).numpy()
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]  # (mypy matches them to savez's options)

    def to_arrays(self) -> dict[str, Array]:
        """Return the entries of `MOTION_KEYS` except "body", which is not numeric, and "pelvis_rotation"."""
        arrays = {
            "poses": self.poses.rotations.flatten(1).numpy(),
            "pelvis": self.poses.pelvis.numpy(),
            "mocap_frame_rate": np.array(self.fps),
            "valid": self.valid.numpy(),
        }
        if self.times_s is not None:
            arrays["times_s"] = self.times_s
        if self.poses.expression is not None:
            arrays["expression"] = self.poses.expression.numpy()
        if self.skeleton is not None:
            arrays["rest_joints"] = self.skeleton.joints.numpy()
        if self.grounded:
            arrays["grounded"] = np.array(True)
        if self.camera is not None:
            arrays |= self.camera.to_arrays()
        return arrays

    @staticmethod
    def from_arrays(arrays: dict[str, Array]) -> "Motion":
        """Validate and convert `arrays`, which has the entries of `MOTION_KEYS`."""
        check_shapes(poses=(arrays["poses"], f"F {3 * len(JOINT_NAMES)}"))
        rotations = _parse_floats(arrays["poses"]).unflatten(1, (-1, 3))
        if "pelvis_rotation" in arrays:
            check_shapes(poses=(rotations, "F J 3"), pelvis_rotation=(arrays["pelvis_rotation"], "F 3"))
            rotations[:, 0] = _parse_floats(arrays["pelvis_rotation"])
        expression = _parse_floats(arrays["expression"]) if "expression" in arrays else None
        skeleton = None
        if "rest_joints" in arrays:
            skeleton = Skeleton(_parse_floats(arrays["rest_joints"]))
            check_skeleton(skeleton)
        return Motion(
            Pose(rotations, _parse_floats(arrays["pelvis"]), expression),
            fps=float(arrays["mocap_frame_rate"]),
            valid=torch.tensor(arrays["valid"], dtype=torch.bool),
            body=str(arrays["body"]),
            skeleton=skeleton,
            camera=Camera.from_arrays(arrays) if "intrinsic" in arrays else None,
            grounded=bool(arrays.get("grounded")),
            times_s=arrays["times_s"].astype(float) if "times_s" in arrays else None,
        )


class MotionVariants(NamedTuple):
    """A file's motion. Both variants are the same for splatkin's and PeopleSnapshot's formats."""

    original: Motion  # In the file's axes and unit, which may be those of a camera's world frame.
    canonical: Motion  # Grounded and in meters, if it was imported from another program.


def read_motion(path: Path, clip: str | None, fps: float | None, joint_map_path: Path | None = None) -> MotionVariants:
    """Read the motion file at `path`. `clip` selects an animation or a person. See `Motion.load` for the others."""
    check_motion_suffix(path)
    check_joint_map_applies(path, joint_map_path)
    suffix = path.suffix.lower()
    with wrap_read_errors(path, "a motion"), np.errstate(all="ignore"):  # Values that overflow are rejected afterward.
        if suffix in RIG_SUFFIXES:
            return _convert_external_motions(path, [import_rig(path, clip, joint_map_path)], fps)
        if (suffix in NPZ_SUFFIXES or suffix not in PARAMETER_SUFFIXES) and read_npz(path, "pelvis"):
            motion = Motion.from_arrays(read_npz(path, *MOTION_KEYS)).replace_fps(fps)
            return MotionVariants(motion, motion)
        parameter_sets = read_parameter_sets(path)
        if "thetas" in parameter_sets[0]:
            motion = convert_smpl_motion(parameter_sets[0]["thetas"], parameter_sets[0]["transl"], fps or DEFAULT_FPS)
            return MotionVariants(motion, motion)
        externals = [import_smpl_parameters(path, arrays, clip) for arrays in parameter_sets]
        return _convert_external_motions(path, externals, fps)


def check_joint_map_applies(path: Path, joint_map_path: Path | None) -> None:
    """Warn if `joint_map_path` is given for a `path` without joint names. Another motion of a command may need it."""
    if joint_map_path is not None and path.suffix.lower() not in RIG_SUFFIXES:
        suffixes = ", ".join(RIG_SUFFIXES)
        warnings.warn(f"--joint-map applies only to {suffixes} files, and is not used for {path.name}.", stacklevel=3)


def _convert_external_motions(path: Path, externals: list[ExternalMotion], fps: float | None) -> MotionVariants:
    """Take the original variant from the first of `externals`, and the canonical variant from the last."""
    original_poses = externals[0].poses
    external = externals[-1]
    if fps is None and external.fps is None and len(original_poses.pelvis) > 1:
        message = f"{path} states no frame rate, so it plays at {DEFAULT_IMPORT_FPS:g} fps. Set it with --motion-fps."
        warnings.warn(message, stacklevel=4)
    fps = fps or (DEFAULT_IMPORT_FPS if external.fps is None else external.fps)
    original = Motion(original_poses, fps, _make_all_valid(original_poses), ANY_BODY)
    poses = canonicalize_motion(external)
    return MotionVariants(original, Motion(poses, fps, _make_all_valid(poses), ANY_BODY, grounded=True))


def convert_smpl_motion(thetas: Array, transl: Array, fps: float) -> Motion:
    """Convert a dataset's SMPL parameters, (F, 72) `thetas` and (F, 3) `transl`, keeping its camera's world frame."""
    poses = parse_thetas(thetas, transl)
    check_values(poses.rotations, poses.pelvis)
    return Motion(poses, fps, _make_all_valid(poses), SMPL_BODY)


def retarget_in_world_frame(rig: Rig, body: str) -> Motion:
    """Retarget a `rig` that is in meters and in a camera's world frame, keeping its position and size."""
    poses, _, scale = retarget_rig(rig)
    skeleton = Skeleton(MEAN_SKELETON.joints / scale)
    return Motion(Pose(poses.rotations, poses.pelvis / scale), rig.fps, _make_all_valid(poses), body, skeleton)


def check_skeleton(skeleton: Skeleton) -> None:
    """Validate a `skeleton` from a file. Root trajectories are scaled by the ratio of two skeletons' leg lengths."""
    leg_length_m = measure_leg_length(skeleton.joints)
    max_coordinate_m = skeleton.joints.abs().max()
    if not (leg_length_m > _MIN_LEG_LENGTH_M and max_coordinate_m < _MAX_JOINT_COORDINATE_M):
        raise ValueError(
            f"its rest_joints are not a person's, in meters: the leg length must be above {_MIN_LEG_LENGTH_M} and the "
            f"coordinates below {_MAX_JOINT_COORDINATE_M}, got {leg_length_m:.3g} and {max_coordinate_m:.3g}"
        )


def interpolate_poses(poses: Pose, times: Array, new_times: Array) -> Pose:
    """Interpolate `poses`, sampled at the increasing `times`, at `new_times`, which are clamped to that range."""
    indices = torch.tensor(np.interp(new_times, times, np.arange(len(times))))
    before = poses[indices.floor().long()]
    after = poses[indices.ceil().long()]
    return apply_pose_delta(before, compute_pose_delta(before, after).scale(indices.frac().float()))


def _make_all_valid(poses: Pose) -> Tensor:
    return torch.ones(len(poses.pelvis), dtype=torch.bool)


def _parse_floats(array: Array) -> Tensor:
    check_values(array)
    return torch.from_numpy(array.astype(np.float32))
