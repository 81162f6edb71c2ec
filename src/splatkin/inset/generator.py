"""The interface that InsetGAN requires of an image generator."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Generator(Protocol):
    @property
    def mean_latent(self) -> Tensor:
        """The (D,) mean of the latent distribution."""

    @property
    def spread(self) -> float:
        """The RMS deviation of a latent's values from `mean_latent`: the unit of learning rates and regularizers."""

    def __call__(self, latents: Tensor) -> Tensor:
        """Map (layers, D) `latents` differentiably to an (H, W, 3) image with values of about 0 to 1."""


@dataclass(frozen=True, eq=False)
class GeneratorOutput:
    """An image and the latents that generate it."""

    latents: Tensor  # (layers, D)
    image: Tensor  # (H, W, 3)


@dataclass(frozen=True, eq=False)
class MirroredGenerator:
    """Flips the images of `generator` horizontally, so that a generator of left hands gives right hands."""

    generator: Generator

    @property
    def mean_latent(self) -> Tensor:
        return self.generator.mean_latent

    @property
    def spread(self) -> float:
        return self.generator.spread

    def __call__(self, latents: Tensor) -> Tensor:
        return self.generator(latents).flip(1)
