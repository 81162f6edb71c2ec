"""Rotated square boxes, in which the keypoint networks look for a body, a hand or a face."""

import math
from dataclasses import dataclass

import numpy as np

from splatkin.arrays import Array

_KEYPOINT_MARGIN = 1.33  # Makes a box around known keypoints resemble the one that the body network predicts.


@dataclass(frozen=True, eq=False)
class RotatedBox:
    center_px: Array  # (2,)
    up_px: Array  # (2,): from the center to the midpoint of the top edge

    @staticmethod
    def from_keypoints(keypoints_px: Array, hips_px: Array, neck_px: Array) -> "RotatedBox":
        """Create a body box around (P, 2) `keypoints_px`, centered on `hips_px`, with `neck_px` upwards."""
        radius_px = np.linalg.norm(keypoints_px - hips_px, axis=1).max()
        up_px = neck_px - hips_px
        return RotatedBox(hips_px, up_px * (_KEYPOINT_MARGIN * radius_px / max(math.hypot(*up_px), 1e-6)))

    @property
    def side_px(self) -> float:
        return 2 * float(np.linalg.norm(self.up_px))

    def compute_distance(self, other: "RotatedBox") -> float:
        """Return the difference from `other` in position, size and angle, as a fraction of this box's side."""
        return float(np.linalg.norm([self.center_px - other.center_px, self.up_px - other.up_px])) / self.side_px

    def to_image(self, points: Array) -> Array:
        """Convert (..., 2) `points`, from 0 to 1 across the box, to image pixel coordinates."""
        x, y = self.up_px
        return self.center_px + (2 * points - 1) @ np.array([[-y, x], [-x, -y]])

    def compute_affine(self, side_px: int, downscale_factor: int = 1) -> Array:
        """Return OpenCV's (2, 3) matrix from a crop of `side_px` pixels to the image at `downscale_factor`."""
        pixel_centers = np.array([[0.5, 0.5], [1.5, 0.5], [0.5, 1.5]])
        origin, right, down = self.to_image(pixel_centers / side_px) / downscale_factor - 0.5
        return np.stack([right - origin, down - origin, origin], 1)

    def downscale(self, factor: int) -> "RotatedBox":
        return RotatedBox(self.center_px / factor, self.up_px / factor)
