"""Find hard cuts and dissolves in a stream, and decide whether two frames come from the same camera position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.capture import Frame, Stream

_THUMBNAIL_SIZE = (96, 96)
_BACKGROUND_FRACTION = 0.6  # The pixels that change least are taken to be background.
_NEIGHBOR_COUNT = 5  # On each side of a change, for its baseline.
_HISTOGRAM_BINS = 8
_NOISE_FLOOR = np.array([0.01, 0.004, 0.02])  # Of each measure of `_measure_change`.
_DUPLICATE_CHANGE = 0.002  # Of the whole image. A frame that changes less repeats the previous one.
_CANDIDATE_RATIO = 1.8  # A change between sampled frames that exceeds its baseline by this is examined frame by frame.
_CANDIDATE_CHANGE = 0.15  # So is any larger change of the whole image, since differences saturate.
_CUT_RATIO = 2.0  # Low, because `select_shots` joins shots again if nothing differs between them.
_MIN_CUT_CHANGE = np.array([0.04, 0.02, 0.15])  # In any measure. Compression keyframes and flicker change less.
_DISSOLVE_STEP_S = 1.0  # Dissolves are searched for between frames this far apart.
_MIN_DISSOLVE_CHANGE = 0.04  # Of the whole image. Smaller changes are linear in any slow motion.
_MAX_BLEND_RESIDUAL = 0.35  # Of a dissolve's middle frame from a blend of its ends, relative to their difference.
_MAX_STATIC_CHANGE = 0.02  # Of the most similar pixels of aligned frames from one camera position.
_STATIC_FRACTION = 0.4  # A person who is near the camera and moves fast can change all other pixels.
_MIRROR_RATIO = 0.6  # Two frames are mirrored if flipping one reduces their change to this fraction.


@dataclass(frozen=True, eq=False)
class Cut:
    start: int  # One past the last frame of the shot before it.
    stop: int  # The first frame of the shot after it. Equal to `start` for a hard cut.
    before: Array  # Thumbnails of the frames on either side.
    after: Array


class _ChangeSeries:
    """The change between each frame and the previous one."""

    def __init__(self) -> None:
        self.frame_indices: list[int] = []
        self.changes: list[Array] = []
        self._previous: Array | None = None

    def append(self, frame_index: int, thumbnail: Array) -> None:
        if self._previous is not None:
            self.changes.append(_measure_change(self._previous, thumbnail))
        self.frame_indices.append(frame_index)
        self._previous = thumbnail


class CutDetector:
    """Takes sampled frames of `stream` in order, and then reads only the intervals in which they change abruptly."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._sampled = _ChangeSeries()
        self._coarse = _ChangeSeries()

    def update(self, frame: Frame) -> None:
        """A `frame` that does not follow the previous one is ignored."""
        if self._sampled.frame_indices and frame.index <= self._sampled.frame_indices[-1]:
            return
        thumbnail = make_thumbnail(frame.image)
        self._sampled.append(frame.index, thumbnail)
        times_s, coarse_indices = self._stream.times_s, self._coarse.frame_indices
        if not coarse_indices or times_s[frame.index] - times_s[coarse_indices[-1]] >= _DISSOLVE_STEP_S:
            self._coarse.append(frame.index, thumbnail)

    def find_cuts(self) -> list[Cut]:
        """Return the hard cuts and the dissolves, in order."""
        cuts = _find_hard_cuts(self._stream, self._sampled)
        for first, last in _list_dissolve_candidates(self._coarse):
            if not any(first < cut.stop <= last for cut in cuts) and (cut := _find_dissolve(self._stream, first, last)):
                cuts.append(cut)
        cuts.sort(key=lambda cut: cut.start)
        # A flash gives a shot without a sampled frame, in which nothing could show that the person is the same.
        counts = np.diff(np.searchsorted(self._sampled.frame_indices, [*(cut.stop for cut in cuts), len(self._stream)]))
        return [
            cut
            for cut, count in zip(cuts, counts, strict=True)
            if count or not is_same_viewpoint(cut.before, cut.after)
        ]


