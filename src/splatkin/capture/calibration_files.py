"""Find and read the calibration files of multi-camera captures."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatkin.arrays import Array, check_values
from splatkin.capture.calibration import Calibration
from splatkin.errors import SplatkinError
from splatkin.io.images import get_natural_sort_key, list_files
from splatkin.io.read import read_text, wrap_read_errors
from splatkin.limits import MAX_CALIBRATION_BYTES
from splatkin.progress import log_message

_TOML_MATRIX_PATTERN = re.compile(r"^[ \t]*matrix[ \t]*=[ \t]*\[", re.IGNORECASE | re.MULTILINE)
# Matches `K_01: !!opencv-matrix ... data: [1, 2]`. The groups are the prefix "K", the camera name and the values.
_OPENCV_MATRIX_PATTERN = re.compile(
    r"^([a-z]+)_(\S+)[ \t]*:[ \t]*!!opencv-matrix[^\[]{0,200}\[([^\[\]]*)\]", re.IGNORECASE | re.MULTILINE
)
# Matches `W_01: 1920`, with the same groups. EasyMocap writes -1 or 0 for an unknown size.
_OPENCV_SIZE_PATTERN = re.compile(r"^([hw])_(\S+)[ \t]*:[ \t]*([1-9]\d*)", re.IGNORECASE | re.MULTILINE)
_TOML_OFFSET_PATTERN = re.compile(r"\boffset[\"']?[ \t]*=", re.IGNORECASE)
_ANIPOSE_CONFIG_NAME = "config.toml"
_CALISCOPE_FILE_NAME = "camera_array.toml"  # Its workspace also has exported and outdated copies.
_PARENT_COUNT = 2  # Pose2Sim's calibration is one level above a trial, and Caliscope's two above a recording.
_MIN_DISTORTION_SIZE = 4  # Anipose omits trailing zeros.
_MAX_BASELINE_M = 100  # A larger distance between two cameras means that the calibration is not in meters.
_MAX_SUBJECT_DISTANCE_CM = 1000  # In millimeters, this would be too near for a camera to see a whole person.
_MIN_AXIS_SPREAD = 0.02  # The mean squared sine between the optical axes and their mean. About 16° between two cameras.


def find_calibration_files(root: Path, search_parents: bool) -> list[Path]:
    """Return the calibration files in `root`, or with `search_parents` those of the nearest parent that has any."""
    if paths := _list_calibration_files(root):
        return paths
    for parent in root.resolve().parents[: _PARENT_COUNT if search_parents else 0]:
        if paths := _list_calibration_files(parent):
            log_message(f"Using the calibration {paths[0]}.")
            return paths
    return []


def read_calibrations(paths: list[Path]) -> list[Calibration]:
    """Read one calibration per camera, in meters, from `paths`, a result of `find_calibration_files`."""
    if paths[0].suffix.lower() != ".toml":
        return _convert_to_meters(read_easymocap_calibration(*paths))
    candidates = {path: calibrations for path in paths if (calibrations := read_toml_calibration(path))}
    if not candidates:
        raise SplatkinError(f"{paths[0]} has no camera with intrinsics and extrinsics. Finish the calibration.")
    if len(candidates) > 1:
        raise SplatkinError(f"Found {len(candidates)} calibrations: {', '.join(map(str, candidates))}. Keep only one.")
    return _convert_to_meters(*candidates.values())


def find_anipose_config(root: Path, calibration_files: list[Path]) -> Path | None:
    """Return the nearest config.toml in or above `root`, if it may have crop offsets for `calibration_files`."""
    if calibration_files[0].suffix.lower() != ".toml":
        return None
    # Anipose nests sessions at any depth below the project's directory.
    for directory in (root, *root.resolve().parents):
        if (path := directory / _ANIPOSE_CONFIG_NAME).is_file():
            # A file with camera matrices is itself a calibration.
            return (
                path if _has_match(path, _TOML_OFFSET_PATTERN) and not _has_match(path, _TOML_MATRIX_PATTERN) else None
            )
    return None


def apply_crop_offsets(calibrations: list[Calibration], config_path: Path) -> list[Calibration]:
    """Return `calibrations` with the `offset` of each `[cameras.NAME]` table in Anipose's `config_path`."""
    cropped = []
    with wrap_read_errors(config_path, "an Anipose configuration"):
        config = _get_fields(tomllib.loads(read_text(config_path, MAX_CALIBRATION_BYTES)))
        tables = _get_fields(config.get("cameras"))
        for calibration in calibrations:
            fields = _get_fields(tables.get(calibration.name.lower()))
            # An offset in the calibration file takes precedence, because its `size` is then the crop's.
            if "offset" in fields and not calibration.has_applied_offset:
                x, y = _parse_offset(calibration.name, fields["offset"]).tolist()
                log_message(f"Using the crop offset [{x:g}, {y:g}] of camera {calibration.name} from {config_path}.")
                cropped.append(replace(calibration, crop_offset_px=(x, y)))
            else:
                cropped.append(calibration)
    return cropped


