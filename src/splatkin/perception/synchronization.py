"""Detect videos that are offset in time, from the reprojection error of a moving person's keypoints.

Axes: T time shifts, F frames, K keypoints. Errors are fractions of the person's height. A stream's offset is the number
of frames by which it shows each event later than the others.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatkin.arrays import Array, sample_uniform_indices
from splatkin.body.landmarks import LANDMARK
from splatkin.body.skeleton import SIDES
from splatkin.camera import Camera
from splatkin.capture import Capture
from splatkin.capture.multiview import get_source_path
from splatkin.errors import SplatkinError
from splatkin.perception.detection import Detections
from splatkin.perception.triangulation import build_ray_equations, compute_rays, solve_ray_equations

_KEYPOINT_INDICES = [
    LANDMARK[f"{side}_{part}"] for side in SIDES for part in ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
]
_MAX_SHIFT_S = 2
_MAX_SHIFT_COUNT = 120  # In each direction. Above 60 fps, the shifts are several frames apart.
_MAX_FRAME_COUNT = 48  # A stream is compared in this many of its frames.
_MIN_FRAME_COUNT = 5
_MIN_OVERLAP_FRACTION = 0.25  # Of the compared frames, which must still have references after a shift.
_MAX_REFERENCE_COUNT = 4
_MAX_GAP_RATIO = 2  # Keypoints are not interpolated across a gap longer than this many median sampling intervals.
_MAX_RELIABLE_INTERVAL_S = 0.4  # With sparser samples, the movement of the limbs is aliased.
_MAX_ERROR = 0.15  # Errors are truncated here, so that a false detection has a bounded cost.
_MAX_SYNCHRONIZED_ERROR = 0.05  # A shift that leaves a larger error does not explain the disagreement.
_MAX_STEP_ERROR_RATIO = 0.9  # The search applies a shift that reduces a stream's error by this factor.
_MAX_STEP_COUNT = 12
# An offset is reported if it reduces its stream's error both by this factor and by this amount.
_MAX_ERROR_RATIO = 0.75
_MIN_ERROR_REDUCTION = 0.005


@dataclass(frozen=True, eq=False)
class _KeypointRays:
    """The rays through one person's keypoints in one stream."""

    frame_indices: Array  # (F,) ascending
    origin: Array  # (3,)
    directions: Array  # (F, K, 3) unit vectors
    weights: Array  # (F, K)
    angular_sizes: Array  # (F,): the person's height in radians.

    @staticmethod
    def from_detections(camera: Camera, detections: Detections) -> "_KeypointRays":
        keypoints_px = np.stack([detection.keypoints_px[_KEYPOINT_INDICES] for detection in detections.values()])
        weights = np.stack([detection.confidence[_KEYPOINT_INDICES] for detection in detections.values()]) + 0.01
        sizes_px = np.array([detection.size_px for detection in detections.values()])
        angular_sizes = sizes_px / camera.intrinsic[1, 1].item()
        return _KeypointRays(np.array(list(detections)), *compute_rays(camera, keypoints_px), weights, angular_sizes)

    def interpolate_equations(self, frame_indices: Array) -> tuple[Array, Array, Array]:
        """Return the ray equations at the (N,) `frame_indices`, and whether each is covered. The others are zero."""
        right = np.searchsorted(self.frame_indices, frame_indices).clip(1, len(self.frame_indices) - 1)
        left = right - 1
        gaps = np.diff(self.frame_indices)
        fractions = (frame_indices - self.frame_indices[left]) / gaps[left]
        is_covered = (fractions > 0) & (fractions < 1) & (gaps[left] <= _MAX_GAP_RATIO * np.median(gaps))
        is_covered |= np.isin(frame_indices, self.frame_indices)
        fractions = fractions.clip(0, 1)[:, None]
        weights = (1 - fractions) * self.weights[left] + fractions * self.weights[right]
        directions = (1 - fractions[..., None]) * self.directions[left] + fractions[..., None] * self.directions[right]
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        return *build_ray_equations(self.origin, directions, weights * is_covered[:, None]), is_covered


