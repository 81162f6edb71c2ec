"""BOA on an image network, with its update checked against finite differences of the published losses."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from splatkin.compute.devices import detach_tensors, map_tensors
from splatkin.track import METHODS, AdaptationBatch, Adapter, Method, ReplayBuffer
from splatkin.track.estimate import decode_outputs, project_to_crop
from splatkin.track.losses.priors import PoseMixture
from splatkin.track.regressors.keypoint_mlp import SHAPE_COUNT, load_keypoint_regressor
from splatkin.track.sparse_body import BODY_JOINT_COUNT, SparseBodyModel

SIDE_PX = 16
OUTPUT_SIZE = 6 * BODY_JOINT_COUNT + SHAPE_COUNT + 3
HALF_TANGENTS = torch.tensor([0.25]).double()


class ImageNetwork(nn.Module):
    """A miniature HMR: convolutions with GroupNorm, dropout, and a linear head."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(4, 8), nn.GELU(), nn.Conv2d(8, 8, 3, 2), nn.Flatten(), nn.Dropout()
        )
        self.head = nn.Linear(72, OUTPUT_SIZE)

    def forward(self, images):
        feature = self.backbone(images)
        return decode_outputs(self.head(feature), feature)


@dataclass(frozen=True)
class AdaptationProblem:
    network: ImageNetwork
    body: SparseBodyModel
    prior: PoseMixture
    replay_buffer: ReplayBuffer
    batches: list[AdaptationBatch]

    def create_adapter(self, method):
        return Adapter(self.network, self.body, self.prior, self.replay_buffer, method)


@pytest.fixture
def problem():
    """One replay sample and seven frames, in float64."""
    torch.manual_seed(0)
    regressor = map_tensors(load_keypoint_regressor(), torch.Tensor.double)
    network = ImageNetwork().double().eval()
    images = torch.rand(8, 1, 3, SIDE_PX, SIDE_PX).double()
    labels, ground_truth = (decode_outputs(0.4 * torch.randn(1, OUTPUT_SIZE).double(), images[0]) for _ in range(2))
    points = project_landmarks(regressor.body, ground_truth)
    batches = [
        AdaptationBatch(image, HALF_TANGENTS, points + 0.01 * index, torch.rand(1, 25).double())
        for index, image in enumerate(images[1:])
    ]
    replay_buffer = ReplayBuffer(images[0], HALF_TANGENTS, labels)
    return AdaptationProblem(network, regressor.body, regressor.pose_prior, replay_buffer, batches)


def project_landmarks(body, estimate):
    points_m = body.pose_landmarks(estimate.rotations, estimate.shape)
    return project_to_crop(points_m, estimate.compute_pelvis(HALF_TANGENTS), HALF_TANGENTS)


def compute_published_losses(problem, weights, teacher_weights):
    """Return the paper's lower-level and upper-level losses for the seventh frame, computed term by term."""
    body = problem.body
    current, past = problem.batches[6], problem.batches[1]

    def predict(weight_vector, images):
        nn.utils.vector_to_parameters(weight_vector.clone(), problem.network.parameters())
        return detach_tensors(problem.network(images))

    def compute_target_loss(predicted, target):
        loss_2d = mse_loss(project_landmarks(body, predicted), project_landmarks(body, target))
        loss_3d = mse_loss(
            body.pose_landmarks(predicted.rotations, predicted.shape),
            body.pose_landmarks(target.rotations, target.shape),
        )
        rotation_loss = mse_loss(predicted.rotations, target.rotations)
        return 5 * loss_2d + 5 * loss_3d + rotation_loss + 0.001 * mse_loss(predicted.shape, target.shape)

    estimate = predict(weights, current.inputs)
    points = project_landmarks(body, estimate)
    keypoint_loss = (current.confidence[..., None] * (points - current.points) ** 2).mean()
    prior_loss = 2e-6 * estimate.shape.square().sum() + 1e-4 * problem.prior(estimate.rotations)[0]
    replay_loss = compute_target_loss(predict(weights, problem.replay_buffer.inputs), problem.replay_buffer.labels)
    lower_loss = 10 * keypoint_loss + prior_loss + 0.1 * replay_loss

    past_points = project_landmarks(body, predict(weights, past.inputs))
    confidence = (current.confidence * past.confidence)[..., None]
    motion_loss = (confidence * ((points - past_points) - (current.points - past.points)) ** 2).mean()
    teacher_loss = compute_target_loss(estimate, predict(teacher_weights, current.inputs))
    return lower_loss, lower_loss + 0.1 * teacher_loss + 0.1 * motion_loss


