"""The result of tracking."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import Body, Pose
from splatkin.camera import CameraTrajectory
from splatkin.motion import Motion
from splatkin.motion.model import interpolate_poses


@dataclass(frozen=True, eq=False)
class PersonTrack:
    frame_indices: list[int]  # The frames in which any stream shows the person, ascending.
    poses: Pose  # One for each of `frame_indices`, in world coordinates.
    shape: Tensor
    sampled_frames: list[int]  # The frames in which the person was searched for.

    def get_poses(self, frame_indices: Sequence[int]) -> Pose:
        """Return the poses of `frame_indices`, all of which must be tracked."""
        return self.poses[np.searchsorted(self.frame_indices, frame_indices).tolist()]


@dataclass(frozen=True, eq=False)
class SceneTrack:
    """All people and cameras of a capture, in one world."""

    body: Body
    people: tuple[PersonTrack, ...]
    cameras: tuple[CameraTrajectory, ...]  # One for each stream, at full resolution.
    times_s: Array  # (F,): of every frame of the capture
    fps: float

    def to_motion(self, person: PersonTrack, times_s: Array | None = None) -> Motion:
        """Interpolate `person` to `times_s`, by default at a constant `fps`. The motion gets the first camera."""
        times_s = np.arange(len(self.times_s)) / self.fps if times_s is None else times_s
        poses = interpolate_poses(person.poses, self.times_s[person.frame_indices], times_s)
        is_tracked = np.isin(person.sampled_frames, person.frame_indices)
        valid = torch.from_numpy(np.interp(times_s, self.times_s[person.sampled_frames], is_tracked) > 0.5)
        skeleton = self.body.build_skeleton(person.shape)
        return Motion(poses, self.fps, valid, self.body.name, skeleton, self.cameras[0][0]).replace_times(times_s)
