"""Optimizers for parameters that many splats share, and that are too expensive to evaluate in every step.

Each accumulates the splats' gradients over several steps, takes one step, and writes the change into the splats'
parameters. The splats therefore always hold the result, and nothing needs baking after training.
"""

import math

import torch
from torch import Tensor

from splatkin.avatar.hash_field import HashField, HashGridConfig
from splatkin.avatar.interpolation import Interpolation
from splatkin.avatar.surface_sampling import SurfaceSamples
from splatkin.body import PARENTS
from splatkin.compute.devices import to_device
from splatkin.splat.model import clamp_keeping_gradient
from splatkin.train.model import AvatarModel
from splatkin.train.priors import smooth_values
from splatkin.train.settings import LearningRate, LearningRates

_FIELD_OUTPUT_SIZE = 6  # Color and displacement.
_FIELD_COLOR_SCALE = 0.3
_FIELD_DISPLACEMENT_SCALE_M = 0.01
_FIELD_ADAM_BETAS = (0.8, 0.99)
_FIELD_ADAM_EPSILON = 1e-12
_SKIN_ADAM_EPSILON = 1e-7
_SKIN_SMOOTHING = 0.05
_MIN_SKIN_WEIGHT_FRACTION = 1e-4  # Of the initial weights. It keeps each splat's sum of weights positive.


class FieldUpdater:
    """Optimizes the hash field, and adds the changes of its output to the splats' colors and positions."""

    def __init__(
        self, samples: SurfaceSamples, config: HashGridConfig, learning_rates: LearningRates, device: torch.device
    ) -> None:
        self._field = to_device(HashField.from_samples(samples, config, _FIELD_OUTPUT_SIZE), device)
        for parameter in (self._field.table, *self._field.layers):
            parameter.requires_grad_()
        self._learning_rates = (learning_rates.field_table, learning_rates.field_network)
        groups = [
            {"params": [self._field.table], "weight_decay": learning_rates.field_table.weight_decay},
            {"params": self._field.layers, "weight_decay": learning_rates.field_network.weight_decay},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=_FIELD_ADAM_BETAS, eps=_FIELD_ADAM_EPSILON, fused=True)
        self._outputs = self._field()
        self._d_colors, self._d_offsets = torch.zeros(2, len(self._outputs), 3, device=device)

    def update_outputs(self) -> None:
        """Evaluate the field again. Call this after its parameters are restored from a checkpoint."""
        self._outputs = self._field()

    def accumulate_gradients(self, model: AvatarModel) -> None:
        """Add the current gradients of the colors and offsets of `model` to those of the next update."""
        parameters = model.parameters
        assert parameters.colors.grad is not None and parameters.offsets.grad is not None
        self._d_colors += parameters.colors.grad
        self._d_offsets += parameters.offsets.grad

    def step(self, model: AvatarModel, progress: float) -> None:
        """Take one optimizer step, at the learning rates for `progress`, and write the change into `model`."""
        d_positions = self._d_offsets / model.surface.spacings_m
        d_outputs = torch.cat([_FIELD_COLOR_SCALE * self._d_colors, _FIELD_DISPLACEMENT_SCALE_M * d_positions], 1)
        self._outputs.backward(d_outputs)
        for group, learning_rate in zip(self.optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate.evaluate(progress)
        self.optimizer.step()
        self.optimizer.zero_grad()
        previous_outputs = self._outputs.detach()
        self.update_outputs()
        changes = self._outputs.detach() - previous_outputs
        model.parameters.colors.detach().add_(changes[:, :3], alpha=_FIELD_COLOR_SCALE)
        model.displaced_positions.add_(changes[:, 3:], alpha=_FIELD_DISPLACEMENT_SCALE_M)
        self._d_colors.zero_()
        self._d_offsets.zero_()


class SkinUpdater:
    """Optimizes a smooth correction of the body model's skin weights, with one value per node and joint.

    Loose clothing needs it: a skirt does not move like the leg under it.
    """

    def __init__(self, model: AvatarModel, learning_rate: LearningRate, device: torch.device) -> None:
        """`model` must be on the CPU."""
        to_splats = model.initial_correctives.to_splats
        joint_count = len(PARENTS)
        delta_count = len(to_splats.node_starts) * joint_count
        # (N, joint slots, neighboring nodes): the index of each (node, joint) pair in the flat table of deltas.
        delta_indices = to_splats.nodes[:, None] * joint_count + model.surface.skin.joints[:, :, None]
        weights = to_splats.weights[:, None].expand_as(delta_indices)
        to_joint_slots = Interpolation.from_weights(delta_indices.flatten(0, 1), weights.flatten(0, 1), delta_count)
        self._to_joint_slots = to_device(to_joint_slots, device)
        self._deltas = torch.zeros(delta_count, 1, device=device, requires_grad=True)
        self._learning_rate = learning_rate
        self.optimizer = torch.optim.AdamW(
            [self._deltas], eps=_SKIN_ADAM_EPSILON, weight_decay=learning_rate.weight_decay, fused=True
        )

    def step(self, model: AvatarModel, progress: float, smoothing_strength: float) -> None:
        """Take one optimizer step from the gradient accumulated in `model`, and write the new weights into it."""
        skin_weights = model.parameters.skin_weights
        self._compute_weights(model).backward(skin_weights.grad)
        self.optimizer.param_groups[0]["lr"] = self._learning_rate.evaluate(progress)
        self.optimizer.step()
        self._deltas.grad = None
        skin_weights.grad = None
        with torch.no_grad():
            smooth_values(self._deltas, model.surface.node_neighbors, _SKIN_SMOOTHING * smoothing_strength)
            skin_weights.copy_(self._compute_weights(model))

    def _compute_weights(self, model: AvatarModel) -> Tensor:
        initial_weights = model.surface.skin.weights
        weights = initial_weights + self._to_joint_slots(self._deltas).view(-1, 4)
        weights = clamp_keeping_gradient(weights, 0, math.inf) + _MIN_SKIN_WEIGHT_FRACTION * initial_weights
        return weights / (weights @ weights.new_ones(4, 4))  # Faster than a sum over an axis of length 4.
