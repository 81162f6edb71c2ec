"""The `create` command: footage to avatars, each with a preview and a report."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from splatkin.avatar import Avatar
from splatkin.body import load_body
from splatkin.capture import Capture, open_capture
from splatkin.capture.people import resolve_person_index
from splatkin.errors import SplatkinError
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.io.write import write_all_atomically
from splatkin.perception import Selection, pair_cameras
from splatkin.pipeline.avatar_files import (
    check_avatar_output,
    get_failure_report_path,
    get_last_good_path,
    get_preview_path,
    get_report_path,
    make_numbered_paths,
    remove_failure_report,
)
from splatkin.pipeline.models import load_models
from splatkin.pipeline.options import CreateAllOptions, CreateOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.pipeline.stages import reconstruct_avatars
from splatkin.progress import log_message
from splatkin.render import render_preview, to_uint8
from splatkin.render.output import write_png
from splatkin.report import Diagnostics, diagnose_avatar, render_report
from splatkin.splat.device import choose_device
from splatkin.track import SceneTrack
from splatkin.train import DivergedError, TrainingSet
from splatkin.train.settings import resolve_settings
from splatkin.train.validation import iter_posed_mattes, validate_avatar

type _Writer = tuple[Path, Callable[[Path], object]]


@expand_options(CreateOptions)
def create(options: CreateOptions) -> Avatar:
    """Create an avatar of one person, and return it on the CPU.

    After an interruption, the same call resumes. A failed fit raises SplatkinError.
    """
    return _create_avatars(options, options.person)[0]


@expand_options(CreateAllOptions)
def create_all(options: CreateAllOptions) -> list[Avatar]:
    """As `create`, for everyone who stays in view, the most prominent first. NAME.avatar becomes NAME-1.avatar, ..."""
    avatars = _create_avatars(options, "all")
    if options.output is not None:
        stale_path = make_numbered_paths(Path(options.output), len(avatars) + 1)[-1]
        if stale_path.exists():
            warnings.warn(f"{stale_path} is from an earlier run: this one found {len(avatars)}.", stacklevel=3)
    return avatars


def _create_avatars(options: CreateAllOptions, person: int | Literal["all"] | None) -> list[Avatar]:
    settings = resolve_settings(options.quality, options.seed)
    device = choose_device(options.device)
    capture = open_capture(Path(options.footage), options.split).trim(options.start, options.end)
    # All listed people are trained even if one is requested, or that one would have holes where others occlude them.
    person_index = resolve_person_index(capture, person) if capture.primary.people and person != "all" else 0
    if person == "all" and not capture.primary.people:  # Its masks and poses would be of one person, or of all at once.
        capture = capture.map_streams(lambda stream: replace(stream, has_masks=False, motion=None))
    check_avatar_output(options.output, capture.primary.files)
    body = None if options.body is None else load_body(options.body)
    models = options.models or load_models()
    capture = pair_cameras(capture, models.detector)
    cache = _open_cache(capture, options, settings, device, person)

    def plan_outputs(person_count: int) -> dict[int, Path | None]:
        """Map the index of each requested person to their output path."""
        if options.output is None:
            return dict.fromkeys(range(person_count) if person == "all" else [person_index])
        if person != "all":
            return {person_index: Path(options.output)}
        paths = make_numbered_paths(Path(options.output), person_count)
        for path in paths:
            check_avatar_output(path, capture.primary.files)
        return dict(enumerate(paths))

    selection = Selection(person, settings.tracked_frames)
    try:
        scene, datasets, results = reconstruct_avatars(capture, selection, body, models, settings, device, cache)
    except DivergedError as error:
        raise _save_last_good(error, plan_outputs(len(error.last_good))) from error

    outputs = plan_outputs(len(results))
    diagnostics = {
        index: diagnose_avatar(results[index], datasets[index], scene.people[index], scene, settings)
        for index in outputs
    }
    for index in outputs:
        for issue in diagnostics[index].issues:
            log_message(f"Person {index + 1}: {issue.message}" if len(outputs) > 1 else issue.message)
    write_all_atomically(
        writer
        for index, path in outputs.items()
        if path
        for writer in _iter_writers(path, results[index].avatar, datasets[index], diagnostics[index], scene, device)
    )
    cache.clear()
    _check_failures([(diagnostics[index], path) for index, path in outputs.items()])
    return [results[index].avatar for index in outputs]


def _open_cache(capture: Capture, options: CreateAllOptions, *values: object) -> StageCache:
    if options.models:  # The cache key cannot identify a caller's models.
        return NO_CACHE
    input_files = [*capture.primary.files, *([] if options.body is None else [Path(options.body)])]
    return StageCache.from_inputs(
        input_files, capture.primary.names, options.split, options.start, options.end, *values
    )


def _save_last_good(error: DivergedError, outputs: dict[int, Path | None]) -> DivergedError:
    """Save the last finite state of each avatar beside its output, and return `error` with a remedy."""
    paths = write_all_atomically(
        (get_last_good_path(path), error.last_good[index].save) for index, path in outputs.items() if path
    )
    location = f" The last good state is in {', '.join(map(str, sorted(paths)))}." if paths else ""
    return DivergedError(f"{error}{location} Check the given camera and poses, or try another --seed.", error.last_good)


def _iter_writers(
    path: Path, avatar: Avatar, dataset: TrainingSet, diagnostics: Diagnostics, scene: SceneTrack, device: torch.device
) -> Iterator[_Writer]:
    """A failed fit writes only its failure report, so an earlier avatar at `path` keeps its own files."""
    preview = to_uint8(render_preview(avatar))
    examples = iter_posed_mattes(avatar, dataset.examples, scene)
    validation = validate_avatar(avatar, dataset.validation, scene, device)
    html = render_report(diagnostics, dataset.examples[0].stream, avatar.skeleton, preview, examples, validation)
    write_report = partial(Path.write_bytes, data=html.encode(errors="replace"))
    if diagnostics.failure:
        yield get_failure_report_path(path), write_report
    else:
        yield get_report_path(path), write_report
        yield path, avatar.save
        yield get_preview_path(path), partial(write_png, frame=preview)


def _check_failures(outcomes: Sequence[tuple[Diagnostics, Path | None]]) -> None:
    """Remove the outdated failure report of each avatar that succeeded, and raise for the first that failed."""
    for diagnostics, path in outcomes:
        if path and not diagnostics.failure:
            remove_failure_report(path)
    for diagnostics, path in outcomes:
        if failure := diagnostics.failure:
            reference = f" See {get_failure_report_path(path)}." if path else ""
            raise SplatkinError(f"{failure.message} {failure.hint}{reference}")
