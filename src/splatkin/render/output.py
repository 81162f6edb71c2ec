"""Write images and video. An existing output is replaced only after the new one is complete."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path

import av
import cv2
from torch import Tensor

from splatkin.arrays import Array
from splatkin.io.write import is_directory_path, write_all_atomically, write_atomically, write_numbered_files
from splatkin.option_types import PathLike
from splatkin.render.gif import write_gif

OUTPUT_SUFFIXES = (".mp4", ".gif", ".png")
# The transfer function is that of sRGB, so that color-managed players show the same colors as for a PNG.
_H264_OPTIONS = {
    "crf": "18",
    "preset": "veryfast",
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",
    "color_range": "tv",
}


def to_uint8(image: Tensor) -> Array:
    """Convert a float `image` with values from 0 to 1."""
    return cv2.convertScaleAbs(image.numpy(force=True), alpha=255)


def write_images(output: PathLike, images: Iterable[Tensor], fps: float = 1) -> None:
    """Like `write_frames`, for float `images` with values from 0 to 1."""
    write_frames(output, map(to_uint8, images), fps)


def write_frames(output: PathLike, frames: Iterator[Array], fps: float) -> None:
    """Write uint8 `frames` to `output`: an .mp4, a .gif, a .png (the first frame), or a directory of numbered PNGs."""
    path = Path(output)
    if is_directory_path(output):
        return write_numbered_files(path, "render", ".png", (partial(write_png, frame=frame) for frame in frames))
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".mp4":
            _write_mp4(temporary_path, frames, fps)
        elif path.suffix.lower() == ".gif":
            write_gif(temporary_path, frames, fps)
        else:
            write_png(temporary_path, next(frames))


def write_named_frames(directory: Path, named_frames: Iterable[tuple[str, Array]]) -> None:
    """Write each pair of a name and a uint8 frame to NAME.png in `directory`."""
    write_all_atomically((directory / f"{name}.png", partial(write_png, frame=frame)) for name, frame in named_frames)


def write_png(path: Path, frame: Array) -> None:
    """Write a uint8 RGB or RGBA `frame` to `path`, whatever its suffix. The write is not atomic."""
    conversion = cv2.COLOR_RGBA2BGRA if frame.shape[2] == 4 else cv2.COLOR_RGB2BGR
    path.write_bytes(cv2.imencode(".png", cv2.cvtColor(frame, conversion))[1].tobytes())


def _write_mp4(path: Path, frames: Iterator[Array], fps: float) -> None:
    first_frame = next(frames)
    height, width = first_frame.shape[:2]
    # faststart moves the index before the frames, so that playback can start during a download. It reopens the file by
    # name, and the `file:` prefix keeps FFmpeg from interpreting that name as a URL.
    with av.open(f"file:{path}", "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001), options=dict(_H264_OPTIONS))
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"  # Requires an even width and height.
        codec.width = width + width % 2
        codec.height = height + height % 2
        for frame in chain([first_frame], frames):
            padded_frame: Array = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            video_frame = av.VideoFrame.from_ndarray(padded_frame, format="rgb24")
            container.mux(stream.encode(video_frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
        container.mux(stream.encode())
