"""Samples cover the body surface, are tangent to it, and are densest on the face."""

import roma
import torch
from scipy.spatial import KDTree

from splatkin.avatar.surface_sampling import sample_surface
from splatkin.body import JOINT, Region
from splatkin.splat import SkinWeights


def test_samples_cover_surface_and_are_tangent_to_it(body):
    samples = sample_surface(body, body.get_mean_shape(), 20_000)

    def measure_gaps_m(*regions):
        vertices = body.vertices.template[body.triangles[torch.isin(body.regions, torch.tensor(regions))].unique()]
        return KDTree(samples.positions).query(vertices)[0]

    assert measure_gaps_m(Region.BODY, Region.HANDS, Region.FEET).max() < 0.025
    assert measure_gaps_m(Region.FACE).mean() < 0.6 * measure_gaps_m(Region.BODY).mean()
    assert 1.4 < samples.spacings_m.square().sum() < 2.1  # A person's surface area, in square meters.
    z_axes = roma.unitquat_to_rotmat(samples.compute_quats_wxyz().roll(-1, 1))[:, :, 2]
    assert (z_axes * samples.normals).sum(1).abs().min() > 0.999


def test_face_and_hands_are_denser_only_with_by_region(body):
    def measure_spacings(by_region):
        samples = sample_surface(body, body.get_mean_shape(), 10_000, by_region)
        joints = samples.weights.argmax(1)
        return [samples.spacings_m[joints == JOINT[name]].median() for name in ("spine2", "jaw", "left_index2")]

    torso_spacing, face_spacing, hand_spacing = measure_spacings(by_region=True)
    assert (torso_spacing / face_spacing) ** 2 > 4
    assert (torso_spacing / hand_spacing) ** 2 > 2.5
    uniform_spacings = measure_spacings(by_region=False)
    assert max(uniform_spacings) / min(uniform_spacings) < 1.01


def test_fingers_jaw_and_expressions_move_only_nearby_samples(body):
    samples = sample_surface(body, body.get_mean_shape(), 10_000)
    skeleton = body.build_skeleton(body.get_mean_shape())
    skin = SkinWeights.from_dense(samples.weights)
    for name, max_distance_m in (("left_index2", 0.08), ("jaw", 0.16)):
        pose = skeleton.make_rest_pose()
        pose.rotations[JOINT[name]] = 0.3
        transforms = skin.blend_transforms(skeleton.compute_world_from_rest(pose))[:, :3]
        posed_positions = (transforms[:, :, :3] * samples.positions[:, None]).sum(2) + transforms[:, :, 3]
        has_moved = (posed_positions - samples.positions).norm(dim=1) > 0.002
        assert has_moved.sum() > 10
        assert (samples.positions[has_moved] - skeleton.joints[JOINT[name]]).norm(dim=1).max() < max_distance_m
    face_positions = samples.positions[: len(samples.expression_basis)]
    assert len(face_positions) > 500
    assert (face_positions - skeleton.joints[JOINT["head"]]).norm(dim=1).max() < 0.25
