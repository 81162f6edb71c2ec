"""The ground plane is recovered from a motion in a camera's frame."""

import torch

from splatkin import Pose
from splatkin.body import JOINT
from splatkin.body.skeleton import rotvec_to_rotmat, transform_poses
from splatkin.motion.ground import place_on_ground


def test_place_on_ground_is_robust_to_leaning_and_jumping(body):
    skeleton = body.build_skeleton(body.get_mean_shape())
    rotations = torch.zeros(50, 55, 3)
    rotations[:, JOINT["spine1"], 0] = 0.4
    pelvis = skeleton.joints[0] + torch.linspace(0, 4, 50)[:, None] * torch.tensor([0, 0, 1])
    pelvis[20:26, 1] += 0.3
    camera_from_world = torch.eye(4)
    camera_from_world[:3, :3] = rotvec_to_rotmat(torch.tensor([2.6, 0.3, -0.2]))
    camera_from_world[:3, 3] = torch.rand(3)
    camera_poses = transform_poses(Pose(rotations, pelvis), camera_from_world)
    grounded_poses = place_on_ground(camera_poses, skeleton, camera_from_world[:3, 2])
    assert (grounded_poses.pelvis - pelvis).abs().max() < 0.02
