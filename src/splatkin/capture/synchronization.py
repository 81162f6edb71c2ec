"""Select the frames that the cameras of a capture recorded at the same times."""

import csv
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from splatkin.arrays import Array
from splatkin.capture.directory import parse_frame_numbers
from splatkin.capture.model import Stream
from splatkin.errors import SplatkinError
from splatkin.io.images import list_files
from splatkin.io.read import read_text, wrap_read_errors
from splatkin.progress import log_message

_MAX_DRIFT_FRAMES = 1.5  # The allowed time offset between cameras at the last frame.
_MAX_OFFSET_FRAMES = 0.75  # The allowed difference between the timestamps of matched frames.
_MAX_TIMESTAMP_BYTES = 2**26


def find_timestamp_file(source: Path) -> Path | None:
    """Return Caliscope's table of frame times if there is one beside the video `source`."""
    for path in list_files(source.parent, {".csv"}):
        if path.name.lower() == "timestamps.csv":
            with wrap_read_errors(path, "frame timestamps"):
                if re.search("cam.?id", read_text(path, _MAX_TIMESTAMP_BYTES), re.IGNORECASE):
                    return path
            log_message(f"Ignored {path}, because it has no cam_id column. The cameras must start at the same time.")
    return None


def trim_to_shortest(streams: list[Stream]) -> list[Stream]:
    """Return `streams`, which start at the same time, with the length of the shortest."""
    frame_count = min(map(len, streams))
    for stream in streams:
        _check_synchronized(stream, streams[0], frame_count)
    return [stream.select_frames(range(frame_count)) for stream in streams]


def match_by_timestamps(streams: list[Stream], path: Path) -> list[Stream]:
    """Return the frames of `streams` that are simultaneous according to `path`, a result of `find_timestamp_file`.

    A frame of the slowest camera is kept if every other camera has a frame that is nearer to it than to any other.
    """
    times_s = _read_timestamps(streams, path)
    reference_s = max(times_s, key=lambda values: np.median(np.diff(values)))
    max_offset_s = _MAX_OFFSET_FRAMES * np.median(np.diff(reference_s))
    nearest_indices = [_find_nearest_indices(values, reference_s) for values in times_s]
    is_matched = np.ones(len(reference_s), bool)
    for values, indices in zip(times_s, nearest_indices, strict=True):
        is_matched &= _find_nearest_indices(reference_s, values[indices]) == np.arange(len(reference_s))
        is_matched &= np.abs(values[indices] - reference_s) < max_offset_s
    if not is_matched.any():
        raise SplatkinError(
            f"The cameras in {path} have no time in common. Give timestamps from one clock, in seconds."
        )
    return [
        replace(stream, times_s=values).select_frames(indices[is_matched].tolist())
        for stream, values, indices in zip(streams, times_s, nearest_indices, strict=True)
    ]


def _read_timestamps(streams: list[Stream], path: Path) -> list[Array]:
    """Return the (F,) frame times in seconds of each of `streams`, whose `cam_id` is the last number in its name."""
    with wrap_read_errors(path, "frame timestamps"):
        times_by_id = defaultdict(list)
        try:
            for row in csv.DictReader(read_text(path, _MAX_TIMESTAMP_BYTES).lower().splitlines()):
                times_by_id[float(row["cam_id"])].append(float(row["frame_time"]))
        except csv.Error as error:
            raise ValueError(error) from error
        camera_ids = parse_frame_numbers([stream.path.stem for stream in streams]).tolist()
        if len(set(camera_ids)) < len(streams):
            raise ValueError("the videos must be named after their cam_id, such as cam_0.mp4")
        times_s = [np.array(times_by_id[camera_id]) for camera_id in camera_ids]
        for stream, camera_id, values in zip(streams, camera_ids, times_s, strict=True):
            if len(values) < max(len(stream), 2):
                raise ValueError(f"cam_id {camera_id:g} has {len(values)} rows for {len(stream)} frames")
            if not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
                raise ValueError(f"the frame_time of cam_id {camera_id:g} must be finite and increasing")
    return [values[: len(stream)] for stream, values in zip(streams, times_s, strict=True)]


def _find_nearest_indices(ascending_values: Array, queries: Array) -> Array:
    return np.searchsorted((ascending_values[1:] + ascending_values[:-1]) / 2, queries)


def _check_synchronized(stream: Stream, reference: Stream, frame_count: int) -> None:
    """Raise `SplatkinError` unless the first `frame_count` frames of `stream` and `reference` correspond."""
    if stream.path.is_dir():
        offsets = parse_frame_numbers(stream.names[:frame_count]) - parse_frame_numbers(reference.names[:frame_count])
        if np.ptp(offsets):
            raise SplatkinError(
                f"The frames in {stream.path} and {reference.path} are numbered differently. "
                "Check for a frame missing from one of them."
            )
    drift_s = abs(stream.times_s[frame_count - 1] - reference.times_s[frame_count - 1])
    if drift_s > _MAX_DRIFT_FRAMES / reference.fps:
        raise SplatkinError(
            f"{stream.path} has {stream.fps:.2f} fps and {reference.path} has {reference.fps:.2f} fps, so they "
            f"drift apart by {drift_s:.2f} s. Convert them to the same frame rate."
        )
