"""The table of export formats. To add a format, write a function of a path and an `ExportData`, and add a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

from splatkin.avatar import Avatar
from splatkin.avatar.model import PosedSplats
from splatkin.errors import SplatkinError
from splatkin.export.glb import write_mesh_glb, write_splat_glb
from splatkin.export.page import Clip, build_page
from splatkin.export.splat_files import write_ply, write_spz
from splatkin.io.write import make_numbered_pattern, write_atomically, write_numbered_files
from splatkin.motion.bvh import write_bvh
from splatkin.progress import track_progress

_SEQUENCE_STEM = "pose"
SEQUENCE_PATTERN = make_numbered_pattern(_SEQUENCE_STEM, ".ply")


class Feature(Enum):
    """An option that only some formats accept. The value begins the error message for the other formats."""

    MULTIPLE_AVATARS = "Several avatars go"
    MULTIPLE_MOTIONS = "Several motions go"
    FRAME = "--frame goes"
    MESH = "--mesh goes"
    FLAT_COLORS = "--flat-colors goes"
    PLY_AXES = "--ply-axes goes"


@dataclass(frozen=True, eq=False)
class ExportData:
    """The input of every format's writer."""

    avatars: list[Avatar]
    clips: list[Clip]  # At least one.
    title: str
    credit: str  # The attribution for the motions, or "".
    frame: int | None = None  # For single-pose formats: an index into the first clip, or None for the rest pose.
    mesh: bool = False
    view_dependent: bool = True
    ply_axes: bool = False


@dataclass(frozen=True)
class ExportFormat:
    suffix: str  # In lower case, or "" for a directory.
    features: set[Feature]
    write: Callable[[Path, ExportData], None]  # Must replace the output atomically.
    has_clip_menu: bool = False  # Whether the output is a player, which gets a standing clip and default motions.

    def check_features(self, requested_features: Iterable[Feature]) -> None:
        """Raise for the first of `requested_features` that this format does not accept."""
        for feature in requested_features:
            if feature not in self.features:
                suffixes = " or ".join(suffix for suffix in FILE_SUFFIXES if feature in FORMATS[suffix].features)
                raise SplatkinError(
                    f"{feature.value} only with {suffixes}, but the output is {self.suffix or 'a directory'}. "
                    "Omit that, or change -o."
                )


def encode_page(data: ExportData) -> bytes:
    """Return the web page for `data` as UTF-8. Undecodable bytes from file names become question marks."""
    return build_page(data.avatars, data.title, data.clips, data.credit).encode(errors="replace")


def _export_html(path: Path, data: ExportData) -> None:
    page = encode_page(data)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(page)


def _export_ply(path: Path, data: ExportData) -> None:
    with write_atomically(path) as temporary_path:
        write_ply(temporary_path, _pose_avatar(data, data.frame), data.view_dependent)


def _export_spz(path: Path, data: ExportData) -> None:
    with write_atomically(path) as temporary_path:
        write_spz(temporary_path, _pose_avatar(data, data.frame), data.view_dependent, data.ply_axes)


def _export_glb(path: Path, data: ExportData) -> None:
    [avatar] = data.avatars
    motions = {clip.name: clip.motions[0] for clip in data.clips}
    with write_atomically(path) as temporary_path:
        if data.mesh:
            # Imported here because their dependencies are slow to import.
            from splatkin.export.mesh.surface import extract_surface
            from splatkin.export.mesh.texture import bake_texture

            write_mesh_glb(temporary_path, bake_texture(extract_surface(avatar)), avatar.skeleton, motions)
        else:
            write_splat_glb(temporary_path, avatar, motions, data.view_dependent)


def _export_bvh(path: Path, data: ExportData) -> None:
    [avatar] = data.avatars
    [motion] = data.clips[0].motions
    with write_atomically(path) as temporary_path:
        write_bvh(temporary_path, avatar.skeleton, motion.poses, motion.fps)


def _export_ply_sequence(directory: Path, data: ExportData) -> None:
    def write_frame(frame: int, temporary_path: Path) -> None:
        write_ply(temporary_path, _pose_avatar(data, frame), data.view_dependent)

    [motion] = data.clips[0].motions
    writers = (partial(write_frame, frame) for frame in track_progress(range(len(motion)), "Exporting"))
    write_numbered_files(directory, _SEQUENCE_STEM, ".ply", writers)


def _pose_avatar(data: ExportData, frame: int | None) -> PosedSplats:
    """Pose the only avatar of `data` at `frame` of the first clip, or in the rest pose if `frame` is None."""
    [avatar] = data.avatars
    if frame is None:
        return avatar.pose()
    clip = data.clips[0]
    [motion] = clip.motions
    normalized_time = frame / max(len(motion) - 1, 1) if clip.is_replay[0] else None
    return avatar.pose(motion[frame], normalized_time)


FORMATS = {
    export_format.suffix: export_format
    for export_format in (
        ExportFormat(".html", {Feature.MULTIPLE_AVATARS, Feature.MULTIPLE_MOTIONS}, _export_html, has_clip_menu=True),
        ExportFormat(".ply", {Feature.FRAME, Feature.FLAT_COLORS}, _export_ply),
        ExportFormat(".spz", {Feature.FRAME, Feature.FLAT_COLORS, Feature.PLY_AXES}, _export_spz),
        ExportFormat(".glb", {Feature.MULTIPLE_MOTIONS, Feature.MESH, Feature.FLAT_COLORS}, _export_glb),
        ExportFormat(".bvh", set(), _export_bvh),
        ExportFormat("", {Feature.FLAT_COLORS}, _export_ply_sequence),
    )
}
FILE_SUFFIXES = tuple(suffix for suffix in FORMATS if suffix)
