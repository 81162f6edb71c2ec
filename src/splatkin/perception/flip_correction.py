"""Undo the detector's left-right swaps: of the legs, or of the whole body when it mistakes a back for a front.

Each frame is in one of four states, and the Viterbi algorithm finds the states with the least limb movement. Swapped
states have a cost per second, since the detector is right more often than not.
"""

from collections import deque
from dataclasses import replace

import numpy as np

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.body.skeleton import get_part_name
from splatkin.perception.detection import Detection

_IS_LEG = np.array([get_part_name(name) in ("knee", "ankle", "heel", "toe") for name in landmarks.BODY_NAMES])
_STATES = [(torso, legs) for torso in (False, True) for legs in (False, True)]  # Whether each is swapped.
_PERMUTATIONS = np.array(
    [np.where(np.where(_IS_LEG, legs, torso), landmarks.MIRROR_INDICES, range(len(_IS_LEG))) for torso, legs in _STATES]
)
_STATE_COSTS_PER_S = np.array([0, 30.0, 60, 40])
_TRANSITION_COST = 4.0
_JITTER = 0.015  # As a fraction of the person's height.
_SPEED_PER_S = 1.0  # Likewise.
_MAX_GAP_S = 0.3  # Frames further apart than this are not compared.


class LeftRightCorrector:
    def __init__(self, keep_history: bool = True) -> None:
        """`backtrack` needs `keep_history`, whose memory grows with the number of frames."""
        self._costs = np.zeros(len(_STATES))
        self._time_s = 0.0
        self._previous: Detection | None = None
        self._backpointers: deque[Array] = deque(maxlen=None if keep_history else 0)

    def update(self, detection: Detection, time_s: float) -> Detection:
        """Return `detection`, corrected with the evidence of the frames up to `time_s`."""
        costs = self._costs[:, None] + _TRANSITION_COST * (1 - np.eye(len(_STATES)))
        gap_s = time_s - self._time_s
        if self._previous is None or gap_s > _MAX_GAP_S:
            gap_s = _MAX_GAP_S
        else:
            previous = _normalize_keypoints(self._previous)[_PERMUTATIONS]
            current = _normalize_keypoints(detection)[_PERMUTATIONS]
            movements = np.square((current - previous[:, None]) / (_JITTER + _SPEED_PER_S * gap_s)).sum(-1)
            weights = np.minimum(self._previous.confidence[_PERMUTATIONS][:, None], detection.confidence[_PERMUTATIONS])
            costs += (weights * np.log1p(movements / 2)).sum(-1)
        self._backpointers.append(costs.argmin(0))
        self._costs = costs.min(0) + _STATE_COSTS_PER_S * gap_s
        self._previous = detection
        self._time_s = time_s
        return _swap_sides(detection, int(self._costs.argmin()))

    def backtrack(self, detections: list[Detection]) -> list[Detection]:
        """Return all `detections` that were passed to `update`, corrected with the evidence of the whole sequence."""
        states = [int(self._costs.argmin())]
        for backpointers in list(self._backpointers)[:0:-1]:
            states.append(backpointers[states[-1]])
        return [_swap_sides(detection, state) for detection, state in zip(detections, reversed(states), strict=False)]


def _normalize_keypoints(detection: Detection) -> Array:
    points_px = detection.keypoints_px[landmarks.BODY]
    return (points_px - points_px.mean(0)) / detection.size_px


def _swap_sides(detection: Detection, state: int) -> Detection:
    if state == 0:
        return detection
    order = np.arange(landmarks.COUNT)
    order[landmarks.BODY] = _PERMUTATIONS[state]
    body_keypoints_m = detection.body_keypoints_m[_PERMUTATIONS[state]]
    confidence = detection.confidence.copy()
    is_torso_swapped, _ = _STATES[state]
    if is_torso_swapped:
        order[landmarks.LEFT_HAND] = np.r_[landmarks.RIGHT_HAND]
        order[landmarks.RIGHT_HAND] = np.r_[landmarks.LEFT_HAND]
        body_keypoints_m = body_keypoints_m * np.array([1, 1, -1], np.float32)
        confidence[landmarks.FACE] = 0
    keypoints_px = detection.keypoints_px[order]
    return replace(
        detection, keypoints_px=keypoints_px, confidence=confidence[order], body_keypoints_m=body_keypoints_m
    )