def check_synchronization(capture: Capture, detections: Sequence[Detections]) -> None:
    """Raise `SplatkinError` if one person's `detections` in each stream agree clearly better after shifts in time."""
    offsets = estimate_frame_offsets(capture, detections)
    if not any(offsets.values()):
        return
    names = {index: get_source_path(capture.streams[index]).name for index in offsets}
    reference_name = next(names[index] for index, offset in offsets.items() if not offset)
    causes = [
        f"{names[index]} is about {abs(offset)} frames ({abs(offset) / capture.primary.fps:.2f} s) "
        f"{'behind' if offset > 0 else 'ahead of'} {reference_name}"
        for index, offset in offsets.items()
        if offset
    ]
    min_offset = min(offsets.values())
    trims = [(names[index], offset - min_offset) for index, offset in offsets.items() if offset > min_offset]
    name, frame_count = trims[0]
    remedy = f'for example with `ffmpeg -i "{name}" -vf trim=start_frame={frame_count},setpts=PTS-STARTPTS -an OUTPUT`'
    if get_source_path(capture.primary).is_dir():
        remedy = "and renumber the remaining frames"
    interval_s = min(np.median(np.diff(list(detections[index]))) for index in offsets) / capture.primary.fps
    if interval_s > _MAX_RELIABLE_INTERVAL_S:
        remedy += (
            f". The sampled frames are {interval_s:.1f} s apart, so the offset may be wrong: measure it first with "
            "`splatkin track --start S --end S` on about ten seconds of movement"
        )
    raise SplatkinError(
        f"The videos in {capture.primary.path} are not synchronized: {', and '.join(causes)}. "
        f"Remove the first {', '.join(f'{count} frames of {name}' for name, count in trims)}, {remedy}."
    )


def estimate_frame_offsets(capture: Capture, detections: Sequence[Detections]) -> dict[int, int]:
    """Return the offsets by stream index, relative to their median. An offset without clear evidence is 0.

    Streams with too few `detections` are omitted.
    """
    rays = {
        index: _KeypointRays.from_detections(stream.camera, stream_detections)
        for index, (stream, stream_detections) in enumerate(zip(capture.streams, detections, strict=True))
        if stream.camera and len(stream_detections) >= _MIN_FRAME_COUNT
    }
    offsets = dict.fromkeys(rays, 0)
    if len(rays) < 2:
        return offsets
    max_shift = round(_MAX_SHIFT_S * capture.primary.fps)
    shifts = np.unique(np.linspace(-max_shift, max_shift, 2 * _MAX_SHIFT_COUNT + 1).round().astype(int))

    # Greedy coordinate descent, because several streams may be offset.
    for _ in range(_MAX_STEP_COUNT):
        error_ratio, offset, index = min((*_find_best_offset(rays, offsets, index, shifts), index) for index in rays)
        if error_ratio > _MAX_STEP_ERROR_RATIO:
            break
        offsets[index] = offset

    median_offset = statistics.median_low(offsets.values())

    def is_significant(index: int) -> bool:
        baseline_offsets = offsets | {index: median_offset}
        [error], [baseline] = _compare_offsets(rays, baseline_offsets, index, np.array([offsets[index]]))
        return bool(error < min(_MAX_ERROR_RATIO * baseline, baseline - _MIN_ERROR_REDUCTION, _MAX_SYNCHRONIZED_ERROR))

    return {index: offset - median_offset if is_significant(index) else 0 for index, offset in offsets.items()}