@pytest.mark.parametrize("second_order", [True, False])
def test_bilevel_gradient_matches_finite_differences(problem, second_order):
    method = Method(rate=1e-3, probe_rate=0.01, source=0.1, teacher_keeps=0.1, second_order=second_order)
    adapter = problem.create_adapter(method)
    *earlier_batches, batch = problem.batches
    for earlier_batch in earlier_batches:
        adapter.step(earlier_batch)
    weights = adapter.weights.detach().clone()
    teacher_weights = adapter.teacher.clone()
    direction = torch.randn(len(weights)).double()

    def apply_inner_step(initial_weights):
        lower_loss = adapter.compute_loss(
            initial_weights.requires_grad_(), batch, problem.replay_buffer, temporal=False
        )
        expected_loss, _ = compute_published_losses(problem, initial_weights.detach(), teacher_weights)
        torch.testing.assert_close(lower_loss.detach(), expected_loss)
        return initial_weights.detach() - 0.01 * torch.autograd.grad(lower_loss, initial_weights)[0]

    def compute_derivative(get_inner_weights):
        """Return the upper-level loss's central difference along `direction`."""
        _, forward_loss = compute_published_losses(problem, get_inner_weights(1e-6 * direction), teacher_weights)
        _, backward_loss = compute_published_losses(problem, get_inner_weights(-1e-6 * direction), teacher_weights)
        return float(forward_loss - backward_loss) / 2e-6

    second_order_derivative = compute_derivative(lambda offset: apply_inner_step(weights + offset))
    first_order_derivative = compute_derivative(lambda offset: apply_inner_step(weights.clone()) + offset)
    assert abs(second_order_derivative - first_order_derivative) > 0.05 * abs(second_order_derivative)

    adapter.step(batch)
    expected_derivative = second_order_derivative if second_order else first_order_derivative
    assert float(adapter.weights.grad @ direction) == pytest.approx(expected_derivative, rel=1e-4)
    torch.testing.assert_close(adapter.teacher, 0.1 * teacher_weights + 0.9 * adapter.weights.detach())


@pytest.mark.parametrize("method_name", ["boa", "dynaboa"])
def test_adapter_reduces_error_without_modifying_network(problem, method_name):
    original_weights = nn.utils.parameters_to_vector(problem.network.parameters()).clone()

    def compute_final_error(method):
        problem.network.train()  # The adapter must disable dropout.
        adapter = problem.create_adapter(method)
        estimates = [adapter.step(batch) for batch in 4 * problem.batches]
        return (project_landmarks(problem.body, estimates[-1]) - problem.batches[-1].points).norm(dim=2).mean()

    adapted_error = compute_final_error(replace(METHODS[method_name], rate=3e-3, probe_rate=1e-3))
    assert adapted_error < 0.4 * compute_final_error(METHODS["none"])
    assert torch.equal(original_weights, nn.utils.parameters_to_vector(problem.network.parameters()))


@pytest.mark.parametrize(("learning_rate", "expected_update_count"), [(1e-7, 1), (0.03, 8)])
def test_dynaboa_updates_until_feature_converges(problem, learning_rate, expected_update_count):
    adapter = problem.create_adapter(replace(METHODS["dynaboa"], rate=learning_rate))
    adapter.step(problem.batches[0])
    assert adapter.update_count == expected_update_count


def test_pose_prior_is_gaussian_mixture_over_rotation_vectors(problem):
    prior = problem.prior
    rotvecs = 0.5 * torch.randn(5, BODY_JOINT_COUNT, 3).double()
    matrices = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3).double()[None, None], rotvecs[:, :, None]))
    offsets = rotvecs[:, None, 1:].flatten(2) - prior.means
    precisions = prior.whiteners @ prior.whiteners.mT
    component_costs = 0.5 * torch.einsum("bki,kij,bkj->bk", offsets, precisions, offsets) + prior.costs
    torch.testing.assert_close(prior(matrices), component_costs.amin(1), rtol=1e-5, atol=0)