def _list_calibration_files(directory: Path) -> list[Path]:
    """Return EasyMocap's intri and extri files if `directory` has both, otherwise TOML files with a camera matrix.

    As in Pose2Sim, TOML files may also be in a subdirectory with "calib" in its name.
    """
    yaml_paths = {path.stem.lower(): path for path in list_files(directory, {".yml", ".yaml"})}
    if "intri" in yaml_paths and "extri" in yaml_paths:
        return [yaml_paths["intri"], yaml_paths["extri"]]
    subdirectories = sorted(path for path in directory.glob("*calib*", case_sensitive=False) if path.is_dir())
    paths = [path for parent in (directory, *subdirectories) for path in list_files(parent, {".toml"})]
    paths = [path for path in paths if _has_match(path, _TOML_MATRIX_PATTERN)]
    return [path for path in paths if path == directory / _CALISCOPE_FILE_NAME] or paths


def _has_match(path: Path, pattern: re.Pattern[str]) -> bool:
    with wrap_read_errors(path, "TOML"):
        return bool(pattern.search(read_text(path, MAX_CALIBRATION_BYTES)))


def read_toml_calibration(path: Path) -> list[Calibration]:
    """Read the cameras in a file from Pose2Sim, Anipose, FreeMoCap or Caliscope. Keys are case-insensitive."""
    with wrap_read_errors(path, "a camera calibration"):
        tables = tomllib.loads(read_text(path, MAX_CALIBRATION_BYTES))
        # Caliscope nests its cameras, names them by number, and also lists those that it ignored or could not locate.
        for number, table in _get_fields(_get_fields(tables).get("cameras")).items():
            if "rotation" in _get_fields(table) and not _get_fields(table).get("ignore"):
                tables[f"cam_{number}"] = table
        fields_by_name = {name: _get_fields(table) for name, table in tables.items()}
        return [_parse_toml_camera(name, fields) for name, fields in fields_by_name.items() if "matrix" in fields]


