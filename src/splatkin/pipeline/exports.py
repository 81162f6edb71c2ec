"""The `export` and `view` commands."""

import sys
import time
import webbrowser
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from splatkin.avatar import Avatar
from splatkin.export.formats import FILE_SUFFIXES, FORMATS, SEQUENCE_PATTERN, ExportData, Feature, encode_page
from splatkin.export.page import Clip
from splatkin.export.server import serve_page
from splatkin.io.read import to_path_list
from splatkin.io.write import resolve_output_suffix
from splatkin.motion.files import BUILT_IN_DIRECTORY, BUILT_IN_MOTIONS
from splatkin.pipeline.motions import (
    TRAINING_MOTION_NAME,
    MotionSource,
    check_fps,
    check_frame,
    list_avatar_paths,
    open_motion,
)
from splatkin.pipeline.options import ExportOptions, ViewOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.render.sequence import has_shared_capture, make_standing_motion, retarget_motions

_BUILT_IN_MOTION_CREDIT = "Built-in motions: CMU Graphics Lab"


@expand_options(ExportOptions)
def export_avatar(options: ExportOptions) -> None:
    """Export an avatar, standing on the ground, in the format that the suffix of `output` selects."""
    check_fps(options.fps)
    avatar_paths = list_avatar_paths(options.avatars)
    sources = _open_motions(options)
    input_files = [file for source in sources for file in source.files]
    export_format = FORMATS[resolve_output_suffix(options.output, input_files, FILE_SUFFIXES, SEQUENCE_PATTERN)]
    is_requested = {
        Feature.MULTIPLE_AVATARS: len(avatar_paths) > 1,
        Feature.MULTIPLE_MOTIONS: len(sources) > 1,
        Feature.FRAME: options.frame is not None,
        Feature.MESH: options.mesh,
        Feature.FLAT_COLORS: options.flat_colors,
        Feature.PLY_AXES: options.ply_axes,
    }
    export_format.check_features(feature for feature in is_requested if is_requested[feature])
    frame = 0 if options.frame is None and sources else options.frame

    avatars = [Avatar.load(path) for path in avatar_paths]
    if export_format.has_clip_menu:
        sources = _build_clip_menu(avatars, sources, options.motion_fps)
    elif not sources:
        sources = [open_motion(TRAINING_MOTION_NAME, options.motion_fps)]
    data = _build_export_data(avatar_paths, avatars, sources, options.fps)
    check_frame(frame or 0, len(data.clips[0].motions[0]))
    data = replace(
        data, frame=frame, mesh=options.mesh, view_dependent=not options.flat_colors, ply_axes=options.ply_axes
    )
    export_format.write(Path(options.output), data)


@expand_options(ViewOptions)
def view(options: ViewOptions) -> None:
    """Open the avatar's web page in a browser, and serve it on the loopback interface until interrupted."""
    sources = _open_motions(options)
    avatar_paths = list_avatar_paths(options.avatars)
    page = _build_player_page(avatar_paths, sources, options.motion_fps)
    with serve_page(page, options.port) as url, suppress(KeyboardInterrupt):
        print(f"Showing {url} until Ctrl+C.", file=sys.stderr, flush=True)
        webbrowser.open(url)
        while True:
            time.sleep(3600)


def _open_motions(options: ExportOptions | ViewOptions) -> list[MotionSource]:
    names = [] if options.motion is None else to_path_list(options.motion)
    return [open_motion(name, options.motion_fps, options.joint_map) for name in names]


def _build_player_page(avatar_paths: list[Path], sources: list[MotionSource], motion_fps: float | None) -> bytes:
    avatars = [Avatar.load(path) for path in avatar_paths]
    sources = _build_clip_menu(avatars, sources, motion_fps)
    return encode_page(_build_export_data(avatar_paths, avatars, sources, fps=None))


def _build_clip_menu(
    avatars: list[Avatar], sources: list[MotionSource], motion_fps: float | None
) -> list[MotionSource]:
    """Return `sources`, or the built-in and training motions if it is empty, followed by a standing pose."""
    if not sources:
        training_names = [TRAINING_MOTION_NAME] if has_shared_capture(avatars) else []
        names = [*BUILT_IN_MOTIONS, *training_names] if len(avatars) == 1 else [*training_names, *BUILT_IN_MOTIONS]
        sources = [open_motion(name, motion_fps) for name in names]
    return [*sources, MotionSource("standing", make_standing_motion(avatars[0]), [], None)]


def _build_export_data(
    avatar_paths: list[Path], avatars: list[Avatar], sources: list[MotionSource], fps: float | None
) -> ExportData:
    """Build one clip per entry of `sources`, resampled to `fps` if given, and retargeted to `avatars`."""
    clips: list[Clip] = []
    for source in sources:
        label = source.label.encode(errors="replace").decode()  # A file name may contain undecodable bytes.
        name = _make_unique_name(label, {clip.name for clip in clips})
        motions = source.load_motions(avatars)
        retargeted = retarget_motions(avatars, [motion.resampled(fps or motion.fps) for motion in motions])
        is_replay = [any(map(avatar.is_training_motion, motions)) for avatar in avatars]
        clips.append(Clip(name, retargeted, is_replay))
    title = ", ".join(path.stem for path in avatar_paths)
    has_built_in_motion = any(file.parent == BUILT_IN_DIRECTORY for source in sources for file in source.files)
    return ExportData(avatars, clips, title, _BUILT_IN_MOTION_CREDIT if has_built_in_motion else "")


def _make_unique_name(label: str, used_names: Collection[str]) -> str:
    candidates = chain([label], (f"{label} {number}" for number in count(2)))
    return next(name for name in candidates if name not in used_names)
