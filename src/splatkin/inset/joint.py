"""Alternating optimization of the latents of a canvas and its insets, until the insets paste in without a seam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from splatkin.inset.generator import GeneratorOutput
from splatkin.inset.latent_optimizer import LatentOptimizer, Source
from splatkin.inset.losses import Weights, compute_consistency_loss, compute_masked_loss
from splatkin.inset.regions import Region
from splatkin.metrics.lpips import LPIPS
from splatkin.progress import track_progress

RegionLocator = Callable[[Tensor, Tensor], Region | None]
"""Maps the images of the canvas and of an inset to the inset's region, or to None if the part is not detected."""


@dataclass(frozen=True, eq=False)
class Inset:
    source: Source
    region: Region
    locate: RegionLocator | None = None  # Updates the region as the canvas changes.


@dataclass(frozen=True, eq=False)
class Composite:
    """A generated canvas, and the generated insets with their regions."""

    canvas: GeneratorOutput
    insets: list[GeneratorOutput]
    regions: list[Region]

    def render_image(self) -> Tensor:
        """Return the canvas with every inset pasted in: (H, W, 3), 0 to 1."""
        image = self.canvas.image
        for region, inset in zip(self.regions, self.insets, strict=True):
            image = region.composite_inset(image, inset.image)
        return image.clamp(0, 1)


def fit_insets(
    canvas: Source | Tensor, insets: Sequence[Inset], metric: LPIPS, round_count: int = 4, steps_per_round: int = 40
) -> Composite:
    """Optimize `canvas` and `insets` alternately. If `canvas` is an image, it stays fixed.

    Each round updates the canvas and then the insets, except that the first updates only the insets. Regions are
    located again only in the first half of the rounds, so that the remaining rounds converge on the final borders.
    """
    inset_optimizers = [LatentOptimizer(inset.source, round_count * steps_per_round) for inset in insets]
    if isinstance(canvas, Source):
        canvas_optimizer = LatentOptimizer(canvas, (round_count - 1) * steps_per_round)
        initial_canvas = canvas_optimizer.generate_output()
    else:
        canvas_optimizer = None
        initial_canvas = GeneratorOutput(torch.zeros(0, 0), torch.as_tensor(canvas))
    initial_insets = [optimizer.generate_output() for optimizer in inset_optimizers]

    canvas_output = initial_canvas
    inset_outputs = list(initial_insets)
    regions = [inset.region for inset in insets]
    for round_index in track_progress(range(round_count), "Matching the insets"):
        if canvas_optimizer is not None and round_index > 0:
            compute_canvas_loss = partial(
                _compute_canvas_loss,
                initial_canvas=initial_canvas.image,
                insets=[output.image for output in inset_outputs],
                regions=regions,
                weights=canvas_optimizer.source.weights,
                metric=metric,
            )
            canvas_output = canvas_optimizer.optimize_latents(compute_canvas_loss, steps_per_round)
            for index, inset in enumerate(insets):
                if inset.locate and round_index <= round_count // 2:
                    detected = inset.locate(canvas_output.image, inset_outputs[index].image)
                    if detected is not None and _is_plausible_update(detected, regions[index]):
                        regions[index] = detected
        for index, optimizer in enumerate(inset_optimizers):
            compute_inset_loss = partial(
                _compute_inset_loss,
                initial_patch=regions[index].resize_to_window(initial_insets[index].image),
                canvas=canvas_output.image,
                region=regions[index],
                weights=optimizer.source.weights,
                metric=metric,
            )
            inset_outputs[index] = optimizer.optimize_latents(compute_inset_loss, steps_per_round)
    return Composite(canvas_output, inset_outputs, regions)


def _compute_canvas_loss(
    canvas: Tensor,
    initial_canvas: Tensor,
    insets: Sequence[Tensor],
    regions: Sequence[Region],
    weights: Weights,
    metric: LPIPS,
) -> Tensor:
    outside_mask = ~torch.stack([region.mask for region in regions]).any(0)
    loss = compute_masked_loss(canvas, initial_canvas, outside_mask, weights.keep, metric)
    for inset, region in zip(insets, regions, strict=True):
        loss = loss + compute_consistency_loss(canvas, inset, region, weights, metric)
    return loss


def _compute_inset_loss(
    inset: Tensor, initial_patch: Tensor, canvas: Tensor, region: Region, weights: Weights, metric: LPIPS
) -> Tensor:
    consistency_loss = compute_consistency_loss(canvas, inset, region, weights, metric)
    patch = region.resize_to_window(inset)
    return consistency_loss + compute_masked_loss(patch, initial_patch, region.interior_mask, weights.keep, metric)


def _is_plausible_update(detected: Region, previous: Region) -> bool:
    """Require an IoU of at least 1/3. A part does not move farther in one round, so less is a detector error."""
    intersection = (detected.mask & previous.mask).sum()
    union = (detected.mask | previous.mask).sum()
    return bool(3 * intersection >= union)
