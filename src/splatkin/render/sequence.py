"""Combine avatars, poses and a camera path into sequences that can be rendered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar import Avatar
from splatkin.avatar.model import WHITE, concatenate_posed
from splatkin.body import JOINT, Pose
from splatkin.camera import Camera, CameraTrajectory
from splatkin.motion import Motion
from splatkin.option_types import CameraPreset
from splatkin.render.cameras import (
    REVOLUTION_DURATION_S,
    UP,
    compute_camera_path,
    is_away_from_origin,
    make_portrait_camera,
)

TURNTABLE_FPS = 30.0
_DEFAULT_HEIGHT_PX = 1080
_EXTRA_WIDTH_PER_AVATAR_PX = 720
_MAX_EXTRA_WIDTH_COUNT = 4
_PREVIEW_PANEL_SIZE_PX = (512, 768)
_PREVIEW_AZIMUTH_COUNT = 4
_ROW_SPACING_M = 1.2
_X_AXIS = torch.tensor([1.0, 0, 0])
_SPINE_JOINTS = [JOINT[name] for name in ("spine1", "spine2", "spine3", "neck", "head")]


@dataclass(frozen=True, eq=False)
class RenderSequence:
    """Avatars, their poses and a camera for each frame."""

    avatars: Sequence[Avatar]
    poses: Sequence[Pose]  # One per avatar, all with the same leading frame axis.
    cameras: CameraTrajectory
    fps: float
    replay_indices: tuple[int, ...] = ()  # The avatars that perform their training motion.

    def __len__(self) -> int:
        return len(self.poses[0].pelvis)

    def render_frame(self, frame: int, background: Tensor | Sequence[float] | None = WHITE) -> Tensor:
        """Return an (H, W, 3) image, or (H, W, 4) with straight alpha if `background` is None."""
        normalized_time = frame / max(len(self) - 1, 1)
        camera = self.cameras[frame]
        posed_avatars = [
            avatar.pose(self.poses[index][frame], normalized_time if index in self.replay_indices else None)
            for index, avatar in enumerate(self.avatars)
        ]
        posed = concatenate_posed(posed_avatars, camera)
        if background is not None:
            return posed.render(camera, background).color
        rendered = posed.render(camera, (0.0, 0.0, 0.0))
        alpha = rendered.alpha[:, :, None]
        return torch.cat([rendered.color / alpha.clamp_min(1e-6), alpha], 2)

    def render_frames(self, background: Tensor | Sequence[float] | None = WHITE) -> Iterator[Tensor]:
        return (self.render_frame(frame, background) for frame in range(len(self)))


def make_default_camera(avatar_count: int) -> Camera:
    """Return a camera whose image is square for one avatar, and wider for a row of `avatar_count`."""
    extra_width_px = min(avatar_count - 1, _MAX_EXTRA_WIDTH_COUNT) * _EXTRA_WIDTH_PER_AVATAR_PX
    return make_portrait_camera(_DEFAULT_HEIGHT_PX + extra_width_px, _DEFAULT_HEIGHT_PX)


def build_turntable_sequence(
    avatars: Sequence[Avatar], camera: Camera, preset: CameraPreset = "auto", fps: float = TURNTABLE_FPS
) -> RenderSequence:
    """Return one revolution of each of `avatars` around its vertical axis, in a row centered on the origin.

    If `preset` is "auto" and `camera` is away from the origin, it keeps its pose. Otherwise it supplies the intrinsics.
    """
    frame_count = max(1, round(REVOLUTION_DURATION_S * fps))
    yaw_rotations = Rotation.from_rotvec(np.arange(frame_count)[:, None] * (2 * np.pi / frame_count) * UP.numpy())
    poses = []
    for avatar in avatars:
        pose = make_standing_motion(avatar)[0]
        rotations = pose.rotations.repeat(frame_count, 1, 1)
        rotations[:, 0] = torch.tensor((yaw_rotations * Rotation.from_rotvec(pose.rotations[0].numpy())).as_rotvec())
        poses.append(Pose(rotations, pose.pelvis.expand(frame_count, 3)))
    poses = _place_in_row(poses, _X_AXIS)

    if preset == "auto" and is_away_from_origin(camera):
        return RenderSequence(avatars, poses, CameraTrajectory.from_camera(camera), fps)
    if preset == "orbit":
        preset = "fixed"  # The avatars rotate instead of the camera.
    cameras = compute_camera_path(preset, _stack_joints(avatars, poses), fps, camera, rotate_with_person=False)
    return RenderSequence(avatars, poses, cameras, fps)


def build_motion_sequence(
    avatars: Sequence[Avatar], motions: Sequence[Motion], camera: Camera, preset: CameraPreset | None
) -> RenderSequence:
    """Return `avatars` performing `motions`, which are one for all or one per avatar.

    With a `preset`, they stand on the ground and `camera` supplies the intrinsics. With None, they stay in the motions'
    world frame and `camera` keeps its pose.
    """
    row_direction = None if preset else camera.camera_from_world[0, :3]
    poses = [motion.poses for motion in retarget_motions(avatars, motions, row_direction)]
    fps = motions[0].fps
    if preset is None:
        return RenderSequence(avatars, poses, CameraTrajectory.from_camera(camera), fps)
    if preset == "orbit" and len(motions[0]) == 1:  # Hold a single pose for a whole revolution.
        poses = [pose[[0] * round(REVOLUTION_DURATION_S * fps)] for pose in poses]
    cameras = compute_camera_path(preset, _stack_joints(avatars, poses), fps, camera)
    return RenderSequence(avatars, poses, cameras, fps)


def retarget_motions(
    avatars: Sequence[Avatar], motions: Sequence[Motion], row_direction: Tensor | None = None
) -> list[Motion]:
    """Return one motion per avatar. A single motion is performed in a row; several keep their relative positions.

    The avatars are placed on the ground, unless `row_direction` is given: then they stay in the motions' world frame.
    """
    source_motions = [*motions] * (len(avatars) // len(motions))
    retargeted = [
        avatar.staged(motion, motions[0]) if row_direction is None else avatar.adopt(motion)
        for avatar, motion in zip(avatars, source_motions, strict=True)
    ]
    if len(motions) > 1:
        return retargeted
    row = _place_in_row([motion.poses for motion in retargeted], _X_AXIS if row_direction is None else row_direction)
    return [replace(motion, poses=poses) for motion, poses in zip(retargeted, row, strict=True)]


def has_shared_capture(avatars: Sequence[Avatar]) -> bool:
    """Return whether the training motions of all `avatars` have the same frame count and the same camera."""
    first_motion, *other_motions = (avatar.motion for avatar in avatars)
    return all(
        len(motion) == len(first_motion)
        and motion.camera
        and first_motion.camera
        and torch.allclose(motion.camera.pixel_from_world, first_motion.camera.pixel_from_world, rtol=1e-4, atol=1e-2)
        for motion in other_motions
    )


def render_preview(avatar: Avatar) -> Tensor:
    """Return one image that shows `avatar` from four directions, and a close-up of the face."""
    camera = make_portrait_camera(*_PREVIEW_PANEL_SIZE_PX)
    fps = _PREVIEW_AZIMUTH_COUNT / REVOLUTION_DURATION_S
    body_sequence = build_turntable_sequence([avatar], camera, "fixed", fps)
    face_sequence = build_turntable_sequence([avatar], camera, "face", fps)
    return torch.cat([*body_sequence.render_frames(), face_sequence.render_frame(0)], 1)


def make_standing_motion(avatar: Avatar) -> Motion:
    """Return one frame with the median training pose of `avatar`, where it looks best, on the ground and facing +z."""
    skeleton = avatar.skeleton
    rotations = avatar.motion.poses.rotations.median(0).values
    rotations[0] = 0
    rotations[_SPINE_JOINTS, 1:] = 0  # Remove yaw and roll: a person who turns around leads with the head.

    rest_axes = _compute_body_axes(skeleton.joints)
    posed_axes = _compute_body_axes(skeleton.posed_joints(Pose(rotations, torch.zeros(3))))
    rotations[0] = torch.tensor(Rotation.align_vectors(rest_axes.numpy(), posed_axes.numpy())[0].as_rotvec())
    poses = Pose(rotations[None], torch.zeros(1, 3))
    is_valid = torch.ones(1, dtype=torch.bool)
    return avatar.adopt(Motion(poses, TURNTABLE_FPS, is_valid, avatar.body, skeleton, grounded=True))


def _compute_body_axes(joints: Tensor) -> Tensor:
    """Return the (2, 3) unit left and up axes of a body with (J, 3) `joints`."""
    left = sum(joints[JOINT[f"left_{name}"]] - joints[JOINT[f"right_{name}"]] for name in ("hip", "shoulder"))
    ankle_center = (joints[JOINT["left_ankle"]] + joints[JOINT["right_ankle"]]) / 2
    return normalize(torch.stack([torch.as_tensor(left), joints[JOINT["neck"]] - ankle_center]), dim=1)


def _place_in_row(poses: list[Pose], direction: Tensor) -> list[Pose]:
    center_index = (len(poses) - 1) / 2
    return [
        replace(pose, pelvis=pose.pelvis + _ROW_SPACING_M * (index - center_index) * direction)
        for index, pose in enumerate(poses)
    ]


def _stack_joints(avatars: Sequence[Avatar], poses: Sequence[Pose]) -> Tensor:
    """Return the (people, F, J, 3) joint positions."""
    return torch.stack([avatar.skeleton.posed_joints(pose) for avatar, pose in zip(avatars, poses, strict=True)])