def _find_hard_cuts(stream: Stream, sampled: _ChangeSeries) -> list[Cut]:
    """A cut is a change that is large relative to its neighbors, so a sequence of unrelated stills has none."""
    ratios = _compute_ratios(sampled.changes)
    candidates: set[int] = set()
    for row, change in enumerate(sampled.changes):
        if ratios[row] > _CANDIDATE_RATIO or change[0] > _CANDIDATE_CHANGE:
            candidates.update(range(sampled.frame_indices[row] + 1, sampled.frame_indices[row + 1] + 1))
    offsets = range(-_NEIGHBOR_COUNT - 1, _NEIGHBOR_COUNT + 1)
    window = {index + offset for index in candidates for offset in offsets}.intersection(range(len(stream)))
    dense = _ChangeSeries()
    for frame in stream.read(sorted(window)):
        dense.append(frame.index, make_thumbnail(frame.image))
    ratios = _compute_ratios(dense.changes)
    pairs = [
        (dense.frame_indices[row], dense.frame_indices[row + 1])
        for row in np.flatnonzero(ratios > _CUT_RATIO)
        if dense.frame_indices[row + 1] in candidates
    ]
    thumbnails = _read_thumbnails(stream, (index for pair in pairs for index in pair))
    # In a damaged video, a frame that decodes in sequence may not decode after a seek.
    cuts = [
        Cut(after, after, thumbnails[before], thumbnails[after])
        for before, after in pairs
        if {before, after} <= thumbnails.keys()
    ]
    return [
        cut
        for cut in cuts
        if (_measure_change(cut.before, cut.after) > _MIN_CUT_CHANGE).any() or is_mirrored(cut.before, cut.after)
    ]


def _list_dissolve_candidates(coarse: _ChangeSeries) -> list[tuple[int, int]]:
    """Return the first and last frame of each interval around an unusually large change, with overlaps merged."""
    intervals: list[tuple[int, int]] = []
    for row, (change, ratio) in enumerate(zip(coarse.changes, _compute_ratios(coarse.changes), strict=True)):
        if ratio > _CANDIDATE_RATIO and change[0] > _MIN_DISSOLVE_CHANGE:
            first = coarse.frame_indices[max(row - 1, 0)]
            last = coarse.frame_indices[min(row + 2, len(coarse.changes))]
            if intervals and first < intervals[-1][1]:
                first, _ = intervals.pop()
            intervals.append((first, last))
    return intervals


def _find_dissolve(stream: Stream, first: int, last: int) -> Cut | None:
    """Return the dissolve between the frames `first` and `last`, or None if they differ by motion."""
    ends = _read_thumbnails(stream, (first, last))
    if len(ends) < 2:
        return None
    weights = {
        frame.index: _fit_blend_weight(make_thumbnail(frame.image), ends[first], ends[last])
        for frame in stream.read(range(first, last + 1))
    }
    # The frames in which the blend's weight passes 0.25, 0.5 and 0.75 give its extent, if it is linear.
    early, middle, late = (
        next((index for index, weight in weights.items() if weight >= level), last) for level in (0.25, 0.5, 0.75)
    )
    margin = (late - early) // 2 + 2
    frame_indices = max(early - margin, first), middle, min(late + margin, last)
    thumbnails = _read_thumbnails(stream, frame_indices)
    if len(thumbnails) < 3:
        return None
    before, blend, after = thumbnails.values()
    weight = _fit_blend_weight(blend, before, after)
    residual = np.abs(blend - before - weight * (after - before)).mean()
    change = np.abs(after - before).mean()
    if not (0.2 < weight < 0.8 and change > _MIN_DISSOLVE_CHANGE and residual < _MAX_BLEND_RESIDUAL * change):
        return None
    return Cut(frame_indices[0] + 1, frame_indices[2], before, after)


