"""Bilevel online adaptation (BOA) and DynaBOA, for any PyTorch module that returns an `Estimate`."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cosine_similarity, mse_loss

from splatkin.compute.devices import detach_tensors, map_tensors
from splatkin.track.estimate import Estimate, project_to_crop
from splatkin.track.losses.priors import PoseMixture
from splatkin.track.settings import Method
from splatkin.track.sparse_body import SparseBodyModel

# The published loss weights, for crops that span -1 to 1.
_KEYPOINT_WEIGHT = 10.0
_SHAPE_PRIOR_WEIGHT = 2e-6
_POSE_PRIOR_WEIGHT = 1e-4
_TARGET_POINTS_WEIGHT = 5.0
_TARGET_SHAPE_WEIGHT = 0.001
_MOTION_INTERVAL = 5  # In frames.


@dataclass(frozen=True, eq=False)
class AdaptationBatch:
    """A regressor's inputs, with the keypoints to adapt to."""

    inputs: Tensor  # (B, ...)
    half_tangents: Tensor  # (B,): of the virtual cameras
    points: Tensor  # (B, P, 2) in crop coordinates, one for each landmark of the body model
    confidence: Tensor  # (B, P)


@dataclass(frozen=True, eq=False)
class ReplayBuffer:
    """Labeled samples from the regressor's training distribution."""

    inputs: Tensor
    half_tangents: Tensor
    labels: Estimate


@dataclass(frozen=True, eq=False)
class _PosedBodies:
    points_2d: Tensor
    points_3d: Tensor
    rotations: Tensor
    shape: Tensor


