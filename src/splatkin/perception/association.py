"""Decide which candidates in different streams are the same person."""

from collections.abc import Sequence
from itertools import combinations, product
from operator import itemgetter

from splatkin.camera import Camera
from splatkin.capture import Capture
from splatkin.perception.detection import Detection, Detections
from splatkin.perception.detector import KeypointDetector
from splatkin.perception.identity import Candidate, IdentityTracker, Keyframes
from splatkin.perception.triangulation import compute_reprojection_error, triangulate_keypoints

# Reprojection errors, as fractions of the person's height.
_TYPICAL_ERROR = 0.02
_MAX_ERROR = 0.05
_PAIRED_STREAM_COUNT = 3  # Each stream is triangulated with this many of the following ones.


def associate_across_cameras(
    capture: Capture,
    keyframes: Sequence[Keyframes],
    detector: KeypointDetector,
    person: int | None,
    assigned: set[Candidate],
) -> tuple[list[IdentityTracker | None], set[Candidate]]:
    """Choose one person who is not `assigned`, in the `keyframes` of each stream.

    That is `person`, counted from the left in the first stream, or by default the most salient one in all streams.
    Returns a tracker for each stream, None where the stream does not show the person, and the person's candidates.
    """
    if len(capture.streams) == 1:  # The tracker can still choose in a later frame, if the keyframes show nobody.
        tracker = IdentityTracker(detector, person)
        return [tracker], set(tracker.select_target(keyframes[0], None, assigned))
    cameras = [stream.camera for stream in capture.streams if stream.camera]

    def find_consistent_candidates(required: list[Candidate] | None) -> set[Candidate]:
        consistent = set()
        for frame_index in keyframes[0]:
            groups = [
                [candidate for candidate in stream_keyframes.get(frame_index, []) if candidate not in assigned]
                for stream_keyframes in keyframes
            ]
            consistent.update(_find_most_salient_person(cameras, groups, required))
        return consistent

    # One stream chooses first, so that all agree.
    eligible = None if person else find_consistent_candidates(None)
    eligible_counts = [
        sum(candidate in (eligible or ()) for group in stream_keyframes.values() for candidate in group)
        for stream_keyframes in keyframes
    ]
    lead_index = eligible_counts.index(max(eligible_counts))
    trackers = [IdentityTracker(detector, None if index else person) for index in range(len(keyframes))]
    lead_candidates = trackers[lead_index].select_target(keyframes[lead_index], eligible, assigned)
    trackers[lead_index].check_target_found()
    eligible = find_consistent_candidates(lead_candidates)
    selections = [
        lead_candidates if index == lead_index else tracker.select_target(keyframes[index], eligible, assigned)
        for index, tracker in enumerate(trackers)
    ]
    active_trackers = [tracker if selected else None for tracker, selected in zip(trackers, selections, strict=True)]
    return active_trackers, {candidate for selected in selections for candidate in selected}


def remove_inconsistent_detections(capture: Capture, detections: Sequence[Detections]) -> tuple[Detections, ...]:
    """Return one person's `detections` in each stream, without those that the other streams contradict."""
    consistent = tuple(dict(stream_detections) for stream_detections in detections)
    for frame_index in set().union(*detections):
        views = {
            stream_index: (stream.camera, detections[stream_index][frame_index])
            for stream_index, stream in enumerate(capture.streams)
            if stream.camera and frame_index in detections[stream_index]
        }
        for stream_index in views.keys() - _find_inlier_streams(views):
            del consistent[stream_index][frame_index]
    return consistent


def _find_most_salient_person(
    cameras: list[Camera], groups: list[list[Candidate]], required: list[Candidate] | None
) -> list[Candidate]:
    """Return one person's candidates among `groups`, one group for each camera. They include one of `required`.

    Any two people of equal size triangulate plausibly in two cameras at equal height, so the saliency is weighted by
    the reprojection error.
    """
    best: tuple[float, list[Candidate]] = 0, []
    occupied = [index for index, group in enumerate(groups) if group]
    for position, a in enumerate(occupied):
        for b in occupied[position + 1 : position + 1 + _PAIRED_STREAM_COUNT]:
            for first, second in product(groups[a], groups[b]):
                points = triangulate_keypoints([(cameras[a], first.detection), (cameras[b], second.detection)])
                scores = {}
                for index in occupied:
                    errors = {
                        candidate: compute_reprojection_error(points, cameras[index], candidate.detection)
                        for candidate in groups[index]
                    }
                    nearest, error = min(errors.items(), key=itemgetter(1))
                    if error < _MAX_ERROR:
                        scores[nearest] = nearest.saliency / (1 + (error / _TYPICAL_ERROR) ** 2)
                if len(scores) > 1 and (required is None or scores.keys() & required):
                    best = max(best, (sum(scores.values()), list(scores)), key=itemgetter(0))
    return best[1]


def _find_inlier_streams(views: dict[int, tuple[Camera, Detection]]) -> set[int]:
    """Drop the worst of `views` until the rest agree. If the last two disagree, both are dropped."""

    def compute_max_error(stream_indices: Sequence[int]) -> float:
        selected = [views[index] for index in stream_indices]
        points = triangulate_keypoints(selected)
        return max(compute_reprojection_error(points, camera, detection) for camera, detection in selected)

    inliers = tuple(views)
    while len(inliers) > 1 and compute_max_error(inliers) > _MAX_ERROR:
        inliers = min(combinations(inliers, len(inliers) - 1), key=compute_max_error) if len(inliers) > 2 else ()
    return set(inliers)