def _fit_blend_weight(image: Array, start: Array, end: Array) -> float:
    """Return the weight of `end` in the least-squares blend of `start` and `end` that approximates `image`."""
    return float(np.vdot(image - start, end - start) / max(np.square(end - start).sum(), 1e-9))


def make_thumbnail(image: Array) -> Array:
    """Return a small float32 copy of `image` with a median of about 1 in each channel, which cancels the exposure."""
    stride = max(min(image.shape[:2]) // (4 * _THUMBNAIL_SIZE[0]), 1)
    thumbnail = cv2.resize(image[::stride, ::stride], _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
    return thumbnail / (np.median(thumbnail, (0, 1)).clip(min=16))


def is_same_viewpoint(first: Array, second: Array) -> bool:
    """Return whether the backgrounds of two thumbnails are equal up to a small shift."""
    if _measure_change(first, second)[0] < _MIN_CUT_CHANGE[0]:
        return True
    (x, y), _ = cv2.phaseCorrelate(first.mean(2), second.mean(2), cv2.createHanningWindow(_THUMBNAIL_SIZE, cv2.CV_32F))
    affine = np.array([[1, 0, x], [0, 1, y]])
    shifted = cv2.warpAffine(first, affine, _THUMBNAIL_SIZE, borderMode=cv2.BORDER_REPLICATE)
    changes = (_average_smallest(np.abs(image - second).mean(2), _STATIC_FRACTION) for image in (first, shifted))
    return min(changes) < _MAX_STATIC_CHANGE


def is_mirrored(first: Array, second: Array) -> bool:
    """Return whether the thumbnail `second` matches the mirror image of `first` far better than `first` itself."""
    flipped, direct = (_measure_change(image, second) + _NOISE_FLOOR / 4 for image in (first[:, ::-1], first))
    return bool((flipped < _MIRROR_RATIO * direct).any())


def _measure_change(first: Array, second: Array) -> Array:
    """Return three measures of change between two thumbnails.

    They are the mean absolute differences of the whole image and of the background, and the Hellinger distance of the
    color histograms, which ignores motion and responds to a new color in a small region.
    """
    differences = np.abs(first - second).mean(2)
    histogram_distance = cv2.compareHist(_compute_histogram(first), _compute_histogram(second), cv2.HISTCMP_HELLINGER)
    return np.array([differences.mean(), _average_smallest(differences, _BACKGROUND_FRACTION), histogram_distance])


def _average_smallest(values: Array, fraction: float) -> float:
    count = int(fraction * values.size)
    return float(np.partition(values, count, axis=None)[:count].mean())


def _compute_histogram(thumbnail: Array) -> Array:
    # The offset centers a bin on the median color, so that noise does not move a plain background between bins.
    levels = thumbnail / (1 + thumbnail) + np.float32(0.5 / _HISTOGRAM_BINS)
    return cv2.calcHist([levels], [0, 1, 2], None, [_HISTOGRAM_BINS] * 3, [0, 1] * 3).ravel()


def _compute_ratios(changes: Sequence[Array]) -> Array:
    """Return the ratio of each of `changes` to the third largest of its neighbors, which tolerates two other cuts.

    Duplicate frames are not neighbors, or each step of a slideshow or an upsampled video would be a cut.
    """
    rows = [row for row, change in enumerate(changes) if change[0] > _DUPLICATE_CHANGE]
    ratios = np.zeros(len(changes))
    for position, row in enumerate(rows):
        nearby = rows[max(position - _NEIGHBOR_COUNT, 0) : position + _NEIGHBOR_COUNT + 1]
        neighbors = [changes[other] for other in nearby if other != row]
        baseline = np.sort(neighbors, 0)[-3] if len(neighbors) >= 3 else 0
        ratios[row] = (changes[row] / (baseline + _NOISE_FLOOR)).max()
    return ratios


def _read_thumbnails(stream: Stream, frame_indices: Iterable[int]) -> dict[int, Array]:
    return {frame.index: make_thumbnail(frame.image) for frame in stream.read(sorted(set(frame_indices)))}
