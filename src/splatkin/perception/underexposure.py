"""Measure and correct footage that is too dark as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.capture import Frame, Matte, Stream
from splatkin.errors import SplatkinError
from splatkin.perception.selection import sample_frames

# Levels are 8-bit values of the brightest channel, at a high percentile.
_FRAME_PERCENTILE = 99.9
_PERSON_PERCENTILE = 99
_MIN_FRAME_PEAK = 96  # A properly exposed image has brighter pixels than this, whatever it shows.
_TARGET_PEAK = 200
_MIN_PERSON_PEAK = 40  # With fewer levels, the person's colors are mostly quantization and noise.
_SAMPLE_COUNT = 9
_ANALYSIS_SIDE_PX = 256
_MATTE_STRIDE = 4


def estimate_gain(stream: Stream) -> float:
    """Return the factor by which to brighten the pixel values of `stream`: 1 unless it is underexposed."""
    if all(_measure_frame_peak(frame.image) >= _MIN_FRAME_PEAK for frame in stream.read([0])):
        return 1.0
    frames = stream.read(sample_frames(range(len(stream)), _SAMPLE_COUNT))
    peak = median([_measure_frame_peak(frame.image) for frame in frames] or [_MIN_FRAME_PEAK])
    return _TARGET_PEAK / max(peak, 1) if peak < _MIN_FRAME_PEAK else 1.0


def apply_gain(stream: Stream, gain: float) -> Stream:
    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        return (replace(frame, image=cv2.convertScaleAbs(frame.image, alpha=gain)) for frame in stream.read(indices))

    return stream if gain == 1 else replace(stream, read=read_frames)


def check_person_exposure(stream: Stream, mattes: Iterable[Matte], gain: float) -> None:
    """Raise if the person in `mattes`, which were brightened by `gain`, was recorded with too few levels."""
    samples = (matte.rgba[::_MATTE_STRIDE, ::_MATTE_STRIDE] for matte in mattes)
    levels = (rgba[rgba[:, :, 3] > 250, :3].max(1) for rgba in samples)
    peaks = [np.percentile(values, _PERSON_PERCENTILE) / gain for values in levels if len(values)]
    if peaks and median(peaks) < _MIN_PERSON_PEAK:
        raise SplatkinError(
            f"{stream.path} is underexposed: the brightest parts of the person reach {median(peaks):.0f} of 255, and "
            f"at least {_MIN_PERSON_PEAK} is needed to recover their colors. Light the person from the front, or "
            "raise the exposure."
        )


def _measure_frame_peak(image: Array) -> float:
    stride = max(max(image.shape[:2]) // _ANALYSIS_SIDE_PX, 1)
    return float(np.percentile(image[::stride, ::stride].max(2), _FRAME_PERCENTILE))
