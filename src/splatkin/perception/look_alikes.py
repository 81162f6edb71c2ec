"""Distinguish the tracked person from people of the same appearance, by extrapolating everyone's motion."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from splatkin.perception.box import RotatedBox

# Distances between boxes, as fractions of a box's side.
_NEARBY_DISTANCE = 1.0
_MAX_MATCH_DISTANCE = 0.4
_OVERLAP_DISTANCE = 0.2  # Below this, the detector may return one box for two people.

_HISTORY_LENGTH = 8
_MIN_CONFIRMED_LENGTH = 2  # A single box may be a duplicate detection of the target.
_MAX_MISSED_UPDATES = 30


class _Trajectory:
    """One person's latest boxes, with a constant-velocity model."""

    def __init__(self) -> None:
        self.boxes: deque[tuple[int, RotatedBox]] = deque(maxlen=_HISTORY_LENGTH)  # With their frame indices.
        self.missed_update_count = 0

    def add_box(self, frame_index: int, box: RotatedBox) -> None:
        self.boxes.append((frame_index, box))
        self.missed_update_count = 0

    def predict_box(self, frame_index: int) -> RotatedBox:
        _, last_box = self.boxes[-1]
        if len(self.boxes) == 1:
            return last_box
        offsets = [index - frame_index for index, _ in self.boxes]
        _, center_px = np.polyfit(offsets, [box.center_px for _, box in self.boxes], 1)
        return RotatedBox(center_px, last_box.up_px)


class LookAlikeTracker:
    """Tracks the target's box, and those of the people who resemble the target. Frames must be in order."""

    def __init__(self) -> None:
        self._target = _Trajectory()
        self._look_alikes: list[_Trajectory] = []

    def predict_target_box(self, frame_index: int) -> RotatedBox | None:
        """Return the target's extrapolated box if a look-alike is nearby, and otherwise None."""
        if not self._look_alikes:
            return None
        box = self._target.predict_box(frame_index)
        distance = min(box.compute_distance(other.predict_box(frame_index)) for other in self._look_alikes)
        return box if distance < _NEARBY_DISTANCE else None

    def find_look_alikes(self, frame_index: int, boxes: Sequence[RotatedBox]) -> set[int]:
        """Return the indices of the `boxes` that continue a look-alike's trajectory instead of the target's."""
        confirmed = [other for other in self._look_alikes if len(other.boxes) >= _MIN_CONFIRMED_LENGTH]
        if not confirmed:
            return set()
        matches = _match_boxes([self._target, *confirmed], frame_index, boxes)
        return {index for index, trajectory in matches.items() if trajectory is not self._target}

    def update(self, frame_index: int, target_box: RotatedBox | None, other_boxes: Sequence[RotatedBox]) -> None:
        """Record a frame. `other_boxes` are ignored without a `target_box`, because they may include the target's."""
        for other in self._look_alikes:
            other.missed_update_count += 1
        self._look_alikes = [other for other in self._look_alikes if other.missed_update_count <= _MAX_MISSED_UPDATES]
        if target_box is None:
            return
        matches = _match_boxes(self._look_alikes, frame_index, other_boxes)
        for index, box in enumerate(other_boxes):
            if index not in matches:
                matches[index] = _Trajectory()
                self._look_alikes.append(matches[index])
            matches[index].add_box(frame_index, box)
        # A box that may be an undetected look-alike's would corrupt the target's velocity.
        if not any(
            target_box.compute_distance(other.predict_box(frame_index)) < _OVERLAP_DISTANCE
            for other in self._look_alikes
            if other.missed_update_count and len(other.boxes) >= _MIN_CONFIRMED_LENGTH
        ):
            self._target.add_box(frame_index, target_box)


def _match_boxes(
    trajectories: Sequence[_Trajectory], frame_index: int, boxes: Sequence[RotatedBox]
) -> dict[int, _Trajectory]:
    """Assign `boxes` to `trajectories` one to one by least squared distance. Return the trajectories by box index."""
    predictions = [trajectory.predict_box(frame_index) for trajectory in trajectories]
    distances = np.array([[prediction.compute_distance(box) for box in boxes] for prediction in predictions])
    distances = distances.reshape(len(predictions), len(boxes))
    rows, columns = linear_sum_assignment(distances.clip(max=_MAX_MATCH_DISTANCE) ** 2)
    return {
        int(column): trajectories[row]
        for row, column in zip(rows, columns, strict=True)
        if distances[row, column] < _MAX_MATCH_DISTANCE
    }
