"""Track one person's identity among several, by their position, velocity and appearance."""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.capture import Frame
from splatkin.errors import SplatkinError
from splatkin.perception.appearance import compute_descriptor, compute_similarity
from splatkin.perception.box import RotatedBox
from splatkin.perception.detection import Detection
from splatkin.perception.detector import KeypointDetector
from splatkin.perception.look_alikes import LookAlikeTracker

# Thresholds on appearance similarity, from 0 to 1.
_REDUNDANT_SIMILARITY = 0.95  # Above this, a descriptor adds nothing to the gallery.
_CONFIDENT_SIMILARITY = 0.8  # Above this, the detector does not search the frame for other people.
_REID_SIMILARITY = 0.7  # Required of a candidate beyond `_MAX_BOX_DISTANCE`.
_MATCH_SIMILARITY = 0.6
_MIN_SIMILARITY = 0.3

_MAX_BOX_DISTANCE = 0.2
_PROXIMITY_WEIGHT = 0.2
_DUPLICATE_DISTANCE = 0.06  # As a fraction of the box's side.
_SEARCH_INTERVAL = 15  # Frames between searches of the whole frame.
_MAX_CANDIDATES = 16
_MAX_GALLERY_SIZE = 64


@dataclass(frozen=True, eq=False)
class Candidate:
    detection: Detection  # Without hands and face.
    descriptor: Array
    saliency: float  # The box's side, weighted by 1 at the frame's center and by 0.5 at its edges.

    def compute_similarity(self, gallery: Iterable[Array]) -> float:
        # A head alone has no descriptor, which must not rule the candidate out.
        return compute_similarity(self.descriptor, gallery, default=_REID_SIMILARITY)

    def score_match(self, gallery: Iterable[Array], last_box: RotatedBox) -> float:
        """Add a bonus for being near `last_box` to the similarity, which decides between people dressed alike."""
        distance = last_box.compute_distance(self.detection.box)
        return self.compute_similarity(gallery) + _PROXIMITY_WEIGHT / (1 + (distance / _MAX_BOX_DISTANCE) ** 2)

    def is_duplicate(self, other: Detection) -> bool:
        box = self.detection.box
        distances_px = np.linalg.norm(self.detection.keypoints_px - other.keypoints_px, axis=1)[landmarks.BODY]
        has_same_keypoints = bool(np.median(distances_px) < _DUPLICATE_DISTANCE * box.side_px)
        return has_same_keypoints or box.compute_distance(other.box) < _DUPLICATE_DISTANCE

    def is_inverted_duplicate(self, other: "Candidate") -> bool:
        """The networks sometimes find a second person, upside down, in the legs of the upright `other`."""
        box, other_box = self.detection.box, other.detection.box
        is_near = np.linalg.norm(box.center_px - other_box.center_px) < 0.3 * other_box.side_px
        return bool(is_near and box.up_px[1] > 0 > other_box.up_px[1])


Keyframes = dict[int, list[Candidate]]
"""Every candidate in a few frames of one stream, by frame index."""


def detect_candidates(
    detector: KeypointDetector, frame: Frame, known: Sequence[Candidate] = (), tiled: bool = True
) -> list[Candidate]:
    """Return the `known` candidates and every other person in `frame`."""
    candidates = list(known)
    for box in detector.detect_boxes(frame.image, tiled)[:_MAX_CANDIDATES]:
        if any(box.compute_distance(candidate.detection.next_box) < 0.1 for candidate in candidates):
            continue
        new = _detect_candidate(detector, frame, box)
        if new and not any(new.is_duplicate(candidate.detection) for candidate in candidates):
            candidates.append(new)
    return [candidate for candidate in candidates if not any(map(candidate.is_inverted_duplicate, candidates))]


