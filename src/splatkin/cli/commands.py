"""The handlers of the commands that have no subcommands. Each makes one library call and returns the text to print."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

import tyro

import splatkin
from splatkin.cli.json_output import JsonFlag, format_comparison_json, format_scores_json
from splatkin.errors import SplatkinError
from splatkin.pipeline.options import (
    BatchOptions,
    CompareOptions,
    CreateAllOptions,
    CreateOptions,
    EvaluateOptions,
    ExportOptions,
    RenderOptions,
    TrackOptions,
    ViewOptions,
)

PeopleFlag = Annotated[
    Literal["one", "all"],
    tyro.conf.arg(help="all creates an avatar of everyone who stays in view: NAME-1.avatar, NAME-2.avatar and so on."),
]


class PartialFailureError(SplatkinError):
    """An error with a `summary` to print once the progress bars, which would overwrite it, have stopped."""

    def __init__(self, message: str, summary: str) -> None:
        super().__init__(message)
        self.summary = summary


def run_create(options: CreateOptions, people: PeopleFlag = "one") -> str:
    from splatkin.pipeline.avatar_files import get_preview_path, get_report_path, make_numbered_paths  # Slow to import.

    assert options.output is not None  # The command line requires it.
    output_path = Path(options.output)
    if people == "one":
        splatkin.create(**vars(options))
        return f"Wrote {options.output}, {get_preview_path(output_path)} and {get_report_path(output_path)}"
    if options.person is not None:
        raise SplatkinError(
            f"--person {options.person} selects one person and conflicts with --people all. Leave out one of them."
        )
    avatars = splatkin.create_all(**{field.name: getattr(options, field.name) for field in fields(CreateAllOptions)})
    paths = ", ".join(map(str, make_numbered_paths(output_path, len(avatars))))
    return f"Wrote {paths}, each with a preview and a report"


def run_batch(options: BatchOptions) -> str:
    summary = splatkin.create_batch(**vars(options))
    if summary.failed:
        message = f"{len(summary.failed)} of {len(summary.entries)} videos failed. The summary lists the causes."
        raise PartialFailureError(message, str(summary))
    return str(summary)


def run_track(options: TrackOptions) -> str:
    motion = splatkin.track_motion(**vars(options))
    return f"Wrote {options.output}. The person was seen in {int(motion.valid.sum())} of {len(motion)} frames."


def run_render(options: RenderOptions) -> str:
    splatkin.render_avatars(**vars(options))
    return f"Wrote {options.output}"


def run_view(options: ViewOptions) -> str:
    splatkin.view(**vars(options))
    return ""


def run_export(options: ExportOptions) -> str:
    splatkin.export_avatar(**vars(options))
    return f"Wrote {options.output}"


def run_evaluate(options: EvaluateOptions, json: JsonFlag = False) -> str:
    scores = splatkin.evaluate(**vars(options))
    return format_scores_json(scores) if json else str(scores)


def run_compare(options: CompareOptions, json: JsonFlag = False) -> str:
    comparison = splatkin.compare(**vars(options))
    return format_comparison_json(comparison) if json else str(comparison)