class Adapter:
    """Adapts a copy of the weights of `regressor`, which it puts in evaluation mode. Frames must be in order."""

    def __init__(
        self,
        regressor: nn.Module,
        body: SparseBodyModel,
        prior: PoseMixture,
        replay_buffer: ReplayBuffer,
        method: Method,
    ) -> None:
        self._regressor = regressor.eval()
        self._body = body
        self._prior = prior
        self._replay_buffer = replay_buffer
        self._method = method
        self._parameter_shapes = {name: parameter.shape for name, parameter in regressor.named_parameters()}
        # With the weights in one vector, the inner step, the teacher's update and Adam are one operation each.
        self.weights = nn.utils.parameters_to_vector(regressor.parameters()).detach().requires_grad_()
        self.teacher = self.weights.detach().clone()
        self._optimizer = torch.optim.Adam([self.weights], method.rate, method.betas, fused=True)
        self._history: deque[AdaptationBatch] = deque(maxlen=_MOTION_INTERVAL)
        self._generator = torch.Generator().manual_seed(0)
        self.update_count = 0

    @torch.enable_grad()
    def step(self, batch: AdaptationBatch) -> Estimate:
        """Adapt to `batch`, which holds one frame, and return the estimate for it."""
        method = self._method
        replay_index = int(torch.randint(len(self._replay_buffer.inputs), (), generator=self._generator))
        replay = _select_row(self._replay_buffer, replay_index)
        previous = self._predict(self.weights, batch) if method.extra_steps else None
        for _ in range(method.steps):
            inner_weights = self.weights
            if method.probe_rate:
                lower_loss = self.compute_loss(inner_weights, batch, replay, temporal=False)
                [gradient] = torch.autograd.grad(lower_loss, inner_weights, create_graph=method.second_order)
                inner_weights = inner_weights.add(gradient, alpha=-method.probe_rate)
            self._update_weights(self.compute_loss(inner_weights, batch, replay, temporal=True))
        estimate = self._predict(self.weights, batch)
        for _ in range(method.extra_steps):
            if previous is None or 1 - cosine_similarity(previous.feature, estimate.feature) <= method.settled:
                break
            self._update_weights(self.compute_loss(self.weights, batch, replay, temporal=True))
            previous, estimate = estimate, self._predict(self.weights, batch)
        self._history.append(batch)
        return estimate

    def reset_history(self) -> None:
        """Restart the motion term, as at a cut. The weights are kept."""
        self._history.clear()

    def compute_loss(self, weights: Tensor, batch: AdaptationBatch, replay: ReplayBuffer, temporal: bool) -> Tensor:
        """Return the lower level's loss at `weights`, or with the `temporal` terms the upper level's."""
        method = self._method
        uses_teacher = temporal and method.teacher
        past = self._history[0] if temporal and method.motion and len(self._history) == _MOTION_INTERVAL else None
        samples: list[AdaptationBatch | ReplayBuffer] = [batch, replay, *([past] if past else [])]
        estimates = [self._run_regressor(weights, torch.cat([sample.inputs for sample in samples])), replay.labels]
        half_tangents = [*(sample.half_tangents for sample in samples), replay.half_tangents]
        if uses_teacher:
            estimates.append(self._predict(self.teacher, batch))
            half_tangents.append(batch.half_tangents)
        # One batch poses the samples and then the targets: the cost is in the number of operations, not their size.
        bodies = self._pose_bodies(estimates, torch.cat(half_tangents))
        current = _select_row(bodies, 0)
        residuals = bodies.points_2d[:1] - batch.points
        loss = _KEYPOINT_WEIGHT * (batch.confidence[:, :, None] * residuals.square()).mean()
        loss = loss + _SHAPE_PRIOR_WEIGHT * current.shape.square().sum()
        loss = loss + _POSE_PRIOR_WEIGHT * self._prior(current.rotations).sum()
        loss = loss + method.source * _compute_target_loss(_select_row(bodies, 1), _select_row(bodies, len(samples)))
        if uses_teacher:
            loss = loss + method.teacher * _compute_target_loss(current, _select_row(bodies, len(samples) + 1))
        if past:
            motion_residuals = residuals - (bodies.points_2d[2:3] - past.points)
            confidence = (batch.confidence * past.confidence)[:, :, None]
            loss = loss + method.motion * (confidence * motion_residuals.square()).mean()
        return loss

    def _update_weights(self, loss: Tensor) -> None:
        [self.weights.grad] = torch.autograd.grad(loss, self.weights)
        self._optimizer.step()
        self.teacher.lerp_(self.weights.detach(), 1 - self._method.teacher_keeps)
        self.update_count += 1

    @torch.no_grad()
    def _predict(self, weights: Tensor, batch: AdaptationBatch) -> Estimate:
        return self._run_regressor(weights, batch.inputs)

    def _run_regressor(self, weights: Tensor, inputs: Tensor) -> Estimate:
        shapes = self._parameter_shapes
        chunks = weights.split([shape.numel() for shape in shapes.values()])
        parameters = {name: chunk.view(shape) for (name, shape), chunk in zip(shapes.items(), chunks, strict=True)}
        return functional_call(self._regressor, parameters, inputs)

    def _pose_bodies(self, estimates: list[Estimate], half_tangents: Tensor) -> _PosedBodies:
        joined = Estimate(
            rotations=torch.cat([estimate.rotations for estimate in estimates]),
            shape=torch.cat([estimate.shape for estimate in estimates]),
            camera=torch.cat([estimate.camera for estimate in estimates]),
            feature=estimates[0].feature,  # Not used in posing.
        )
        points_3d = self._body.pose_landmarks(joined.rotations, joined.shape)
        points_2d = project_to_crop(points_3d, joined.compute_pelvis(half_tangents), half_tangents)
        return _PosedBodies(points_2d, points_3d, joined.rotations, joined.shape)


def _select_row[T](batch: T, index: int) -> T:
    return map_tensors(batch, lambda tensor: tensor[index : index + 1])


def _compute_target_loss(predicted: _PosedBodies, target: _PosedBodies) -> Tensor:
    target = detach_tensors(target)
    terms = [
        _TARGET_POINTS_WEIGHT * mse_loss(predicted.points_2d, target.points_2d),
        _TARGET_POINTS_WEIGHT * mse_loss(predicted.points_3d, target.points_3d),
        mse_loss(predicted.rotations, target.rotations),
        _TARGET_SHAPE_WEIGHT * mse_loss(predicted.shape, target.shape),
    ]
    return torch.stack(terms).sum()
