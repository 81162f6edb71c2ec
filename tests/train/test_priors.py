"""The priors and the map loss move splats in the right direction, and do not constrain loose clothing."""

from dataclasses import replace

import pytest
import roma
import torch
from torch.nn.functional import normalize

from splatkin import Pose
from splatkin.avatar import PosedSplats
from splatkin.avatar.surface_sampling import sample_surface
from splatkin.body import JOINT
from splatkin.train import LossWeights, Settings, TrainingView
from splatkin.train.maps import compute_map_loss
from splatkin.train.model import initialize_model
from splatkin.train.priors import apply_priors
from splatkin_dev.samples import make_front_camera

SPLAT_COUNT = 3000


@pytest.fixture
def model(body):
    shape = body.get_mean_shape()
    poses = Pose.stack([body.build_skeleton(shape).make_rest_pose()])
    settings = Settings(tracked_frames=1, views=1, splats=SPLAT_COUNT, steps=1, fine_share=0)
    return initialize_model(body, shape, poses, 0.01, settings, sample_surface(body, shape, SPLAT_COUNT))


def test_priors_align_and_smooth_splats_and_correct_only_inward_offsets(model):
    torch.manual_seed(0)
    parameters = model.parameters
    nodes = model.initial_correctives.nodes
    is_inside = nodes.positions[:, 0] < 0
    parameters.node_offsets_m.copy_(nodes.normals * torch.where(is_inside, -0.06, 0.06)[:, None])
    parameters.quats_wxyz.add_(0.2 * torch.randn(SPLAT_COUNT, 4))
    parameters.offsets.normal_()
    for _ in range(200):
        apply_priors(model, 1, {parameters.offsets})
    heights_m = (parameters.node_offsets_m * nodes.normals).sum(1)
    assert heights_m[is_inside].min() > -0.016
    assert heights_m[~is_inside].min() > 0.059
    thin_axes = roma.unitquat_to_rotmat(normalize(parameters.quats_wxyz, dim=1).roll(-1, 1))[:, :, 2]
    assert (thin_axes * model.surface.normals).sum(1).abs().mean() > 0.999
    assert (parameters.offsets - parameters.offsets[model.surface.neighbors[:, 0]]).abs().mean() < 0.05


def test_map_loss_gradient_corrects_normals_and_depths(model):
    camera = make_front_camera(160)
    posed = model.pose_splats(model.build_skeleton().make_rest_pose(), 0, None)
    centers, normals = posed.transform_to_camera(camera, posed.shading.normals)
    geometry_splats = replace(posed.splats, colors=torch.cat([normals, centers[:, 2:]], 1))
    ground_truth = PosedSplats(geometry_splats, posed.skin, posed.world_from_rest).render(camera, torch.zeros(4))
    # Like the output of a disparity network: in another unit, and larger when nearer.
    disparities = 21 - 7 * ground_truth.color[:, :, 3:] / ground_truth.alpha[..., None]
    maps = torch.cat([normalize(ground_truth.color[:, :, :3], dim=2), disparities], 2)
    view = TrainingView(255 * (ground_truth.alpha > 0.95).byte()[:, :, None].expand(-1, -1, 4), camera, maps.half())

    normal_error = torch.tensor([0.5, 0, 0], requires_grad=True)
    depth_error_m = torch.tensor(0.05, requires_grad=True)
    is_on_chest = (posed.splats.means - model.initial_joints[JOINT["spine3"]])[:, :2].norm(dim=1, keepdim=True) < 0.1
    perturbed = replace(
        posed,
        splats=replace(posed.splats, means=posed.splats.means + depth_error_m * is_on_chest * torch.tensor([0, 0, 1])),
        shading=replace(posed.shading, normals=posed.shading.normals + normal_error),
    )
    loss = compute_map_loss(perturbed, view, LossWeights())
    loss.backward()
    assert loss > 5 * compute_map_loss(posed, view, LossWeights())
    assert normal_error.grad[0] > 0
    assert depth_error_m.grad > 0