def _find_best_offset(
    rays: dict[int, _KeypointRays], offsets: dict[int, int], index: int, shifts: Array
) -> tuple[float, int]:
    """Return the factor by which the best of `shifts` reduces the error of stream `index`, and that shift."""
    errors, baselines = _compare_offsets(rays, offsets, index, shifts)
    ratios = (errors + 1e-6) / (baselines + 1e-6)
    best = np.where(ratios <= _MAX_STEP_ERROR_RATIO, errors, np.inf).argmin()
    return float(ratios[best]), int(shifts[best])


def _compare_offsets(
    rays: dict[int, _KeypointRays], offsets: dict[int, int], index: int, shifts: Array
) -> tuple[Array, Array]:
    """Return the (T,) mean errors of stream `index` at the offsets `shifts`, and the (T,) baselines at `offsets`.

    Each baseline covers the same frames as its error. Both are `_MAX_ERROR` where those frames are too few.
    """
    rows = np.array(sample_uniform_indices(len(rays[index].frame_indices), _MAX_FRAME_COUNT))
    frame_indices = rays[index].frame_indices[rows]
    all_errors = _compute_errors(rays, offsets, index, rows, np.append(shifts, offsets[index]))
    errors = all_errors[:-1]
    baseline = all_errors[-1]
    has_baseline = np.isfinite(baseline)
    is_common = np.isfinite(errors) & has_baseline
    counts = is_common.sum(1)
    is_sufficient = counts >= max(_MIN_FRAME_COUNT, _MIN_OVERLAP_FRACTION * has_baseline.sum())

    def average_frames(values: Array) -> Array:
        return np.where(is_sufficient, np.where(is_common, values, 0).sum(1) / counts.clip(1), _MAX_ERROR)

    if not is_sufficient.any():
        return average_frames(errors), average_frames(baseline)
    # For a static person, a shift can lower the error by skipping an interval in which a reference has false
    # detections. So it must also improve on the baseline in the reference frames that it uses.
    paired_frames = frame_indices - shifts[:, None] + offsets[index]
    reference_baselines = np.interp(paired_frames, frame_indices[has_baseline], baseline[has_baseline])
    return average_frames(errors), np.minimum(average_frames(baseline), average_frames(reference_baselines))


def _compute_errors(
    rays: dict[int, _KeypointRays], offsets: dict[int, int], index: int, rows: Array, shifts: Array
) -> Array:
    """Return the (T, F) errors of the `rows` of stream `index` at the offsets `shifts`, or NaN without references.

    The references are the other streams with the most detections, at their `offsets`.
    """
    tested = rays[index]
    times, time_indices = np.unique(tested.frame_indices[rows] - shifts[:, None], return_inverse=True)
    references = sorted(rays.keys() - {index}, key=lambda other: -len(rays[other].frame_indices))
    min_count = len(rays[references[0]].frame_indices) / 2
    matrices, vectors, is_covered = zip(
        *(
            rays[other].interpolate_equations(times + offsets[other])
            for other in references[:_MAX_REFERENCE_COUNT]
            if len(rays[other].frame_indices) >= min_count
        ),
        strict=True,
    )
    # The tested stream is triangulated too, because a single reference does not determine the depth.
    weights = tested.weights[rows]
    tested_matrices, tested_vectors = build_ray_equations(tested.origin, tested.directions[rows], weights)
    points_world = solve_ray_equations(
        np.sum(matrices, 0)[time_indices] + tested_matrices, np.sum(vectors, 0)[time_indices] + tested_vectors
    )
    directions = points_world - tested.origin
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True) + 1e-12
    angles = np.linalg.norm(directions - tested.directions[rows], axis=-1)
    errors = (angles / tested.angular_sizes[rows, None]).clip(max=_MAX_ERROR)
    # The residual depends on which references cover a frame, so only the most frequent nonempty subset is used.
    subset_masks = np.packbits(is_covered, axis=0, bitorder="little")[0, time_indices]
    is_valid = subset_masks == 1 + np.bincount(subset_masks.ravel(), minlength=2)[1:].argmax()
    return np.where(is_valid, (errors * weights).sum(-1) / weights.sum(-1), np.nan)
