"""The InsetGAN commands: from seeds, latent files and photos to images, latents and before-and-after sheets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from splatkin import inset
from splatkin.compute.devices import to_device
from splatkin.errors import SplatkinError
from splatkin.inset import InsetGANSettings, load_generator
from splatkin.inset.generator import GeneratorOutput
from splatkin.inset.latents_file import encode_latents, read_latents
from splatkin.inset.parts import PartLocator, PartName
from splatkin.inset.projection import align_to_generator, project_image
from splatkin.inset.sheet import build_sheet
from splatkin.inset.tasks import TaskInput, TaskResult, fit_parts
from splatkin.io.images import read_image
from splatkin.io.write import check_output_file, write_all_atomically
from splatkin.metrics.lpips import LPIPS
from splatkin.option_types import GeneratorKind, InsetPart, InsetShape, PathLike, ProjectionKind
from splatkin.pipeline.avatar_files import make_numbered_paths
from splatkin.pipeline.models import load_models
from splatkin.pipeline.options import (
    InsetBodiesOptions,
    InsetGanOptions,
    InsetMontageOptions,
    InsetProjectOptions,
    InsetRefineOptions,
)
from splatkin.pipeline.signatures import SeedOrPath, expand_method_options
from splatkin.render import to_uint8
from splatkin.render.output import write_png
from splatkin.splat.device import choose_device

_DEMONSTRATION_DIRECTORY = Path(inset.__file__).with_name("demonstration")
_PARTS_BY_GROUP: dict[InsetPart, tuple[GeneratorKind, tuple[PartName, ...]]] = {
    "face": ("face", ("face",)),
    "hands": ("hand", ("left_hand", "right_hand")),
    "shoes": ("shoes", ("shoes",)),
}
_MAX_BODY_COUNT = 100


@dataclass(frozen=True, eq=False)
class InsetGANResult:
    picture: Tensor  # (H, W, 3), 0 to 1
    latents: dict[str, Tensor]  # (layers, D) for "body", "face" and so on
    sheet: Tensor  # (h, w, 3): the before-and-after comparison


class InsetGAN:
    """InsetGAN's tasks. Each can write its image to `output`, NAME.png, with NAME.safetensors and NAME.sheet.png."""

    @expand_method_options(InsetGanOptions)
    def __init__(self, options: InsetGanOptions) -> None:
        """Load the generators."""
        custom_paths = {kind: Path(path) for kind, path in (options.generators or {}).items()}
        _check_choices("generators", custom_paths, get_args(GeneratorKind))
        _check_choices("region", [options.region], get_args(InsetShape))
        if not 0 <= options.truncation <= 2:
            raise SplatkinError(f"truncation must be from 0 to 2, got {options.truncation}.")
        default_paths = {kind: _DEMONSTRATION_DIRECTORY / f"{kind}.safetensors" for kind in get_args(GeneratorKind)}
        self._generator_paths = default_paths | custom_paths
        self._truncation = options.truncation
        self._region_shape = options.region
        self._settings = options.settings or InsetGANSettings()
        torch_device = choose_device(options.device, needs_rasterizer=False)
        self.generators = {
            kind: to_device(load_generator(path), torch_device) for kind, path in self._generator_paths.items()
        }

    @expand_method_options(InsetRefineOptions)
    def refine(self, options: InsetRefineOptions) -> InsetGANResult:
        """Replace the `parts` of `body` with images from their dedicated generators."""
        if not options.parts:
            raise SplatkinError(f"parts must not be empty. Choose from {', '.join(get_args(InsetPart))}.")
        _check_choices("parts", options.parts, get_args(InsetPart))
        output_paths = self._resolve_output_paths(options.output)
        part_inputs: dict[PartName, TaskInput] = {}
        for group in options.parts:
            kind, part_names = _PARTS_BY_GROUP[group]
            for name in part_names:
                part_inputs[name] = TaskInput.from_mean_latent(self.generators[kind], name)
        task_result = self.fit_parts(self.load_input("body", options.body), part_inputs)
        result = _build_result(task_result, task_result.before.canvas.image)
        _write_results([result], output_paths)
        return result

    @expand_method_options(InsetBodiesOptions)
    def bodies(self, options: InsetBodiesOptions) -> list[InsetGANResult]:
        """Generate `count` bodies for `face`, from consecutive seeds."""
        if not 1 <= options.count <= _MAX_BODY_COUNT:
            raise SplatkinError(f"count must be from 1 to {_MAX_BODY_COUNT}, got {options.count}.")
        output_paths = self._resolve_output_paths(options.output, options.count)
        face_input = self.load_input("face", options.face)
        results = []
        for index in range(options.count):
            body_input = self.load_input("body", options.seed + index, is_preserved=False)
            task_result = self.fit_parts(body_input, {"face": face_input})
            results.append(_build_result(task_result, task_result.before.render_image()))
        _write_results(results, output_paths)
        return results

    @expand_method_options(InsetMontageOptions)
    def montage(self, options: InsetMontageOptions) -> InsetGANResult:
        """Put `face` on `body`, and change both as little as is needed to hide the seam."""
        output_paths = self._resolve_output_paths(options.output)
        body_input = self.load_input("body", options.body)
        face_input = self.load_input("face", options.face)
        task_result = self.fit_parts(body_input, {"face": face_input})
        result = _build_result(task_result, task_result.before.render_image())
        _write_results([result], output_paths)
        return result

    @expand_method_options(InsetProjectOptions)
    def project(self, options: InsetProjectOptions) -> InsetGANResult:
        """Find the image of the generator `into` that is closest to the face or the body in `photo`."""
        _check_choices("into", [options.into], get_args(ProjectionKind))
        output_paths = self._resolve_output_paths(options.output)
        target, projection = self._project_photo(Path(options.photo), options.into)
        sheet = build_sheet(target, projection.image)
        result = InsetGANResult(projection.image.clamp(0, 1), {options.into: projection.latents}, sheet)
        _write_results([result], output_paths)
        return result

    def load_input(self, kind: GeneratorKind, source: SeedOrPath, is_preserved: bool = True) -> TaskInput:
        """Sample, read or project the latents that `source` specifies for the generator `kind`."""
        generator = self.generators[kind]
        if isinstance(source, int):
            if not 0 <= source < 2**63:
                raise SplatkinError(f"A seed must be from 0 to 2**63 - 1, got {source}. Give one such as 7.")
            latents = generator.expand_latent(generator.sample(source, self._truncation))
        elif Path(source).suffix.lower() == ".safetensors":
            latents = read_latents(Path(source), kind, generator)
        else:
            _, projection = self._project_photo(Path(source), kind)
            latents = projection.latents
        return TaskInput(generator, latents, is_preserved)

    def fit_parts(self, body: TaskInput, parts: Mapping[PartName, TaskInput]) -> TaskResult:
        """Optimize `body` and `parts` jointly, with this instance's region shape and settings."""
        return fit_parts(body, parts, self._region_shape, self._locator, self._metric, self._settings.steps_per_round)

    @cached_property
    def _locator(self) -> PartLocator:
        return PartLocator(load_models().detector)

    @cached_property
    def _metric(self) -> LPIPS:
        return LPIPS()

    def _project_photo(self, path: Path, kind: GeneratorKind) -> tuple[Tensor, GeneratorOutput]:
        """Return the aligned photo and its projection."""
        generator = self.generators[kind]
        photo = torch.from_numpy(read_image(path))
        target, mask = align_to_generator(
            photo, generator, kind, self._locator, photo_name=str(path), generator_name=str(self._generator_paths[kind])
        )
        return target, project_image(target, mask, generator, self._metric, self._settings.projection_steps_per_phase)

    def _resolve_output_paths(self, output: PathLike | None, count: int | None = None) -> list[Path]:
        """Return the image paths for `output`, numbered if `count` is given, and check every file to be written."""
        if output is None:
            return []
        input_paths = list(self._generator_paths.values())
        image_paths = [Path(output)] if count is None else make_numbered_paths(Path(output), count)
        for image_path in image_paths:
            latents_path, sheet_path = _get_sidecar_paths(image_path)
            check_output_file(image_path, input_paths, [".png"])
            check_output_file(latents_path, input_paths, [".safetensors"])
            check_output_file(sheet_path, input_paths, [".png"])
        return image_paths


def _check_choices(parameter: str, values: Iterable[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise SplatkinError(f"{value!r} is not a valid choice for {parameter}. Choose from {', '.join(choices)}.")


def _build_result(task_result: TaskResult, before_image: Tensor) -> InsetGANResult:
    image = task_result.after.render_image()
    sheet = build_sheet(before_image, image, task_result.after.regions)
    return InsetGANResult(image, task_result.collect_latents(), sheet)


def _get_sidecar_paths(image_path: Path) -> tuple[Path, Path]:
    """Return the paths of the latents and of the sheet that accompany `image_path`."""
    return image_path.with_suffix(".safetensors"), image_path.with_suffix(".sheet.png")


def _write_results(results: Sequence[InsetGANResult], image_paths: Sequence[Path]) -> None:
    """Write the three files of each result, or nothing if `image_paths` is empty."""
    for result, image_path in zip(results, image_paths, strict=False):
        latents_path, sheet_path = _get_sidecar_paths(image_path)
        write_all_atomically(
            [
                (image_path, partial(write_png, frame=to_uint8(result.picture))),
                (latents_path, partial(Path.write_bytes, data=encode_latents(result.latents))),
                (sheet_path, partial(write_png, frame=to_uint8(result.sheet))),
            ]
        )
