"""Forward kinematics matches a sequential SciPy reference, and the kinematic tree is SMPL-X's."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin.body import JOINT, PARENTS, Pose, Skeleton
from splatkin.body.skeleton import apply_pose_delta, compute_pose_delta


def test_kinematic_tree_matches_smplx():
    body_parents = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 15, 15, 15]
    left_hand_parents = [20, 25, 26, 20, 28, 29, 20, 31, 32, 20, 34, 35, 20, 37, 38]
    right_hand_parents = [21, 40, 41, 21, 43, 44, 21, 46, 47, 21, 49, 50, 21, 52, 53]
    assert list(PARENTS) == body_parents + left_hand_parents + right_hand_parents
    assert [JOINT[name] for name in ("left_hip", "jaw", "left_pinky1", "right_thumb3")] == [1, 22, 31, 54]


@pytest.mark.parametrize("parents", [PARENTS, (-1,), (-1, *range(20))])
def test_forward_kinematics_matches_sequential_reference(parents):
    torch.manual_seed(0)
    skeleton = Skeleton(torch.randn(len(parents), 3), parents)
    poses = Pose(2 * torch.randn(2, len(parents), 3), torch.randn(2, 3))
    local_rotations = Rotation.from_rotvec(poses.rotations[1])
    rest_positions = skeleton.joints.numpy()
    expected_rotations = [local_rotations[0]]
    expected_positions = [poses.pelvis[1].numpy()]
    for joint, parent in enumerate(parents[1:], 1):
        bone = expected_rotations[parent].apply(rest_positions[joint] - rest_positions[parent])
        expected_positions.append(expected_positions[parent] + bone)
        expected_rotations.append(expected_rotations[parent] * local_rotations[joint])
    np.testing.assert_allclose(skeleton.posed_joints(poses)[1], expected_positions, atol=1e-4)
    actual_rotations = skeleton.compute_world_from_rest(poses[1])[:, :3, :3]
    np.testing.assert_allclose(actual_rotations, [rotation.as_matrix() for rotation in expected_rotations], atol=1e-4)


def test_rest_pose_is_identity_with_correct_gradients():
    skeleton = Skeleton(torch.rand(4, 3, dtype=torch.float64), (-1, 0, 1, 1))
    rest_pose = skeleton.make_rest_pose()
    torch.testing.assert_close(skeleton.posed_joints(rest_pose), skeleton.joints)
    assert torch.autograd.gradcheck(
        lambda rotations: skeleton.posed_joints(Pose(rotations, rest_pose.pelvis)), rest_pose.rotations.requires_grad_()
    )


def test_apply_pose_delta_inverts_compute_pose_delta():
    torch.manual_seed(0)
    start = Pose(0.8 * torch.randn(5, 3), torch.randn(3))
    end = Pose(0.8 * torch.randn(5, 3), torch.randn(3))
    torch.testing.assert_close(vars(apply_pose_delta(start, compute_pose_delta(start, end))), vars(end))


def test_skeleton_rejects_cyclic_parents():
    with pytest.raises(ValueError, match="tree"):
        Skeleton(torch.zeros(3, 3), (-1, 2, 1))


def test_long_sequences_give_the_same_result_in_chunks():
    torch.manual_seed(0)
    poses = Pose(0.3 * torch.randn(10_003, 3, 3), torch.randn(10_003, 3))
    skeleton = Skeleton(torch.randn(3, 3), (-1, 0, 1))
    delta = Pose(0.3 * torch.randn(3, 3), torch.randn(3))
    rows = [0, 9_999, 10_000, 10_002]
    torch.testing.assert_close(skeleton.posed_joints(poses)[rows], skeleton.posed_joints(poses[rows]))
    torch.testing.assert_close(
        apply_pose_delta(poses, delta).rotations[rows], apply_pose_delta(poses[rows], delta).rotations
    )
