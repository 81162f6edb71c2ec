"""Score a trained avatar on the frames that were held out from its training."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.avatar import Avatar
from splatkin.body import Pose
from splatkin.camera import Camera
from splatkin.capture import Matte, Stream
from splatkin.compute.devices import to_device
from splatkin.metrics.pixelwise import SSIM_WINDOW
from splatkin.metrics.scores import Scores
from splatkin.motion.model import interpolate_poses
from splatkin.perception import PersonObservations
from splatkin.progress import track_progress
from splatkin.render import to_uint8
from splatkin.track import SceneTrack
from splatkin.train.poses import fit_pose
from splatkin.train.views import TrainingView

_POSE_STEP_COUNT = 30
_MAX_FRAME_COUNT = 4


@dataclass(frozen=True, eq=False)
class PosedMatte:
    stream: Stream
    frame_index: int
    matte: Matte
    camera: Camera  # Of the whole frame, at the matte's resolution.
    pose: Pose


@dataclass(frozen=True, eq=False)
class ValidationResult:
    frame: PosedMatte
    scores: Scores
    comparison: Array  # (H, 2 W, 3) uint8: the target, and the render on its right


def iter_posed_mattes(avatar: Avatar, observations: PersonObservations, scene: SceneTrack) -> Iterator[PosedMatte]:
    """Yield each matte of `observations` with its camera, and the pose of the avatar's motion at its time."""
    motion = avatar.motion
    for stream, camera in zip(observations, scene.cameras, strict=True):
        for index, matte in stream.mattes.items():
            pose = interpolate_poses(motion.poses, np.arange(len(motion)) / motion.fps, stream.stream.times_s[[index]])
            yield PosedMatte(stream.stream, index, matte, camera[index].downscale(stream.downscale_factor), pose[0])


def validate_avatar(
    avatar: Avatar, validation: PersonObservations, scene: SceneTrack, device: torch.device
) -> list[ValidationResult]:
    """Fit the pose to each of a few `validation` mattes, and score the render against the matte on white."""
    frames = [
        frame
        for frame in iter_posed_mattes(avatar, validation, scene)
        if min(frame.matte.rgba.shape[:2]) >= 2 * len(SSIM_WINDOW)
    ]
    if not frames:
        return []
    avatar = avatar.to(device)
    results = []
    for frame in track_progress(frames[:_MAX_FRAME_COUNT], "Scoring held-out frames"):
        view = to_device(TrainingView.from_matte(frame.matte, frame.camera).to_coarse(), device)
        target = view.composite_over(torch.ones(3, device=device))
        pose = fit_pose(avatar, to_device(frame.pose, device), [view], _POSE_STEP_COUNT)
        rendered = avatar.render(view.camera, pose).color
        scores = Scores.from_images(target, rendered, None)
        results.append(ValidationResult(frame, scores, to_uint8(torch.cat([target, rendered], 1))))
    return results
