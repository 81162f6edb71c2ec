"""The handlers of `splatkin inset`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import splatkin
from splatkin.option_types import GeneratorKind, PathLike
from splatkin.pipeline.options import (
    InsetBodiesOptions,
    InsetFaceOptions,
    InsetGanOptions,
    InsetMontageOptions,
    InsetProjectOptions,
    InsetRefineOptions,
)
from splatkin.pipeline.signatures import Help

_SIDE_FILES = "with its latents (.safetensors) and a before-and-after sheet (.sheet.png)"


@dataclass(frozen=True)
class CheckpointFlags:
    """One flag for each entry of `InsetGanOptions.generators`."""

    body_generator: Annotated[
        Path | None,
        Help("A StyleGAN2 checkpoint: NVIDIA's .pkl, rosinality's .pt, or .safetensors. By default a demo model."),
    ] = None
    face_generator: Annotated[Path | None, Help("A checkpoint for faces, in the same formats.")] = None
    hand_generator: Annotated[Path | None, Help("A checkpoint for left hands, in the same formats.")] = None
    shoes_generator: Annotated[Path | None, Help("A checkpoint for shoes, in the same formats.")] = None


def run_face(options: InsetFaceOptions) -> str:
    splatkin.inset_face(**vars(options))
    return f"Wrote {options.output}, with a preview"


def run_refine(options: InsetRefineOptions, checkpoints: CheckpointFlags, gan_options: InsetGanOptions) -> str:
    _load_inset_gan(checkpoints, gan_options).refine(**vars(options))
    return f"Wrote {options.output}, {_SIDE_FILES}"


def run_bodies(options: InsetBodiesOptions, checkpoints: CheckpointFlags, gan_options: InsetGanOptions) -> str:
    assert options.output is not None  # The command line requires it.
    _load_inset_gan(checkpoints, gan_options).bodies(**vars(options))
    return f"Wrote {Path(options.output).with_suffix('')}-1.png and on to {options.count}, each {_SIDE_FILES}"


def run_montage(options: InsetMontageOptions, checkpoints: CheckpointFlags, gan_options: InsetGanOptions) -> str:
    _load_inset_gan(checkpoints, gan_options).montage(**vars(options))
    return f"Wrote {options.output}, {_SIDE_FILES}"


def run_project(options: InsetProjectOptions, checkpoints: CheckpointFlags, gan_options: InsetGanOptions) -> str:
    _load_inset_gan(checkpoints, gan_options).project(**vars(options))
    return f"Wrote {options.output}, {_SIDE_FILES}"


def _load_inset_gan(checkpoints: CheckpointFlags, options: InsetGanOptions) -> "splatkin.InsetGAN":
    paths: dict[GeneratorKind, PathLike | None] = {
        "body": checkpoints.body_generator,
        "face": checkpoints.face_generator,
        "hand": checkpoints.hand_generator,
        "shoes": checkpoints.shoes_generator,
    }
    generators = {kind: path for kind, path in paths.items() if path is not None}
    return splatkin.InsetGAN(**vars(replace(options, generators=generators)))
