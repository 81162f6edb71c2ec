"""A directory of synchronized videos or frame directories, one per camera, with a shared calibration file."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from splatkin.capture.calibration import Calibration, apply_calibration, crop_calibration, scale_calibration
from splatkin.capture.calibration_files import apply_crop_offsets, find_anipose_config, read_calibrations
from splatkin.capture.directory import open_directory
from splatkin.capture.model import Capture, Stream, join_streams
from splatkin.capture.synchronization import find_timestamp_file, match_by_timestamps, trim_to_shortest
from splatkin.capture.video import open_video
from splatkin.errors import SplatkinError
from splatkin.io.images import get_natural_sort_key, list_files

VIDEO_SUFFIXES = {".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".m2ts", ".mpg", ".3gp", ".wmv"}
MAX_SEARCHED_CAMERAS = 64  # With more cameras in the calibration, only names determine the pairing.

_MAX_PRINCIPAL_POINT_RATIO = 1.25  # Between the principal point and the image center, if no size is calibrated.
_ISOTROPY_TOLERANCE = 0.15  # The relative difference between the x and y ratios that indicates a resize.

type Pairing = tuple[int, ...]
"""The index of a different calibration for each source."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _RigStream(Stream):
    """A stream of a `CameraRig`. Its `path` is that of the whole capture."""

    source_path: Path


@dataclass(frozen=True, eq=False)
class CameraRig:
    """The footage and the calibrations of several cameras, before they are paired."""

    root: Path
    sources: list[Stream]  # Synchronized, with lens distortion.
    calibrations: list[Calibration]
    shared_files: list[Path]
    named_pairing: Pairing | None  # If every source has the name of a camera.
    numbered_pairing: Pairing | None  # By order, if the sources are numbered and as many as the cameras.

    def fit_calibration(self, source_index: int, camera_index: int) -> Calibration | None:
        """Return a camera's calibration at the resolution of a source, or None if the image sizes are incompatible."""
        try:
            return _fit_calibration(self.calibrations[camera_index], self.sources[source_index])
        except SplatkinError:
            return None

    def build_capture(self, pairing: Sequence[int]) -> Capture:
        """Return the undistorted streams for `pairing`."""
        streams_by_name: dict[str, Stream] = {}
        for source, camera_index in zip(self.sources, pairing, strict=True):
            calibration = _fit_calibration(self.calibrations[camera_index], source)
            stream = apply_calibration(source, calibration)
            streams_by_name[calibration.name] = _RigStream(**vars(stream), source_path=source.path)
        return join_streams(self.root, streams_by_name, self.shared_files)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnverifiedCapture(Capture):
    """A capture whose cameras are paired provisionally, by name or order. Pass it to `perception.pair_cameras`."""

    rig: CameraRig

    def map_streams(self, function: Callable[[Stream], Stream]) -> "UnverifiedCapture":
        """Apply `function`, which must not depend on the stream's camera, to the rig's sources too."""
        rig = replace(self.rig, sources=list(map(function, self.rig.sources)))
        return UnverifiedCapture(super().map_streams(function).streams, rig=rig)


def get_source_path(stream: Stream) -> Path:
    """Return the video or frame directory of `stream`, also if it is one of several cameras."""
    return stream.source_path if isinstance(stream, _RigStream) else stream.path


def list_camera_sources(root: Path) -> list[Path]:
    """Return one video or frame directory per camera in `root`, or an empty list if it has neither."""

    def list_videos(subdirectory: str) -> list[Path]:
        return list_files(root / subdirectory, VIDEO_SUFFIXES) if (root / subdirectory).is_dir() else []

    directories = [path for path in root.glob("images/*") if path.is_dir() and not path.name.startswith(".")]
    return (
        list_videos("synchronized_videos")  # FreeMoCap
        or list_videos("videos-raw")  # Anipose
        or list_videos(".") + list_videos("videos")
        or sorted(directories, key=lambda path: get_natural_sort_key(path.name))
    )


