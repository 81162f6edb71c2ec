"""Pose fitting, and the row-wise optimizer of the poses."""

import pytest
import torch

from splatkin import Pose
from splatkin.train import TrainingView, fit_pose
from splatkin.train.pose_parameters import PoseParameters, sample_proxy_points
from splatkin_dev.samples import make_front_camera, make_full_toy_avatar, make_toy_avatar


def render_view(posed, camera):
    image = posed.render(camera, (0, 0, 0))
    return TrainingView((255 * torch.cat([image.color, image.alpha[:, :, None]], 2)).round().byte(), camera)


def test_fit_pose_recovers_pose_to_subpixel_accuracy():
    avatar = make_toy_avatar()
    camera = make_front_camera(200)
    ground_truth = avatar.skeleton.make_rest_pose()
    initial_pose = Pose(
        ground_truth.rotations + 0.01 * torch.randn(55, 3), ground_truth.pelvis + torch.tensor([0.03, -0.02, 0])
    )
    expected_px = camera.project(avatar.pose(ground_truth).means)

    def measure_error_px(pose):
        return (camera.project(avatar.pose(pose).means) - expected_px).norm(dim=1).mean()

    assert measure_error_px(initial_pose) > 2
    fitted_pose = fit_pose(avatar, initial_pose, [render_view(avatar.pose(ground_truth), camera)])
    assert measure_error_px(fitted_pose) == pytest.approx(0, abs=0.25)


def test_pose_parameters_optimize_rows_independently():
    avatar = make_full_toy_avatar()

    def optimize_rows(row_indices):
        parameters = PoseParameters(
            avatar.motion.poses,
            [avatar.motion.camera] * 3,
            avatar.skeleton,
            sample_proxy_points(avatar.splats.means, avatar.skin),
            expression_count=11,
            momentum=0.6,
            weight_decay=5e-4,
        )
        for index in row_indices:
            avatar.pose(parameters.compute_pose(index)).means.square().sum().backward()
            parameters.step(index, 0.01)
        return parameters.deltas.detach()

    isolated = optimize_rows([1, 1, 1])
    interleaved = optimize_rows([0, 1, 0, 0, 1, 1, 0])
    assert isolated[1, :3].all() and isolated[1, -11:].all()
    assert interleaved[1].equal(isolated[1])
    assert interleaved[0].any()
    assert not interleaved[2].any()
