"""The types that every reader produces: a `Capture` is a tuple of `Stream`s, and a stream yields `Frame`s."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from splatkin.arrays import Array
from splatkin.camera import Camera
from splatkin.capture.maps import GeometryMaps
from splatkin.errors import SplatkinError
from splatkin.io.images import downscale_image
from splatkin.motion import Motion

MAX_MATTED_MEAN_ALPHA = 0.9 * 255  # A frame with a higher mean alpha still has its background, so that is no mask.
_TIME_TOLERANCE_S = 1e-3  # Containers round their timestamps.


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    image: Array  # (H, W, 3) uint8 RGB
    mask: Array | None = None  # (H, W) uint8, 255 on the person

    def downscale(self, factor: int) -> "Frame":
        mask = None if self.mask is None else downscale_image(self.mask, factor)
        return Frame(self.index, downscale_image(self.image, factor), mask)


@dataclass(frozen=True, eq=False)
class Stream:
    """One camera's frames and annotations. Frames are decoded on demand, so memory does not grow with length."""

    path: Path
    names: list[str]  # One for each frame, without extension.
    times_s: Array  # (F,) ascending
    fps: float
    width: int
    height: int
    read: Callable[[Sequence[int]], Iterator[Frame]]  # Takes ascending frame indices; skips corrupt frames.
    files: list[Path]  # Every file that the stream is read from.
    has_masks: bool = False
    camera: Camera | None = None
    motion: Motion | None = None
    maps: GeometryMaps | None = None  # At the resolution of their files, also after `downscale`.
    people: tuple[Motion, ...] = ()  # Every person's poses, if a data set lists them. The masks then cover all people.
    start_s: float = 0  # The time in the file at which `times_s` is 0.

    def __len__(self) -> int:
        return len(self.names)

    @property
    def frame_files(self) -> list[Path]:
        """The files that images written beside them could overwrite or be mistaken for. Empty for a video."""
        return self.files if self.path.is_dir() else []

    @property
    def has_world_poses(self) -> bool:
        """Whether the stream has poses and also the camera that places them in its images."""
        return self.motion is not None and self.camera is not None

    def format_frame(self, frame_index: int) -> str:
        """Return the frame's file name, or its time in the video."""
        return self.names[frame_index] if self.path.is_dir() else f"{self.start_s + self.times_s[frame_index]:.2f} s"

    def select_frames(self, frame_indices: Sequence[int]) -> "Stream":
        """Return a stream of the ascending `frame_indices`, renumbered from 0."""
        selected = list(frame_indices)
        new_indices = {old_index: new_index for new_index, old_index in enumerate(selected)}
        times_s = self.times_s[selected] - self.times_s[selected[0]]
        fps = float((len(selected) - 1) / times_s[-1]) if len(selected) > 1 else self.fps

        def select_poses(motion: Motion) -> Motion:
            return replace(motion, poses=motion.poses[selected], valid=motion.valid[selected], fps=fps)

        def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
            for frame in self.read([selected[index] for index in indices]):
                yield replace(frame, index=new_indices[frame.index])

        names = [self.names[index] for index in selected]
        return replace(
            self,
            names=names,
            times_s=times_s,
            fps=fps,
            read=read_frames,
            motion=self.motion and select_poses(self.motion),
            maps=self.maps and self.maps.select_frames(selected),
            people=tuple(map(select_poses, self.people)),
            start_s=self.start_s + float(self.times_s[selected[0]]),
        )

    def downscale(self, factor: int) -> "Stream":
        return replace(
            self,
            width=self.width // factor,
            height=self.height // factor,
            read=lambda indices: (frame.downscale(factor) for frame in self.read(indices)),
            camera=self.camera and self.camera.downscale(factor),
        )


@dataclass(frozen=True, eq=False)
class Capture:
    """Synchronized streams, which share one frame index. Several streams are calibrated in one world."""

    streams: tuple[Stream, ...]

    @property
    def primary(self) -> Stream:
        """The first stream. Its path, files, timestamps and poses are those of the whole capture."""
        return self.streams[0]

    def __len__(self) -> int:
        return len(self.primary)

    def map_streams(self, function: Callable[[Stream], Stream]) -> "Capture":
        return Capture(tuple(map(function, self.streams)))

    def trim(self, start_s: float | None, end_s: float | None) -> "Capture":
        """Return the frames from `start_s` up to but excluding `end_s`, renumbered from 0. None is no limit."""
        if start_s is None and end_s is None:
            return self
        start_s = 0 if start_s is None else start_s
        end_s = math.inf if end_s is None else end_s
        if not 0 <= start_s < end_s:
            raise SplatkinError(f"--start must be at least 0 and less than --end, got {start_s:g} and {end_s:g}.")
        times_s = self.primary.times_s
        first, stop = times_s.searchsorted([start_s - _TIME_TOLERANCE_S, end_s - _TIME_TOLERANCE_S])
        if first == stop:
            raise SplatkinError(
                f"{self.primary.path} has no frame from {start_s:g} s to {end_s:g} s. Its frames span 0 to "
                f"{times_s[-1]:.2f} s: choose --start and --end in that range."
            )
        return self.map_streams(lambda stream: stream.select_frames(range(first, stop)))

    def load_calibration(self, path: Path) -> "Capture":
        """Return the capture with the camera in the file `path`."""
        stream = self.primary
        if len(self.streams) > 1:
            raise SplatkinError(f"{stream.path} has a calibration of its own. Leave out --camera.")
        camera = Camera.load(path, like=Camera.from_focal_length(1, stream.width, stream.height))
        check_camera_size(camera, path, stream.width, stream.height)
        return Capture((replace(stream, camera=camera),))


def join_streams(root: Path, streams: dict[str, Stream], shared_files: list[Path]) -> Capture:
    """Combine `streams`, keyed by camera name, into a capture. Frame names get the camera name as a prefix."""
    files = [*shared_files, *(file for stream in streams.values() for file in stream.files)]
    joined = []
    for camera_name, stream in streams.items():
        prefix = re.sub(r"[^\w-]", "_", camera_name)
        joined.append(replace(stream, path=root, files=files, names=[f"{prefix}_{name}" for name in stream.names]))
    return Capture(tuple(joined))


def check_camera_size(camera: Camera, source: Path, width: int, height: int) -> None:
    """Raise unless `camera`, read from `source`, is for images of `width` x `height` pixels."""
    if (camera.width, camera.height) != (width, height):
        raise SplatkinError(
            f"The camera in {source} is for {camera.width}x{camera.height} images, but they are {width}x{height}. "
            "Give the calibration of these images, or leave it out to have one estimated."
        )
