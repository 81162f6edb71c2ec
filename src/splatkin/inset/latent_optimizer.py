"""Optimization of one generator's latents."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkin.inset.generator import Generator, GeneratorOutput
from splatkin.inset.losses import Weights

_ADAM_BETAS = (0.9, 0.99)
_WARMUP_FRACTION = 0.05
_DECAY_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class Source:
    """A generator, with the initial latents, the loss weights and the learning rate of its optimization."""

    generator: Generator
    start: Tensor  # (layers, D): the initial latents
    weights: Weights
    rate: float  # Adam's learning rate, in units of `generator.spread`


class LatentOptimizer:
    """Adam on the latents of `source`, parameterized as a latent that all layers share plus an offset per layer.

    The learning rate schedule spans `total_step_count` steps, over all calls of `optimize_latents`.
    """

    def __init__(self, source: Source, total_step_count: int) -> None:
        self.source = source
        normalized = (source.start.detach() - source.generator.mean_latent) / source.generator.spread
        self._shared = normalized.mean(0).requires_grad_()
        self._offsets = (normalized - normalized.mean(0)).requires_grad_()
        self._optimizer = torch.optim.Adam([self._shared, self._offsets], source.rate, betas=_ADAM_BETAS)
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: _compute_lr_scale((step + 1) / (total_step_count + 1))
        )

    @torch.no_grad()
    def generate_output(self) -> GeneratorOutput:
        """Return the current latents and their image."""
        latents = self._compute_latents()
        return GeneratorOutput(latents, self.source.generator(latents))

    def optimize_latents(self, compute_loss: Callable[[Tensor], Tensor], step_count: int) -> GeneratorOutput:
        """Take `step_count` steps on `compute_loss` of the generated image plus the latent regularizers."""
        weights = self.source.weights
        for _ in range(step_count):
            with torch.enable_grad():
                loss = compute_loss(self.source.generator(self._compute_latents()))
                mean_penalty = weights.to_mean * self._shared.square().mean()
                offset_penalty = weights.offsets * self._offsets.square().mean()
                loss += mean_penalty + offset_penalty
                self._shared.grad, self._offsets.grad = torch.autograd.grad(loss, [self._shared, self._offsets])
            self._optimizer.step()
            self._scheduler.step()
        return self.generate_output()

    def _compute_latents(self) -> Tensor:
        generator = self.source.generator
        return generator.mean_latent + generator.spread * (self._shared + self._offsets)


def _compute_lr_scale(progress: float) -> float:
    """Warm up linearly, hold, and decay along a cosine, as `progress` goes from 0 to 1."""
    warmup = min(1, progress / _WARMUP_FRACTION)
    decay = 0.5 - 0.5 * math.cos(math.pi * min(1, (1 - progress) / _DECAY_FRACTION))
    return warmup * decay