def _get_fields(table: Any) -> dict[str, Any]:
    """Return the entries of `table` with lowercase keys, or none if it is not a table."""
    return {key.lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _parse_toml_camera(table_name: str, fields: dict[str, Any]) -> Calibration:
    name = str(fields.get("name", table_name))
    distortion = np.array(fields["distortions"], float).flatten()
    distortion = np.pad(distortion, (0, max(_MIN_DISTORTION_SIZE - len(distortion), 0)))
    calibration = Calibration.from_parameters(
        name, fields["matrix"], distortion, fields["rotation"], fields["translation"]
    )
    # Anipose's offset is the position of a cropped image on the sensor. The matrix is the sensor's.
    intrinsic = calibration.intrinsic.copy()
    intrinsic[:2, 2] -= _parse_offset(name, fields.get("offset", (0, 0)))
    size_px = None
    if "size" in fields:
        width, height = map(int, fields["size"])
        size_px = (width, height)
    is_fisheye = str(fields.get("fisheye")).lower() in ("true", "1")
    return replace(
        calibration, intrinsic=intrinsic, size_px=size_px, fisheye=is_fisheye, has_applied_offset="offset" in fields
    )


def _parse_offset(camera_name: str, values: Any) -> Array:
    """Return the (2,) x and y in `values`. Anipose ignores any further values, such as the crop's size."""
    offset_px = np.array(values, float)
    if offset_px.ndim != 1 or len(offset_px) < 2:
        raise ValueError(f"camera {camera_name!r}: the offset must be [x, y], got {offset_px.size} values")
    check_values(offset_px)
    return offset_px[:2]


def read_easymocap_calibration(intrinsics_path: Path, extrinsics_path: Path) -> list[Calibration]:
    """Read EasyMocap's two files, which use OpenCV's YAML dialect, and return the cameras sorted by name."""
    entries: dict[str, Array] = {}
    names_by_key: dict[str, str] = {}  # The key of a camera is its name in lowercase.
    for path in (intrinsics_path, extrinsics_path):
        with wrap_read_errors(path, "an EasyMocap calibration"):
            text = read_text(path, MAX_CALIBRATION_BYTES)
            for prefix, name, values in _OPENCV_MATRIX_PATTERN.findall(text) + _OPENCV_SIZE_PATTERN.findall(text):
                entries[f"{prefix}_{name}".lower()] = np.array(values.split(","), float)
                if prefix.lower() == "k":
                    names_by_key[name.lower()] = name
            if not names_by_key:
                raise ValueError("it has no camera matrix, such as K_01")

    calibrations = []
    for key in sorted(names_by_key, key=get_natural_sort_key):
        with wrap_read_errors(intrinsics_path, "an EasyMocap calibration"):
            distortion = entries[f"dist_{key}" if f"dist_{key}" in entries else f"d_{key}"]
        with wrap_read_errors(extrinsics_path, "an EasyMocap calibration"):
            calibration = Calibration.from_parameters(
                name=names_by_key[key],
                intrinsic=entries[f"k_{key}"],
                distortion=distortion,
                rotation=entries[f"rot_{key}" if f"rot_{key}" in entries else f"r_{key}"],
                translation=entries[f"t_{key}"],
            )
            if f"w_{key}" in entries and f"h_{key}" in entries:
                calibration = replace(calibration, size_px=(int(entries[f"w_{key}"][0]), int(entries[f"h_{key}"][0])))
        calibrations.append(calibration)
    return calibrations


def _convert_to_meters(calibrations: list[Calibration]) -> list[Calibration]:
    """Scale the translations of `calibrations` to meters if the distances between cameras indicate another unit."""
    positions = np.stack([calibration.position for calibration in calibrations])
    max_baseline = max(np.linalg.norm(positions - position, axis=1).max() for position in positions)
    max_baseline = max_baseline or np.linalg.norm(positions[0])
    if max_baseline <= _MAX_BASELINE_M:
        return calibrations
    axes = np.stack([calibration.extrinsic[2, :3] for calibration in calibrations])
    is_centimeters = 0 < _estimate_subject_distance(positions, axes) < _MAX_SUBJECT_DISTANCE_CM
    column_scales = np.array([1, 1, 1, 0.01 if is_centimeters else 0.001])
    return [replace(calibration, extrinsic=calibration.extrinsic * column_scales) for calibration in calibrations]


def _estimate_subject_distance(positions: Array, axes: Array) -> float:
    """Return the median depth at which the (N, 3) optical `axes` from `positions` meet, or 0 if they are parallel."""
    projections = np.eye(3) - axes[:, :, None] * axes[:, None]
    if np.linalg.eigvalsh(projections.mean(0))[0] < _MIN_AXIS_SPREAD:
        return 0
    point = np.linalg.solve(projections.sum(0), np.einsum("nij,nj->i", projections, positions))
    return float(np.median(((point - positions) * axes).sum(1)))
