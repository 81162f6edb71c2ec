"""The reprojection loss between the body's landmarks and the detected keypoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splatkin.body import landmarks
from splatkin.body.skeleton import get_part_name
from splatkin.perception import Detection
from splatkin.track.losses.priors import compute_cauchy_loss

# The detector's typical error for each landmark.
_PART_STD_M = {"hip": 0.04, "shoulder": 0.025, "pinky": 0.03, "index": 0.03, "ear": 0.02, "eye": 0.012, "nose": 0.012}
_STD_M = torch.full((landmarks.COUNT,), 0.015)
_STD_M[landmarks.BODY] = torch.tensor([_PART_STD_M.get(get_part_name(name), 0.02) for name in landmarks.BODY_NAMES])
_STD_M[landmarks.FACE] = 0.006


@dataclass(frozen=True, eq=False)
class Keypoints:
    points_px: Tensor  # (F, landmarks, 2)
    confidence: Tensor  # (F, landmarks)

    @staticmethod
    def stack(detections: Sequence[Detection | None]) -> "Keypoints":
        """A frame whose entry in `detections` is None gets zero confidence."""
        points_px = np.zeros((len(detections), landmarks.COUNT, 2), np.float32)
        confidence = np.zeros((len(detections), landmarks.COUNT), np.float32)
        for row, detection in enumerate(detections):
            if detection:
                points_px[row] = detection.keypoints_px
                confidence[row] = detection.confidence
        return Keypoints(torch.from_numpy(points_px), torch.from_numpy(confidence))

    def compute_reprojection_loss(self, projected_px: Tensor, px_per_m: Tensor, robust_scale: float) -> Tensor:
        """`robust_scale` multiplies the detector's typical errors, which (F,) `px_per_m` converts to pixels."""
        variances = (px_per_m[:, None] * _STD_M * robust_scale).square()
        squared_errors = (projected_px - self.points_px).square().sum(-1) / variances
        return (self.confidence * compute_cauchy_loss(squared_errors)).sum()


def compute_offset_prior(offsets_m: Tensor) -> Tensor:
    """A Gaussian prior on the constant (landmarks, 3) `offsets_m` between the detector's landmarks and the body's."""
    return 0.5 * (offsets_m / _STD_M[:, None]).square().sum()
