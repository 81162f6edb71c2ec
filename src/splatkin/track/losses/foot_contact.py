"""Foot contacts: a heel or toe that is static in the images must be static in the world."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkin.body.landmarks import LANDMARK
from splatkin.track.losses.keypoints import Keypoints
from splatkin.track.losses.priors import compute_cauchy_loss

_SOLE_LANDMARKS = [LANDMARK[f"{side}_{part}"] for side in ("left", "right") for part in ("heel", "big_toe")]
_WINDOW_S = 0.06  # Between adjacent frames, a keypoint's speed is mostly the detector's jitter.
_CONTACT_SPEED_M_PER_S = 0.3
_SLIDING_STD_M_PER_S = 0.08


@dataclass(frozen=True, eq=False)
class FootContacts:
    contact_probability: Tensor  # (F - 1, 4): between each frame and the next
    intervals_s: Tensor  # (F - 1,)

    @staticmethod
    def from_keypoints(keypoints: Sequence[Keypoints], px_per_m: Sequence[Tensor], times_s: Tensor) -> "FootContacts":
        """`keypoints` and the (F,) `px_per_m` have one entry for each stream."""
        first = torch.searchsorted(times_s, times_s[:-1] - _WINDOW_S)
        last = torch.searchsorted(times_s, times_s[1:] + _WINDOW_S, right=True) - 1
        points_px = torch.stack([stream.points_px for stream in keypoints])[:, :, _SOLE_LANDMARKS]
        confidence = torch.stack([stream.confidence for stream in keypoints])[:, :, _SOLE_LANDMARKS]
        divisors = torch.stack(list(px_per_m))[:, 1:, None] * (times_s[last] - times_s[first])[:, None]
        speeds = (points_px[:, last] - points_px[:, first]).norm(dim=3) / divisors
        confidence = confidence[:, first] * confidence[:, last]
        # A foot that moves along one camera's ray is seen to move in another, so the maximum speed counts.
        max_speeds = (speeds * (confidence >= 0.5 * confidence.amax(0))).amax(0)
        return FootContacts(confidence.amax(0) * (-((max_speeds / _CONTACT_SPEED_M_PER_S) ** 4)).exp(), times_s.diff())

    def compute_sliding_loss(self, landmarks_m: Tensor) -> Tensor:
        """Penalize the velocity of the soles in (F, landmarks, 3) `landmarks_m` during contacts."""
        velocities = landmarks_m[:, _SOLE_LANDMARKS].diff(dim=0) / self.intervals_s[:, None, None]
        squared_errors = velocities.square().sum(2) / _SLIDING_STD_M_PER_S**2
        return (self.contact_probability * compute_cauchy_loss(squared_errors)).sum()
