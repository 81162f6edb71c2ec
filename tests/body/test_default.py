"""The converted default body has SMPL-X's rest pose and joint conventions, and its cache file is validated."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from splatkin.body import JOINT, JOINT_NAMES, Pose, Region, default, landmarks
from splatkin.body.model import compute_area_vectors


@pytest.fixture
def small_body(body):
    return replace(body, vertices=body.vertices[:9], expression_basis=body.expression_basis[:9])


def test_default_body_has_symmetric_t_pose(body):
    joints = dict(zip(JOINT_NAMES, body.joint_template, strict=True))
    for name in JOINT_NAMES:
        if name.startswith("left"):
            mirrored = joints[name] * torch.tensor([-1, 1, 1])
            torch.testing.assert_close(mirrored, joints[name.replace("left", "right")], atol=3e-3, rtol=0)
    arm = joints["left_middle3"] - joints["left_shoulder"]
    leg = joints["left_ankle"] - joints["left_hip"]
    assert arm[0] / arm.norm() > 0.99
    assert leg[1] / leg.norm() < -0.99
    assert joints["left_eye"][2] > joints["head"][2]
    assert joints["left_index1"][2] > joints["left_pinky1"][2] + 0.05  # The palms face down.
    heights = body.vertices.template[:, 1]
    assert heights.min().abs() < 1e-4
    assert 1.6 < heights.max() < 1.8


def test_default_body_has_plausible_volume(body):
    vertices = body.vertices.template
    volume_liters = 1000 * (vertices[body.triangles].mean(1) * compute_area_vectors(vertices, body.triangles)).sum() / 3
    assert 50 < volume_liters < 85


def test_skin_weights_are_normalized_and_near_their_joints(body):
    weights = body.vertices.weights
    assert weights.min() >= 0
    assert (weights.sum(1) - 1).abs().max() < 1e-5
    centroids = weights.T @ body.vertices.template / weights.sum(0)[:, None]
    distances = (centroids - body.joint_template).norm(dim=1)
    assert distances.max() < 0.3
    assert distances[JOINT["left_eye"] :].max() < 0.04


@pytest.mark.parametrize("seed", range(3))
def test_joints_follow_shape_coefficients(body, seed):
    torch.manual_seed(seed)
    shape = torch.randn_like(body.get_mean_shape())
    vertices = body.vertices.apply_shape(shape)
    joints = body.build_skeleton(shape).joints
    assert (vertices - body.vertices.template).norm(dim=1).mean() > 0.01
    assert torch.cdist(joints, vertices).amin(1)[JOINT["left_index1"] :].max() < 0.02


def test_regions_and_expressions_have_expected_locations(body):
    def get_region_vertices(region):
        return body.vertices.template[body.triangles[body.regions == region].unique()]

    assert get_region_vertices(Region.HANDS)[:, 0].abs().min() > 0.6
    assert get_region_vertices(Region.FEET)[:, 1].max() < 0.2
    assert get_region_vertices(Region.FACE)[:, 1].min() > 1.4
    assert get_region_vertices(Region.FACE)[:, 2].min() > body.joint_template[JOINT["head"], 2]
    is_displaced = body.expression_basis.norm(dim=1).amax(1) > 1e-3
    assert is_displaced.sum() > 500
    assert body.vertices.template[is_displaced, 1].min() > 1.35


def test_finger_rotation_moves_only_distal_landmarks(body):
    skeleton = body.build_skeleton(body.get_mean_shape())
    rotations = torch.zeros(1, 55, 3)
    rotations[0, JOINT["left_index2"], 2] = -1.2
    world_from_rest = skeleton.compute_world_from_rest(Pose(rotations, skeleton.joints[:1]))
    rest_positions = body.landmarks.template
    displacements = body.landmarks.apply_skinning(rest_positions, world_from_rest)[0] - rest_positions
    fingertip = landmarks.LEFT_HAND.start + 8
    assert len(rest_positions) == landmarks.COUNT
    assert displacements[fingertip, 1] < -0.03
    assert (displacements.norm(dim=1) > 1e-4).nonzero().flatten().tolist() == [fingertip - 1, fingertip]


def test_cache_file_has_released_keys(small_body, tmp_path):
    path = tmp_path / "body.safetensors"
    path.write_bytes(default._serialize_body(small_body))
    expected = {
        "vertices.template": small_body.vertices.template,
        "vertices.shape_basis": small_body.vertices.shape_basis,
        "vertices.weights": small_body.vertices.weights,
        "landmarks.template": small_body.landmarks.template,
        "landmarks.shape_basis": small_body.landmarks.shape_basis,
        "landmarks.weights": small_body.landmarks.weights,
        "triangles": small_body.triangles,
        "regions": small_body.regions,
        "expression_basis": small_body.expression_basis,
        "joint_template": small_body.joint_template,
        "joint_shape_basis": small_body.joint_shape_basis,
    }
    with safe_open(path, "pt") as file:
        assert set(file.keys()) == set(expected)
        assert set(file.metadata()) == {"crc32"}
        for key, tensor in expected.items():
            assert file.get_tensor(key).equal(tensor), key


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-4] + b"flip",
        lambda data: data.replace(b"F32", b"I32"),
    ],
    ids=["empty", "truncated", "value", "dtype"],
)
def test_corrupt_cache_file_is_regenerated(body, small_body, tmp_path, monkeypatch, corrupt):
    conversion_calls = []

    def convert_to_small_body(name):
        conversion_calls.append(name)
        return small_body

    monkeypatch.setattr("splatkin.body.from_anny.convert_anny", convert_to_small_body)
    load_without_memoization = default._load_or_convert.__wrapped__
    path = tmp_path / "body"
    load_without_memoization(path)
    load_without_memoization(path)
    original_bytes = path.read_bytes()
    path.write_bytes(corrupt(original_bytes))
    assert load_without_memoization(path).triangles.equal(body.triangles)
    assert path.read_bytes() == original_bytes
    assert len(conversion_calls) == 2
