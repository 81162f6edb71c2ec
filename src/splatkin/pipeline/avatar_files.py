"""The files that are written next to an avatar: its preview, and its report or failure report."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from splatkin.avatar import Avatar
from splatkin.io.inputs import check_not_inputs
from splatkin.io.write import check_output_file, write_all_atomically
from splatkin.option_types import PathLike
from splatkin.render import render_preview, to_uint8
from splatkin.render.output import write_png


def get_preview_path(avatar_path: Path) -> Path:
    return avatar_path.with_suffix(".preview.png")


def get_report_path(avatar_path: Path) -> Path:
    return avatar_path.with_suffix(".report.html")


def get_failure_report_path(avatar_path: Path) -> Path:
    return avatar_path.with_suffix(".failed.html")


def get_last_good_path(avatar_path: Path) -> Path:
    return avatar_path.with_suffix(".last-good.avatar")


def make_numbered_paths(output: Path, count: int) -> list[Path]:
    """Return NAME-1.EXT to NAME-`count`.EXT for the `output` NAME.EXT."""
    return [output.with_stem(f"{output.stem}-{number}") for number in range(1, count + 1)]


def check_avatar_output(output: PathLike | None, inputs: Sequence[Path]) -> None:
    """Raise SplatkinError if the avatar `output` or a file that accompanies it is unwritable or is an input."""
    if output is None:
        return
    avatar_path = Path(output)
    check_output_file(avatar_path, inputs, [".avatar"])
    check_output_file(get_preview_path(avatar_path), inputs, [".png"])
    check_output_file(get_report_path(avatar_path), inputs, [".html"])
    check_not_inputs([get_failure_report_path(avatar_path), get_last_good_path(avatar_path)], inputs)


def save_with_preview(avatar: Avatar, path: Path) -> None:
    """Write `avatar` to `path`, and its preview image next to it."""
    write_preview = partial(write_png, frame=to_uint8(render_preview(avatar)))
    write_all_atomically([(path, avatar.save), (get_preview_path(path), write_preview)])


def remove_failure_report(avatar_path: Path) -> None:
    """Remove the failure report that an earlier run wrote for `avatar_path`, if there is one."""
    with suppress(OSError):
        get_failure_report_path(avatar_path).unlink()
