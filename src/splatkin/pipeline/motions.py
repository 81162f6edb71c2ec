"""Resolve `--motion`, which may name a motion file, a built-in motion, an avatar or footage."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splatkin.avatar import Avatar
from splatkin.camera import Camera
from splatkin.capture import Capture, open_capture
from splatkin.errors import SplatkinError
from splatkin.io.read import to_path_list
from splatkin.motion import Motion, read_motion
from splatkin.motion.files import BUILT_IN_MOTIONS, SUFFIXES, resolve_motion_path
from splatkin.motion.model import check_joint_map_applies
from splatkin.motion.parameter_files import PARAMETER_SUFFIXES
from splatkin.option_types import PathLike
from splatkin.render.cameras import is_upright_in_view
from splatkin.render.sequence import has_shared_capture

MIN_FPS = 0.1
MAX_FPS = 1000
TRAINING_MOTION_NAME = "own"


@dataclass(frozen=True, eq=False)
class MotionSource:
    """An opened `--motion`. Footage is not tracked until `load_motions`, so other errors are reported first."""

    label: str
    content: Motion | Capture | None  # None selects each avatar's training motion.
    files: list[Path]  # Every input file, including the joint map.
    fps: float | None  # Overrides the motion's frame rate.
    unaligned_motion: Motion | None = None  # For SMPL parameters: the motion in the file's axes and unit.

    @property
    def frame_files(self) -> list[Path]:
        return self.content.primary.frame_files if isinstance(self.content, Capture) else []

    def load_motions(self, avatars: Sequence[Avatar], camera: Camera | None = None) -> list[Motion]:
        """Return one motion for all `avatars`, or one per avatar.

        SMPL poses stay in their original world frame if `camera` sees the first pose upright there.
        """
        if camera and self.unaligned_motion and is_upright_in_view(camera, self.unaligned_motion[0]):
            return [self.unaligned_motion]
        if self.content is None:
            if not has_shared_capture(avatars):
                raise SplatkinError(
                    f"--motion {TRAINING_MOTION_NAME} requires one shared capture, but these {len(avatars)} avatars "
                    "were not filmed together. Pass one avatar's file as the motion for all."
                )
            motions = [avatar.motion for avatar in avatars]
        elif isinstance(self.content, Capture):
            from splatkin.pipeline.stages import extract_motion  # The tracker is slow to import.

            motions = [extract_motion(self.content)]
        else:
            motions = [self.content]
        return [motion.replace_fps(self.fps) for motion in motions]


def open_motion(name: PathLike, fps: float | None = None, joint_map: PathLike | None = None) -> MotionSource:
    """Open the motion that `name` refers to. `fps` and `joint_map` are as in `Motion.load`."""
    check_fps(fps)
    joint_map_path = None if joint_map is None else Path(joint_map)
    joint_map_files = [] if joint_map_path is None else [joint_map_path]
    path, clip_name = resolve_motion_path(name)
    label = clip_name or path.stem
    suffix = "" if os.path.isdir(path) else path.suffix.lower()
    if suffix in SUFFIXES:
        original, canonical = read_motion(path, clip_name, fps, joint_map_path)
        unaligned_motion = original if suffix in PARAMETER_SUFFIXES else None
        return MotionSource(label, canonical, [path, *joint_map_files], fps, unaligned_motion)
    check_joint_map_applies(path, joint_map_path)
    if name == TRAINING_MOTION_NAME:
        return MotionSource("as filmed", None, joint_map_files, fps)
    if suffix == ".avatar":
        return MotionSource(label, Avatar.load(path).motion, [path, *joint_map_files], fps)
    if not (suffix or os.path.exists(path)):
        raise SplatkinError(
            f"{path} does not exist. Check the path, or use a built-in motion: {', '.join(BUILT_IN_MOTIONS)}."
        )
    capture = open_capture(path)
    return MotionSource(label, capture, [*capture.primary.files, *joint_map_files], fps)


def list_avatar_paths(avatars: PathLike | Sequence[PathLike]) -> list[Path]:
    paths = [Path(path) for path in to_path_list(avatars)]
    if not paths:
        raise SplatkinError("avatars is empty. Name at least one avatar file.")
    return paths


def check_fps(fps: float | None) -> None:
    if fps is not None and not MIN_FPS <= fps <= MAX_FPS:
        raise SplatkinError(f"{fps} fps is not a usable frame rate. Choose from {MIN_FPS} to {MAX_FPS}.")


def check_frame(frame: int, frame_count: int) -> None:
    if not 0 <= frame < frame_count:
        raise SplatkinError(f"Frame {frame} is out of range. Choose from 0 to {frame_count - 1}.")
