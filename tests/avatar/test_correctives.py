"""Pose-dependent offsets, ambient occlusion and time-varying shading."""

import math
from dataclasses import replace

import pytest
import torch

from splatkin.avatar.correctives import Nodes, encode_time
from splatkin.splat import SkinWeights
from splatkin_dev.samples import make_full_toy_avatar


@pytest.mark.parametrize("height_m", [0.05, 0.2, 1.0])
def test_occlusion_follows_form_factor_of_overhead_disk(height_m):
    radius_m = 0.1
    nodes = Nodes(
        positions=torch.tensor([[0, 0, 0], [0, height_m, 0]]),
        normals=torch.tensor([[0, 1.0, 0], [0, -1, 0]]),
        skin=SkinWeights.from_dense(torch.eye(4)[:2]),
        disk_area_m2=torch.tensor(math.pi * radius_m**2),
    )
    world_from_rest = torch.eye(4).repeat(4, 1, 1)
    form_factor = radius_m**2 / (radius_m**2 + height_m**2)
    # The estimate is too low at short range, which keeps neighbors on one surface from occluding each other.
    assert nodes.compute_occlusion(world_from_rest)[0] == pytest.approx(form_factor * (1 - form_factor), rel=1e-3)
    world_from_rest[1, 1, 3] = -2 * height_m  # Move the disk below the node.
    assert nodes.compute_occlusion(world_from_rest)[0] == 0


def test_offsets_fade_outside_training_rotation_range():
    correctives = make_full_toy_avatar().correctives

    def compute_offsets(angle):
        return correctives.evaluate_nodes(torch.full((55, 3), angle), correctives.mean_occlusion, None)[0]

    torch.testing.assert_close(compute_offsets(0.2), 2 * compute_offsets(0.1))
    assert compute_offsets(0.2).abs().max() > 0.05
    assert compute_offsets(0.0).abs().max() == 0
    assert compute_offsets(1.5).abs().max() < 1e-4


def test_occlusion_above_mean_reduces_gain():
    correctives = make_full_toy_avatar().correctives
    _, mean_gains = correctives.evaluate_nodes(torch.zeros(55, 3), correctives.mean_occlusion, None)
    _, occluded_gains = correctives.evaluate_nodes(torch.zeros(55, 3), correctives.mean_occlusion + 0.3, None)
    assert (mean_gains == 1).all()
    assert (occluded_gains < 0.9).all()


def test_time_code_has_zero_mean_and_changes_gains():
    assert encode_time(torch.linspace(0, 1, 2001)).mean(0).abs().max() < 1e-3
    avatar = make_full_toy_avatar()
    assert (avatar.pose(None, 0.2).shading.gains - avatar.pose().shading.gains).abs().mean() > 0.03


def test_adopt_drops_expressions_of_another_body():
    avatar = make_full_toy_avatar()
    assert avatar.adopt(avatar.motion).poses.expression is not None
    assert avatar.adopt(replace(avatar.motion, body="other")).poses.expression is None
