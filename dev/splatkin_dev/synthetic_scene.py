"""A synthetic capture for tests and benchmarks: a patterned body that rotates once in front of a static camera."""

import math
from dataclasses import dataclass

import torch

from splatkin import Avatar, Camera, Motion, Pose
from splatkin.avatar.surface_sampling import sample_surface
from splatkin.body import JOINT, Body
from splatkin.splat import SkinWeights, Splats
from splatkin.train import TrainingView

_VIEW_COUNT = 12
_CAMERA_DISTANCE_M = 3.0
_HEIGHT_FRACTION = 0.9  # The body's height relative to the image's.


@dataclass(frozen=True, eq=False)
class SyntheticScene:
    body: Body
    avatar: Avatar  # The ground truth.
    poses: Pose
    camera: Camera
    views: list[TrainingView]  # Full images, not cropped to the person.


def make_turntable_scene(body: Body, splat_count: int, side_px: int) -> SyntheticScene:
    """Cover `body` with `splat_count` splats, and render it from all sides as `side_px` × `side_px` images."""
    shape = body.get_mean_shape()
    samples = sample_surface(body, shape, splat_count)
    skeleton = body.build_skeleton(shape)
    scales = 0.7 * samples.spacings_m[:, None] * torch.tensor([1, 1, 0.2])
    colors = 0.5 + 0.4 * torch.sin(40 * samples.positions)
    splats = Splats(samples.positions, samples.compute_quats_wxyz(), scales, torch.full((splat_count,), 0.9), colors)

    rotations = torch.zeros(_VIEW_COUNT, len(JOINT), 3)
    rotations[:, JOINT["left_shoulder"], 2] = -1
    rotations[:, JOINT["right_shoulder"], 2] = 1
    rotations[:, 0, 1] = torch.arange(_VIEW_COUNT) * 2 * math.pi / _VIEW_COUNT
    poses = Pose(rotations, skeleton.joints[0].repeat(_VIEW_COUNT, 1))
    motion = Motion(poses, 4, torch.ones(_VIEW_COUNT, dtype=torch.bool), body.name)
    avatar = Avatar(splats, SkinWeights.from_dense(samples.weights), skeleton, body.name, shape, motion)

    camera = _make_camera(float(samples.positions[:, 1].max()), side_px)
    views = []
    for frame in range(_VIEW_COUNT):
        image = avatar.render(camera, poses[frame], background=(0, 0, 0))
        rgba = (255 * torch.cat([image.color, image.alpha[:, :, None]], 2)).round().byte()
        views.append(TrainingView(rgba, camera))
    return SyntheticScene(body, avatar, poses, camera, views)


def _make_camera(body_height_m: float, side_px: int) -> Camera:
    camera_from_world = torch.tensor(
        [[1, 0, 0, 0], [0, -1, 0, body_height_m / 2], [0, 0, -1, _CAMERA_DISTANCE_M], [0, 0, 0, 1]]
    )
    focal_px = _HEIGHT_FRACTION * side_px * _CAMERA_DISTANCE_M / body_height_m
    camera = Camera(Camera.from_focal_length(focal_px, 1, 1).intrinsic, camera_from_world, 1, 1)
    return camera.crop(-side_px // 2, -side_px // 2, side_px, side_px)
