"""A GIF writer that holds two frames in memory, whatever the length of the animation."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import GifImagePlugin, Image

from splatkin.arrays import Array

_MAX_FPS = 50  # Browsers slow down GIFs with a higher frame rate.
_DISPOSAL_KEEP = 1  # The next frame is drawn over this one.
_TRAILER = b";"


def write_gif(path: Path, frames: Iterator[Array], fps: float) -> None:
    """Write uint8 RGB `frames` to `path` as a looping animation with one palette per frame. The write is not atomic."""
    stride = math.ceil(fps / _MAX_FPS)
    previous_colors = None
    with path.open("wb") as file:
        for index, frame in enumerate(islice(frames, 0, None, stride)):
            image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
            colors = np.asarray(image.convert("RGBA")).view(np.uint32)[:, :, 0]
            # Durations are multiples of 10 ms. Rounding the timestamps instead of the durations preserves the speed.
            duration_ms = 10 * (round((index + 1) * stride / fps * 100) - round(index * stride / fps * 100))
            if previous_colors is None:
                file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
                file.writelines(GifImagePlugin.getdata(image, duration=duration_ms, disposal=_DISPOSAL_KEEP))
            else:
                file.write(_encode_changes(image, colors != previous_colors, duration_ms))
            previous_colors = colors
        file.write(_TRAILER)


def _encode_changes(image: Image.Image, is_changed: Array, duration_ms: int) -> bytes:
    """Encode the bounding box of the (H, W) mask `is_changed` in the palette `image`.

    If the palette has an unused entry, unchanged pixels become transparent, which compresses better.
    """
    left, top, width, height = cv2.boundingRect(is_changed.view(np.uint8))
    box = (left, top, left + max(width, 1), top + max(height, 1))
    patch = image.crop(box)
    counts = patch.histogram()
    transparent_index = counts.index(0) if 0 in counts else None
    if transparent_index is not None:
        patch.paste(transparent_index, mask=Image.fromarray(~is_changed).crop(box))
    chunks = GifImagePlugin.getdata(
        patch,
        (left, top),
        duration=duration_ms,
        disposal=_DISPOSAL_KEEP,
        transparency=transparent_index,
        include_color_table=True,
    )
    encoded = b"".join(chunks)
    chunks.clear()  # A class that `getdata` creates holds this list until the next garbage collection.
    return encoded
