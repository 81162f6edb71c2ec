"""The tasks of the InsetGAN paper, which differ in the images that they preserve."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from splatkin.errors import SplatkinError
from splatkin.inset.generator import Generator, GeneratorOutput, MirroredGenerator
from splatkin.inset.joint import Composite, Inset, fit_insets
from splatkin.inset.latent_optimizer import Source
from splatkin.inset.losses import Term, Weights
from splatkin.inset.parts import PartLocator, PartName
from splatkin.inset.stylegan import StyleGAN2
from splatkin.metrics.lpips import LPIPS
from splatkin.option_types import InsetShape

_BODY_WEIGHTS = Weights(coarse=Term(l1=0.5, lpips=0.02), border=Term(l1=1), to_mean=0.002, offsets=0.2)
_PART_WEIGHTS = Weights(coarse=Term(l1=0.5, lpips=0.02), border=Term(l1=3, lpips=0.3), to_mean=0.001, offsets=0.005)
_PRESERVED_BODY_WEIGHTS = replace(_BODY_WEIGHTS, keep=Term(l1=3))
_PRESERVED_PART_WEIGHTS = replace(_PART_WEIGHTS, keep=Term(l1=3, lpips=0.5))
_BODY_LEARNING_RATE = 0.05
_PART_LEARNING_RATE = 0.11


@dataclass(frozen=True, eq=False)
class TaskInput:
    """The body or one part, as it enters a task."""

    generator: Generator
    latents: Tensor  # (layers, D)
    is_preserved: bool  # If true, the result must resemble the image of `latents`. If not, they only initialize it.

    @staticmethod
    def from_mean_latent(generator: StyleGAN2, part: PartName) -> "TaskInput":
        """Return an unconstrained `part`. The hand generator draws left hands, so it is mirrored for the right one."""
        return TaskInput(
            MirroredGenerator(generator) if part == "right_hand" else generator,
            generator.expand_latent(generator.mean_latent),
            is_preserved=False,
        )

    def generate_output(self) -> GeneratorOutput:
        return GeneratorOutput(self.latents, self.generator(self.latents))


@dataclass(frozen=True, eq=False)
class TaskResult:
    part_names: list[PartName]  # In the order of the insets.
    before: Composite  # The initial images, without optimization.
    after: Composite

    def collect_latents(self) -> dict[str, Tensor]:
        """Return the optimized latents of "body" and of each part, by name."""
        latents = {"body": self.after.canvas.latents}
        for name, inset in zip(self.part_names, self.after.insets, strict=True):
            latents[name] = inset.latents
        return latents


def fit_parts(
    body: TaskInput,
    parts: Mapping[PartName, TaskInput],
    region_shape: InsetShape,
    locator: PartLocator,
    metric: LPIPS,
    steps_per_round: int,
) -> TaskResult:
    """Locate each of `parts` on `body`, and optimize them jointly.

    Preserving the body refines its parts, preserving a face generates a body for it, and preserving both is a montage.
    """
    initial_canvas = body.generate_output()
    initial_insets = [part.generate_output() for part in parts.values()]
    insets = []
    for (name, part), initial_inset in zip(parts.items(), initial_insets, strict=True):
        locate_region = partial(locator.locate_region, name, region_shape)
        region = locate_region(initial_canvas.image, initial_inset.image)
        if region is None:
            raise SplatkinError(
                f"Could not locate the {name.replace('_', ' ')}. The body generator must draw one whole person, and "
                "the face generator a close-up. Check that they are not swapped, or try another seed or a lower "
                "truncation."
            )
        part_weights = _PRESERVED_PART_WEIGHTS if part.is_preserved else _PART_WEIGHTS
        source = Source(part.generator, part.latents, part_weights, _PART_LEARNING_RATE)
        insets.append(Inset(source, region, locate_region))
    body_weights = _PRESERVED_BODY_WEIGHTS if body.is_preserved else _BODY_WEIGHTS
    canvas = Source(body.generator, body.latents, body_weights, _BODY_LEARNING_RATE)
    before = Composite(initial_canvas, initial_insets, [inset.region for inset in insets])
    after = fit_insets(canvas, insets, metric, steps_per_round=steps_per_round)
    return TaskResult(list(parts), before, after)
