"""The detection stage: find the selected people in every stream, with their keypoints in each sampled frame."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from splatkin.capture import Capture, Stream
from splatkin.errors import SplatkinError
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.perception.association import associate_across_cameras, remove_inconsistent_detections
from splatkin.perception.background_motion import BackgroundTracker
from splatkin.perception.box import RotatedBox
from splatkin.perception.cuts import CutDetector
from splatkin.perception.detection import Detection, Detections, FrameStatistics
from splatkin.perception.detector import KeypointDetector
from splatkin.perception.flip_correction import LeftRightCorrector
from splatkin.perception.identity import Candidate, IdentityTracker, Keyframes, detect_candidates
from splatkin.perception.selection import FrameSelection, Selection, sample_frames
from splatkin.perception.shots import Shot, list_excluded_frames, select_shots
from splatkin.perception.synchronization import check_synchronization
from splatkin.perception.underexposure import apply_gain, estimate_gain
from splatkin.progress import track_progress

_KEYFRAME_COUNT = 10  # People are chosen in this many frames.
_MIN_CONSISTENT_FRACTION = 0.5  # Of the best stream's detections. A stream with fewer may be offset in time.
_MAX_ASSOCIATION_ROUNDS = 64
_MIN_KEYFRAME_FRACTION = 0.4  # Someone in fewer of the keyframes is a passer-by.
_RESAMPLE_BELOW_FRACTION = 0.6  # For a person in fewer of the frames, the intervals that show them are sampled again.


@dataclass(frozen=True, eq=False)
class CaptureDetections:
    frames: FrameSelection
    people: list[tuple[Detections, ...]]  # Indexed by person, the most salient first, and then by stream.
    gains: list[float]  # For each stream: the factor by which it was brightened.
    shots: list[Shot] = field(default_factory=list)  # Empty unless a shot is excluded.


def detect_people(
    capture: Capture, selection: Selection, detector: KeypointDetector, cache: StageCache = NO_CACHE
) -> CaptureDetections:
    """Detect the people of `selection`. A capture that lists its people gets empty detections for each of them.

    Underexposed streams are brightened first. If the capture has cuts, only shots that continue each other are used.
    """
    if capture.primary.people:
        frames = selection.select_frames(range(len(capture)), len(capture.streams))
        people: list[tuple[Detections, ...]] = [tuple({} for _ in capture.streams) for _ in capture.primary.people]
        return CaptureDetections(frames, people, [1.0] * len(capture.streams))
    classes = CaptureDetections, FrameSelection, Detection, RotatedBox, FrameStatistics, Shot
    return cache.load_or_compute("keypoints", lambda: _detect_in_usable_frames(capture, selection, detector), *classes)


def _detect_in_usable_frames(capture: Capture, selection: Selection, detector: KeypointDetector) -> CaptureDetections:
    """Detect in evenly sampled frames, and then again in the usable intervals if much of the capture is not usable."""
    # A data set with a camera and poses is used as it is: it has no cuts, and its protocol scores its own pixels.
    is_dataset = capture.primary.has_world_poses
    gains = [1.0 if is_dataset else estimate_gain(stream) for stream in capture.streams]
    capture = Capture(tuple(map(apply_gain, capture.streams, gains)))
    all_frames = range(len(capture))
    frames = selection.select_frames(all_frames, len(capture.streams))
    cut_detector = CutDetector(capture.primary)
    people = _detect_in_frames(capture, frames, detector, selection, cut_detector)
    if not people:
        return CaptureDetections(frames, people, gains)

    shots = [] if is_dataset else select_shots(capture.primary, cut_detector.find_cuts(), people[0][0])
    is_usable = ~np.isin(all_frames, list(list_excluded_frames(shots)))
    if selection.person != "all" and len(frames.sampled) < len(capture):
        is_detected = np.isin(frames.sampled, [index for detections in people[0] for index in detections])
        if 0 < is_detected[is_usable[frames.sampled]].mean() < _RESAMPLE_BELOW_FRACTION:
            is_usable &= np.interp(all_frames, frames.sampled, is_detected) > 0
    if is_usable.all():
        return CaptureDetections(frames, people, gains)

    resampled = selection.select_frames(np.flatnonzero(is_usable).tolist(), len(capture.streams))
    people = _detect_in_frames(capture, resampled, detector, selection, None)
    # Sampled frames without a detection are invalid in the motion, which must hold up to the ends of an excluded shot.
    shot_ends = [index for shot in shots if shot.mismatch for index in (shot.start, shot.stop - 1)]
    sampled = sorted({*resampled.sampled, *shot_ends, *(index for index in frames.sampled if not is_usable[index])})
    return CaptureDetections(replace(resampled, sampled=sampled), people, gains, shots)


def _detect_in_frames(
    capture: Capture,
    frames: FrameSelection,
    detector: KeypointDetector,
    selection: Selection,
    cut_detector: CutDetector | None,
) -> list[tuple[Detections, ...]]:
    """Return the detections by person and then by stream. `cut_detector` gets the frames of the first stream."""
    frame_indices = frames.sampled
    masked_frames = set(frames.sampled if selection.keep_all_masks else frames.matted)
    keyframe_indices = sample_frames(frame_indices, _KEYFRAME_COUNT)
    keyframes = [
        {frame.index: detect_candidates(detector, frame) for frame in stream.read(keyframe_indices)}
        for stream in capture.streams
    ]
    people: list[tuple[Detections, ...]] = []
    assigned: set[Candidate] = set()

    def detect_person(trackers: list[IdentityTracker | None]) -> tuple[Detections, ...]:
        detections = [
            _detect_in_stream(
                stream,
                frame_indices,
                detector,
                tracker,
                masked_frames,
                [other[index] for other in people],
                cut_detector if index == 0 else None,
            )
            if tracker
            else {}
            for index, (stream, tracker) in enumerate(zip(capture.streams, trackers, strict=True))
        ]
        consistent = remove_inconsistent_detections(capture, detections)
        if capture.primary.has_world_poses:
            return consistent
        check_synchronization(capture, detections)
        # In a stream with a large time offset, association selects nobody or the wrong candidate. So for the first
        # person, a stream that mostly disagrees with the others is checked again with its most salient person.
        min_count = 0 if people else _MIN_CONSISTENT_FRACTION * max(map(len, consistent))
        redetected = {
            index: _detect_most_salient(stream, keyframes[index], frame_indices, detector)
            for index, stream in enumerate(capture.streams)
            if len(consistent[index]) < min_count and any(keyframes[index].values())
        }
        if redetected:
            check_synchronization(capture, [redetected.get(index, other) for index, other in enumerate(detections)])
        return consistent

    if selection.person != "all":
        trackers, assigned = associate_across_cameras(capture, keyframes, detector, selection.person, assigned)
        people.append(detect_person(trackers))
    else:
        for _ in range(_MAX_ASSOCIATION_ROUNDS):
            trackers, candidates = associate_across_cameras(capture, keyframes, detector, None, assigned)
            if not candidates:
                break
            assigned |= candidates
            keyframe_count = sum(
                any(candidates.intersection(groups.get(index, [])) for groups in keyframes) for index in keyframes[0]
            )
            if keyframe_count >= _MIN_KEYFRAME_FRACTION * len(keyframes[0]):
                people.append(detect_person(trackers))
        # Someone who looks different from behind can be found twice. The second track gets few frames.
        min_frame_count = _MIN_KEYFRAME_FRACTION / 2 * len(frame_indices)
        people = [person for person in people if len(set().union(*person)) >= min_frame_count]

    has_candidates = any(group for groups in keyframes for group in groups.values())
    if len(capture.streams) > 1 and has_candidates and not assigned and not capture.primary.motion:
        raise SplatkinError(
            f"No two cameras in {capture.primary.path} agree on where the person is. Check that the calibration "
            "belongs to these videos, that each video is named after its camera, and that they start together."
        )
    return people


def _detect_most_salient(
    stream: Stream, keyframes: Keyframes, frame_indices: Sequence[int], detector: KeypointDetector
) -> Detections:
    """Track the most salient person in `stream`, regardless of the other streams."""
    tracker = IdentityTracker(detector)
    tracker.select_target(keyframes)
    return _detect_in_stream(stream, frame_indices, detector, tracker, (), [], None)


def _detect_in_stream(
    stream: Stream,
    frame_indices: Sequence[int],
    detector: KeypointDetector,
    tracker: IdentityTracker,
    masked_frames: Container[int],
    other_people: Sequence[Detections],
    cut_detector: CutDetector | None,
) -> Detections:
    corrector = LeftRightCorrector()
    background = BackgroundTracker()
    detections = {}
    for frame in track_progress(stream.read(frame_indices), "Detecting the person", len(frame_indices)):
        if cut_detector:
            cut_detector.update(frame)
        assigned = [other[frame.index] for other in other_people if frame.index in other]
        if detection := tracker.update(frame, assigned):
            detections[frame.index] = replace(
                detector.detect_hands_and_face(frame.image, detection),
                mask=detection.mask if frame.index in masked_frames else None,
                predicted_box=None,
                statistics=background.update(frame.image, detection),
            )
            corrector.update(detections[frame.index], stream.times_s[frame.index])
    tracker.check_target_found()
    return dict(zip(detections, corrector.backtrack(list(detections.values())), strict=True))