class IdentityTracker:
    """Tracks `person`, counted from the left from 1, or by default the most salient one. Frames must be in order."""

    def __init__(self, detector: KeypointDetector, person: int | None = None) -> None:
        if person is not None and person < 1:
            raise SplatkinError(f"There is no person {person}. They are counted from the left, from 1.")
        self._detector = detector
        self._person = person
        self._max_candidate_count = 0
        self._gallery: list[Array] = []
        self._distractors: deque[Array] = deque(maxlen=_MAX_GALLERY_SIZE)
        self._look_alikes = LookAlikeTracker()
        self._last_box: RotatedBox | None = None
        self._is_in_view = False
        self._frame_count = 0
        self._unmatched_frame_count = 0

    def select_target(
        self, keyframes: Keyframes, eligible: Container[Candidate] | None = None, assigned: Container[Candidate] = ()
    ) -> list[Candidate]:
        """Choose the person to track, and return their candidate in each of the `keyframes` that has one.

        At least one of those candidates is `eligible`, and none is `assigned`. If this is not called or returns
        nothing, `update` chooses in the first frame that allows it.
        """
        groups = list(filter(None, keyframes.values()))
        options = [
            candidate
            for group in groups
            for candidate in group
            if (eligible is None or candidate in eligible) and candidate not in assigned
        ]
        largest_group: list[Candidate] = max(groups, key=len, default=[])
        self._max_candidate_count = max(self._max_candidate_count, len(largest_group))
        if len(largest_group) < (self._person or 1) or not options:
            return []

        if self._person:
            left_to_right = sorted(largest_group, key=lambda candidate: candidate.detection.box.center_px[0])
            matches = _match_in_groups(left_to_right[self._person - 1], groups, assigned)
        else:
            matches = max(
                (_match_in_groups(option, groups, assigned) for option in options),
                key=lambda matches: sum(match.saliency for match, _ in matches if match in options),
            )
        self._last_box = matches[0][0].detection.box
        # Only a candidate in the same frame is certainly someone else. The rest may be the target's own back.
        self._distractors.extend(other.descriptor for match, group in matches for other in group if other is not match)
        # A match that was alone in its frame may be someone else, possibly in front of the target.
        certain = [match.descriptor for match, group in matches if len(group) > 1]
        self._gallery = certain + [
            match.descriptor
            for match, group in matches
            if len(group) == 1 and match.compute_similarity(certain) >= match.compute_similarity(self._distractors)
        ]
        return [match for match, _ in matches]

    def update(self, frame: Frame, assigned: Sequence[Detection] = ()) -> Detection | None:
        """Return the target's detection in `frame`, or None. `assigned` are other people's detections in it."""
        if not self._gallery:
            self.select_target({frame.index: detect_candidates(self._detector, frame, tiled=not self._is_in_view)})
        if self._last_box is None:
            return None
        self._frame_count += 1
        predicted_box = self._look_alikes.predict_target_box(frame.index)
        expected_box = predicted_box or self._last_box
        candidates = self._find_candidates(frame, expected_box, assigned, force_search=predicted_box is not None)
        similar = [
            candidate for candidate in candidates if candidate.compute_similarity(self._gallery) > _REID_SIMILARITY
        ]
        similar_boxes = [candidate.detection.next_box for candidate in similar]
        excluded = [similar[index] for index in self._look_alikes.find_look_alikes(frame.index, similar_boxes)]
        excluded += [candidate for candidate in candidates if any(map(candidate.is_duplicate, assigned))]
        target = self._match_target(candidates, excluded, expected_box)
        other_boxes = [candidate.detection.next_box for candidate in similar if candidate.detection is not target]
        self._look_alikes.update(frame.index, target.next_box if target else None, other_boxes)
        return target

    def _match_target(
        self, candidates: list[Candidate], excluded: Container[Candidate], last_box: RotatedBox
    ) -> Detection | None:
        """Return the target's detection among the `candidates` that are not `excluded`, and update the galleries."""
        best = max(
            (candidate for candidate in candidates if candidate not in excluded),
            key=lambda candidate: candidate.score_match(self._gallery, last_box),
            default=None,
        )
        if best is None:
            self._is_in_view = False
            return None
        similarity = best.compute_similarity(self._gallery)
        distractor_similarity = best.compute_similarity(self._distractors)
        is_near = last_box.compute_distance(best.detection.next_box) < _MAX_BOX_DISTANCE
        # A target that has not moved is accepted however the lighting changes.
        if not (is_near and self._is_in_view and distractor_similarity < _MATCH_SIMILARITY):
            min_similarity = _MIN_SIMILARITY if is_near else _REID_SIMILARITY
            self._is_in_view = similarity >= max(min_similarity, min(distractor_similarity, _CONFIDENT_SIMILARITY))
        if not self._is_in_view:
            return None

        self._distractors.extend(candidate.descriptor for candidate in candidates if candidate is not best)
        # An unfamiliar appearance may be a passer-by's, so it enters the gallery only after it has persisted.
        is_unmatched = similarity <= _MATCH_SIMILARITY and len(candidates) == 1
        self._unmatched_frame_count = self._unmatched_frame_count + 1 if is_unmatched else 0
        is_informative = max(_MATCH_SIMILARITY, distractor_similarity + 0.1) < similarity < _REDUNDANT_SIMILARITY
        if is_informative or self._unmatched_frame_count > 2 * _SEARCH_INTERVAL:
            half = _MAX_GALLERY_SIZE // 2  # The gallery keeps its first and its latest descriptors.
            self._gallery = [*self._gallery[:half], *self._gallery[half:][-half:], best.descriptor]
        self._last_box = best.detection.next_box
        return best.detection

    def check_target_found(self) -> None:
        """Raise if people were detected, but never as many at once as the requested `person`."""
        if self._person and self._max_candidate_count and not self._gallery:
            raise SplatkinError(
                f"There is no person {self._person}: no more than {self._max_candidate_count} were seen at once. "
                "They are counted from the left, from 1."
            )

    def _find_candidates(
        self, frame: Frame, last_box: RotatedBox, assigned: Sequence[Detection], force_search: bool
    ) -> list[Candidate]:
        """Look in `last_box`, and search the whole frame periodically, if uncertain, or with `force_search`."""
        candidate = _detect_candidate(self._detector, frame, last_box)
        if (
            candidate
            and not force_search
            and self._is_in_view
            and self._frame_count % _SEARCH_INTERVAL != 0
            and candidate.compute_similarity(self._gallery) >= _CONFIDENT_SIMILARITY
            and not any(map(candidate.is_duplicate, assigned))
        ):
            return [candidate]
        return detect_candidates(self._detector, frame, [candidate] if candidate else [], tiled=not self._is_in_view)