def open_multiview(root: Path, source_paths: list[Path], calibration_files: list[Path]) -> UnverifiedCapture:
    """Open the results of `list_camera_sources` and `find_calibration_files` for `root`."""
    calibrations = read_calibrations(calibration_files)
    if config_path := find_anipose_config(root, calibration_files):
        calibrations = apply_crop_offsets(calibrations, config_path)
    camera_names = [calibration.name for calibration in calibrations]
    source_names = [path.name if path.is_dir() else path.stem for path in source_paths]
    named_pairing = _pair_by_name(source_names, camera_names)
    has_equal_counts = len(source_paths) == len(calibrations)
    is_searchable = has_equal_counts or 1 < len(source_paths) < len(calibrations)
    is_searchable &= len(set(camera_names)) == len(calibrations) <= MAX_SEARCHED_CAMERAS
    if not (named_pairing or is_searchable):
        raise SplatkinError(
            f"The calibration for {root} has the cameras {', '.join(camera_names)}, and the inputs are "
            f"{', '.join(path.name for path in source_paths)}. "
            "Name each video after its camera, and remove videos that have none."
        )
    is_numbered = has_equal_counts and all(re.search(r"\d", name) for name in source_names)
    numbered_pairing = tuple(range(len(calibrations))) if is_numbered else None

    sources = [open_directory(path) if path.is_dir() else open_video(path) for path in source_paths]
    timestamp_path = find_timestamp_file(source_paths[0])
    sources = match_by_timestamps(sources, timestamp_path) if timestamp_path else trim_to_shortest(sources)
    shared_files = [*calibration_files, *filter(None, (config_path, timestamp_path))]
    rig = CameraRig(root, sources, calibrations, shared_files, named_pairing, numbered_pairing)
    return UnverifiedCapture(rig.build_capture(named_pairing or _pair_by_order(rig)).streams, rig=rig)


def _pair_by_name(source_names: list[str], camera_names: list[str]) -> Pairing | None:
    """Return the index in `camera_names` of each of `source_names`, or None unless each has its own match."""
    indices_by_name = {_normalize_name(name): index for index, name in enumerate(camera_names)}
    pairing = tuple(indices_by_name.get(_normalize_name(name), -1) for name in source_names)
    has_unique_names = len(indices_by_name) == len(camera_names) and len(set(pairing)) == len(pairing)
    return pairing if has_unique_names and -1 not in pairing else None


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase without punctuation or leading zeros: "Cam_02" becomes "cam2"."""
    return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", unicodedata.normalize("NFKC", name).lower())


def _pair_by_order(rig: CameraRig) -> list[int]:
    """Return the pairing that is nearest to the order of the calibrations, among those with compatible image sizes."""
    costs = np.empty((len(rig.sources), len(rig.calibrations)))
    for source_index, camera_index in np.ndindex(costs.shape):
        is_compatible = rig.fit_calibration(source_index, camera_index) is not None
        costs[source_index, camera_index] = source_index != camera_index if is_compatible else costs.size + 1
    return linear_sum_assignment(costs)[1].tolist()


def _fit_calibration(calibration: Calibration, source: Stream) -> Calibration:
    """Return `calibration` at the resolution of `source`. Raise if its image size is incompatible."""
    if calibration.crop_offset_px:
        return crop_calibration(calibration, source)
    if calibration.size_px:
        return scale_calibration(calibration, source)
    # Without a size, the only evidence of a resize is a principal point that is off-center by one factor in x and y.
    principal_point_px = calibration.intrinsic[:2, 2]
    ratios = 2 * principal_point_px / (source.width, source.height)
    is_off_center = ratios.min() > _MAX_PRINCIPAL_POINT_RATIO or ratios.max() < 1 / _MAX_PRINCIPAL_POINT_RATIO
    if is_off_center and np.ptp(ratios) < _ISOTROPY_TOLERANCE * ratios.max():
        raise SplatkinError(
            f"{source.path} is {source.width}x{source.height}, but the principal point of camera {calibration.name} is "
            f"({principal_point_px[0]:.0f}, {principal_point_px[1]:.0f}), which indicates another calibrated size. "
            f"Add that size: `size = [WIDTH, HEIGHT]` in TOML, or W_{calibration.name} and H_{calibration.name} in "
            "intri.yml."
        )
    return calibration
