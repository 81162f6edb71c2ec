"""Detect the layout of an input and call its reader."""

import os
from pathlib import Path

from splatkin.capture import multiview
from splatkin.capture.calibration_files import find_calibration_files
from splatkin.capture.datasets import gala, neuman, people_snapshot, zju_mocap
from splatkin.capture.directory import open_directory
from splatkin.capture.model import Capture
from splatkin.capture.video import open_video
from splatkin.errors import SplatkinError
from splatkin.io.images import IMAGE_SUFFIXES, list_files
from splatkin.option_types import Split

# A raw PeopleSnapshot subject has a few images, such as a texture. A directory with this many holds frames.
_MIN_FRAME_COUNT = 10


def open_capture(path: Path, split: Split = "all") -> Capture:
    """Open a video, or a directory in a layout of docs/formats.md. `split` applies to data sets that define one."""
    if not os.path.isdir(path):
        return Capture((open_video(path),))
    if (path / "annots.npy").exists():
        return zju_mocap.open_zju_mocap(path, split)
    if any(path.glob("camera/*.txt")) and any(path.glob("pose/*.txt")) and not (path / "images").is_dir():
        return gala.open_gala(path, split)
    if (path / "sparse" / "cameras.txt").exists() and (path / "segmentations").is_dir():
        return Capture((neuman.open_neuman(path, split),))
    # A directory of frames may also hold the video that they came from, and other programs' files.
    images = list_files(path / "images" if (path / "images").is_dir() else path, IMAGE_SUFFIXES)
    sources = multiview.list_camera_sources(path)
    is_multiview = len(sources) > 1 and not images and not (path / "camera.pkl").exists()
    if len(sources) > bool(images) and (calibration_files := find_calibration_files(path, is_multiview)):
        return multiview.open_multiview(path, sources, calibration_files)
    if is_multiview:
        raise SplatkinError(
            f"{path} has the footage of {len(sources)} cameras, but no calibration. Add a .toml file from Pose2Sim, "
            "Anipose, FreeMoCap or Caliscope, or EasyMocap's intri.yml and extri.yml, or give a single video."
        )
    is_raw = (path / "camera.pkl").exists() and any(path.glob("*.mp4")) and len(images) < _MIN_FRAME_COUNT
    stream = people_snapshot.open_raw_people_snapshot(path) if is_raw else open_directory(path)
    return Capture((people_snapshot.select_split(stream, split),))