def _match_in_groups(
    query: Candidate, groups: list[list[Candidate]], assigned: Container[Candidate]
) -> list[tuple[Candidate, list[Candidate]]]:
    """Return the best match for `query` in each of `groups` that has one, together with that group."""
    matches = []
    for group in groups:
        best = max(
            (candidate for candidate in group if candidate not in assigned),
            key=lambda candidate: candidate.score_match([query.descriptor], query.detection.box),
            default=None,
        )
        if best and (best is query or best.compute_similarity([query.descriptor]) >= _REID_SIMILARITY):
            matches.append((best, group))
    return matches


def _detect_candidate(detector: KeypointDetector, frame: Frame, box: RotatedBox) -> Candidate | None:
    detection = detector.detect_body(frame.image, box)
    # A mask that comes with the frame says which person is meant.
    if detection is None or (frame.mask is not None and not _is_inside_mask(detection, frame.mask)):
        return None
    center_offset = abs(detection.box.center_px[0] / frame.image.shape[1] - 0.5)
    descriptor = compute_descriptor(frame.image, detection.keypoints_px)
    return Candidate(detection, descriptor, detection.box.side_px * (1 - center_offset))


def _is_inside_mask(detection: Detection, mask: Array) -> bool:
    points_px = detection.keypoints_px[landmarks.BODY]
    x, y = points_px[((points_px >= 0) & (points_px < mask.shape[::-1])).all(1)].astype(int).T
    return bool(np.count_nonzero(mask[y, x]) > len(x) / 3)
