"""Measure camera motion, and drift in exposure and white balance, on the background.

A moving camera also changes the background's colors, so the gains are checked in two ways. Exposure changes both halves
of the image equally, whereas a wall's shading crosses them in turn. Exposure also changes the person's colors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.body.landmarks import LANDMARK
from splatkin.capture import Frame, Stream
from splatkin.io.images import downscale_image
from splatkin.perception.detection import Detection, FrameStatistics

_ANALYSIS_SIDE_PX = 192
_MIN_PIXEL_COUNT = 200
_MIN_PART_PIXEL_COUNT = 12
_MIN_FLOW_PX = 0.25
_LINEAR_RANGE = (16, 240)  # Pixel values outside it do not follow the exposure.
_PART_LINEAR_RANGE = (6, 245)  # Wider, to include black and white clothes.
_MIN_GRADIENT = 24  # Sobel's response to three levels per pixel. Flatter regions do not show motion.
_MIN_MOVING_FRACTION = 0.95
_MIN_MOVING_STD = 0.2  # Of the moving pixels' columns, as a fraction of the width.
_MAX_LOG_GAIN_STD = 0.02
_STRIP_COUNT = 4
_PART_BOUNDARY_LANDMARKS = [
    [LANDMARK[f"left_{joint}"], LANDMARK[f"right_{joint}"]] for joint in ("shoulder", "hip", "knee", "ankle")
]

_MIN_LOG_DRIFT = 0.05
# In a field of view of 45 degrees, shading that varies once per orbit gives an imbalance of 0.4 times the false gain.
# Below half of that ratio, under half of the measured gain is false, so compensation reduces the error.
_MAX_IMBALANCE_RATIO = 0.2
_IMBALANCE_NOISE_STD = 0.015  # Caused by shadows and passers-by.
_MIN_TEXTURED_FRACTION = 0.15
# Of the person's log colors against the log gains. It is 1 for an exposure change. Below 0.5, the gains add error.
_MIN_SLOPE = 0.65
_MIN_TEXTURED_SLOPE = 0.5  # Texture would reveal camera motion, so the slope needs no margin for noise.
_PERSON_NOISE_STD = 0.05  # Of the log colors of a person who turns at constant exposure.
_MIN_RESIDUAL_STD = 0.01


class BackgroundTracker:
    """Compares each frame with the previous one. Frames must be in order."""

    def __init__(self) -> None:
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow.setFinestScale(1)
        self._flow.setVariationalRefinementIterations(0)  # That stage would explain a brightness change as motion.
        self._previous: tuple[Array, Array] | None = None
        self._log_gains = np.zeros(3)
        self._shift = np.zeros(2)
        self._imbalance = np.zeros((_STRIP_COUNT, 3))
        self._textured_fraction = 0.0

    def update(self, image: Array, detection: Detection) -> FrameStatistics:
        """The mask of `detection` separates the person in `image` from the background."""
        factor = max(min(max(image.shape[:2]) // _ANALYSIS_SIDE_PX, *image.shape[:2]), 1)
        small = downscale_image(image, factor)
        mask = detection.warp_mask(small.shape[1], small.shape[0], factor)
        is_linear = cv2.inRange(small, np.full(3, _LINEAR_RANGE[0]), np.full(3, _LINEAR_RANGE[1])) > 0
        is_usable = is_linear & (cv2.dilate(mask, np.ones((9, 9), np.uint8)) < 64)
        gray = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
        log_colors = np.where(is_usable[:, :, None], np.log(small + np.float32(0.5)), np.nan)
        if self._previous and min(gray.shape) >= 32:
            self._accumulate_gains(self._track_changes(gray, log_colors, *self._previous))
        self._previous = gray, log_colors
        part_log_colors = _measure_part_log_colors(small, mask, detection.downscale(factor))
        return FrameStatistics(self._log_gains, self._shift, self._imbalance, self._textured_fraction, part_log_colors)

    def _track_changes(self, gray: Array, log_colors: Array, previous_gray: Array, previous_log_colors: Array) -> Array:
        """Return the (H, W, 3) changes in log color, along the flow if the camera moves. Updates the shift."""
        flow = self._flow.calc(gray, previous_gray, None)  # type: ignore[call-overload]
        is_usable = np.isfinite(log_colors[:, :, 0])
        is_textured = is_usable & (np.hypot(*cv2.spatialGradient(gray)) > _MIN_GRADIENT)
        self._textured_fraction = float(is_textured.sum() / max(is_usable.sum(), 1))
        moving_columns = np.nonzero(is_textured & (np.abs(flow).max(2) > _MIN_FLOW_PX))[1]
        # In front of a plain wall, passers-by are most of the texture, but neither all of it nor the whole width.
        is_moving = len(moving_columns) > max(_MIN_MOVING_FRACTION * is_textured.sum(), _MIN_PIXEL_COUNT)
        if not (is_moving and moving_columns.std() > _MIN_MOVING_STD * gray.shape[1]):
            return log_colors - previous_log_colors
        self._shift = self._shift - np.median(flow[is_textured], 0) / max(gray.shape)
        # Interpolation blurs. If only one frame were warped, that bias would accumulate as a false drift.
        return _warp_log_colors(log_colors, -flow / 2) - _warp_log_colors(previous_log_colors, flow / 2)

    def _accumulate_gains(self, changes: Array) -> None:
        trimmed = _trim_outliers(changes[np.isfinite(changes[:, :, 0])], 0.1)
        if len(trimmed) <= _MIN_PIXEL_COUNT:
            return
        mean_change = trimmed.mean(0)  # A median would round a slow drift to zero.
        # Exposure changes all pixels equally. A large variance means that the frames are misaligned.
        if trimmed.std(0).max() < _MAX_LOG_GAIN_STD + 0.3 * np.abs(mean_change).max():
            self._log_gains = self._log_gains + mean_change
            deviations = np.nan_to_num(changes.clip(trimmed[0], trimmed[-1]) - mean_change)
            halves = cv2.resize(deviations, (2, _STRIP_COUNT), interpolation=cv2.INTER_AREA)
            self._imbalance = self._imbalance + halves[:, 1] - halves[:, 0]


def _warp_log_colors(log_colors: Array, offsets_px: Array) -> Array:
    y, x = np.indices(log_colors.shape[:2], np.float32)
    maps = x + offsets_px[:, :, 0], y + offsets_px[:, :, 1]
    return cv2.remap(log_colors, *maps, cv2.INTER_LINEAR, borderValue=(np.nan,) * 3)


def _trim_outliers(values: Array, fraction: float) -> Array:
    """Sort each column of the (N, 3) `values`, and drop `fraction` of the rows at each end."""
    count = int(fraction * len(values))
    return np.sort(values, 0)[count : len(values) - count]


def _measure_part_log_colors(image: Array, mask: Array, detection: Detection) -> Array:
    """Return `FrameStatistics.part_log_colors`. The parts are bands across the body's axis, between its joints."""
    y, x = np.nonzero(cv2.erode(mask, np.ones((3, 3), np.uint8)) > 200)
    heights = np.stack([x, y], 1) @ detection.box.up_px
    boundaries = detection.keypoints_px[_PART_BOUNDARY_LANDMARKS].mean(1) @ detection.box.up_px
    colors = np.full((len(boundaries), 3), np.nan)
    for index, (top, bottom) in enumerate(pairwise([np.inf, *boundaries])):
        is_inside = (bottom < heights) & (heights <= top)
        if is_inside.sum() >= _MIN_PART_PIXEL_COUNT:
            colors[index] = _trim_outliers(image[y[is_inside], x[is_inside]], 0.25).mean(0)
    return np.log(np.where((_PART_LINEAR_RANGE[0] < colors) & (colors < _PART_LINEAR_RANGE[1]), colors, np.nan))


