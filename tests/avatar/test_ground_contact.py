"""An avatar of any size walks on the ground plane without foot sliding."""

from dataclasses import replace

import pytest
import torch

from splatkin import Motion
from splatkin.body import JOINT, Skeleton
from splatkin.body.skeleton import rotvec_to_rotmat, transform_poses
from splatkin_dev.samples import make_capsule_avatar


def scale_avatar(avatar, scale):
    splats = replace(avatar.splats, means=scale * avatar.splats.means)
    return replace(avatar, splats=splats, skeleton=Skeleton(scale * avatar.skeleton.joints))


def measure_min_heights_m(avatar, motion):
    """Return the height of the lowest splat in every third frame."""
    return torch.stack([avatar.pose(motion[frame]).means[:, 1].min() for frame in range(0, len(motion), 3)])


@pytest.mark.parametrize("scale", [0.6, 1.15])
def test_adopt_grounds_scaled_avatar_without_foot_sliding(scale):
    avatar = scale_avatar(make_capsule_avatar(), scale)
    motion = avatar.adopt(Motion.load("walk"))
    min_heights_m = measure_min_heights_m(avatar, motion)
    assert -0.015 < min_heights_m.min() <= min_heights_m.max() < 0.03
    toes = avatar.skeleton.posed_joints(motion.poses)[:, [JOINT["left_foot"], JOINT["right_foot"]]]
    stance_foot_speed = toes.diff(dim=0)[:, :, 2].abs().amin(1).median()
    assert stance_foot_speed < 0.1 * motion.poses.pelvis.diff(dim=0)[:, 2].median()


def test_adopt_preserves_jump_height():
    avatar = make_capsule_avatar()
    walk = Motion.load("walk")
    walk.poses.pelvis[30:40, 1] += 0.4
    assert measure_min_heights_m(avatar, avatar.adopt(walk))[10:14].min() > 0.38


def test_adopt_grounds_every_frame_of_motion_without_root_translation():
    avatar = make_capsule_avatar()
    dance = Motion.load("dance")
    in_place_dance = replace(dance, poses=replace(dance.poses, pelvis=0 * dance.poses.pelvis))
    assert measure_min_heights_m(avatar, avatar.adopt(in_place_dance)).max() < 0.01


def test_staged_levels_motion_in_camera_frame():
    avatar = make_capsule_avatar()
    camera_from_world = torch.eye(4)
    camera_from_world[:3, :3] = rotvec_to_rotmat(torch.tensor([2.7, 0.1, 0.2]))
    camera_from_world[2, 3] = 4
    walk = avatar.adopt(Motion.load("walk"))
    tilted_walk = replace(walk, poses=transform_poses(walk.poses, camera_from_world), grounded=False)
    assert avatar.adopt(tilted_walk).poses.pelvis.equal(tilted_walk.poses.pelvis)
    assert (avatar.staged(tilted_walk).poses.pelvis - walk.poses.pelvis)[:, 1].abs().max() < 0.03
