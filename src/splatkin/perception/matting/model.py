"""The interface of a matting model, and mattes from the masks that come with a stream."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.capture import Frame, Matte, Stream
from splatkin.perception.detection import Detections

_MARGIN = 0.07  # Around the person, as a fraction of the longer side of their bounding box.


class Matting(Protocol):
    def estimate_mattes(
        self, stream: Stream, detections: Detections, frame_indices: Sequence[int]
    ) -> Iterator[tuple[Frame, Matte]]:
        """Yield each frame of the ascending `frame_indices` that shows the person of `detections`, with its matte.

        The detections in `frame_indices` have masks.
        """


def iter_mattes(
    stream: Stream, detections: Detections, frame_indices: Sequence[int], matting: Matting
) -> Iterator[tuple[Frame, Matte]]:
    """As `Matting.estimate_mattes`, but the stream's own masks are used if it has them."""
    if not stream.has_masks:
        yield from matting.estimate_mattes(stream, detections, frame_indices)
        return
    for frame in stream.read(frame_indices):
        if frame.mask is not None and (window := find_window(frame.mask > 127)):
            yield frame, make_matte(window, frame.image[window], frame.mask[window])


def make_matte(window: tuple[slice, slice], colors: Array, alpha: Array) -> Matte:
    """Combine uint8 `colors` (h, w, 3) and `alpha` (h, w), which cover `window` of a frame."""
    rgba = cv2.cvtColor(colors, cv2.COLOR_RGB2RGBA)
    rgba[:, :, 3] = alpha
    return Matte(window[1].start, window[0].start, rgba)


def find_window(foreground: Array) -> tuple[slice, slice] | None:
    """Return the rows and columns around the boolean `foreground`, with a margin, or None if it is nearly empty."""
    left, top, width, height = cv2.boundingRect(foreground.view(np.uint8))
    margin = round(_MARGIN * max(width, height))
    if margin == 0:
        return None
    return slice(max(top - margin, 0), top + height + margin), slice(max(left - margin, 0), left + width + margin)