def estimate_exposure_drift(statistics: Sequence[FrameStatistics]) -> Array | None:
    """Return (frames, 3) log gains relative to their median, or None if they are small or cannot be confirmed."""
    if len(statistics) < 3:
        return None
    log_gains = np.array([frame.log_gains for frame in statistics])
    log_gains -= np.median(log_gains, 0)
    is_drifting = np.ptp(log_gains, axis=0) > _MIN_LOG_DRIFT
    is_balanced = _is_balanced(log_gains, np.array([frame.log_gain_imbalance for frame in statistics]))
    is_textured = np.median([frame.textured_fraction for frame in statistics]) > _MIN_TEXTURED_FRACTION
    is_tracked = is_textured and np.diff([frame.shift for frame in statistics], axis=0).any(1).mean() > 0.5
    # Before an untracked wall the person confirms nothing: the light that brightens the wall may brighten them too.
    if not (is_drifting.any() and (is_balanced or is_tracked)):
        return None

    part_slopes, weights = _fit_part_slopes(log_gains, np.array([frame.part_log_colors for frame in statistics]))
    slopes = np.ma.filled(np.ma.average(part_slopes, 0, weights), 0)
    if is_balanced and slopes[is_drifting].min() > (_MIN_TEXTURED_SLOPE if is_textured else _MIN_SLOPE):
        return log_gains
    # Keep the fraction that all parts show. It fades out near their noise level, so that no channel switches abruptly.
    log_gains *= part_slopes.min(0).filled(0).clip(0, 1)
    log_gains *= (2 * (log_gains.std(0) / _PERSON_NOISE_STD - 1)).clip(0, 1)
    return log_gains if np.ptp(log_gains, axis=0).max() > _MIN_LOG_DRIFT else None


def _is_balanced(log_gains: Array, imbalance: Array) -> bool:
    """Return whether the (frames, strips, 3) `imbalance` is small relative to the (frames, 3) `log_gains`."""
    imbalance_std = np.median(imbalance, 1).std(0)
    limits = _MAX_IMBALANCE_RATIO * log_gains.std(0)
    return bool((imbalance_std < np.maximum(limits, min(_IMBALANCE_NOISE_STD, limits.max()))).all())


def _fit_part_slopes(log_gains: Array, part_log_colors: Array) -> tuple[np.ma.MaskedArray, np.ma.MaskedArray]:
    """Regress the (frames, parts, 3) `part_log_colors` on the (frames, 3) `log_gains`.

    Returns (parts, 3) slopes, masked where most colors are NaN, and their weights. A weight is the inverse variance of
    the residuals, so a shirt with a different back has little effect.
    """
    colors = np.ma.masked_invalid(part_log_colors).anom(0)
    gains = np.ma.array(np.broadcast_to(log_gains[:, None], colors.shape), mask=colors.mask).anom(0)
    slopes = np.ma.masked_where(colors.count(0) < len(colors) / 2, (gains * colors).mean(0) / gains.var(0))
    return slopes, 1 / ((colors - slopes * gains).var(0) + _MIN_RESIDUAL_STD**2)


def compensate_exposure(stream: Stream, frame_indices: Sequence[int], log_gains: Array) -> Stream:
    """Return `stream` with its frames divided by `log_gains`, which are interpolated between `frame_indices`."""

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        for frame in stream.read(indices):
            gains = np.exp([-np.interp(frame.index, frame_indices, channel) for channel in log_gains.T])
            yield replace(frame, image=cv2.transform(frame.image, np.diag(gains)))

    return replace(stream, read=read_frames)
