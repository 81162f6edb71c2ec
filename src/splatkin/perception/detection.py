"""A detector's output for one person in one frame."""

from dataclasses import dataclass, field, replace

import cv2

from splatkin.arrays import Array
from splatkin.perception.box import RotatedBox

_HEIGHT_PER_BOX_SIDE = 0.7


@dataclass(frozen=True, eq=False)
class FrameStatistics:
    """Exposure and camera motion in one frame. Gains and shifts are accumulated since the first frame."""

    log_gains: Array  # (3,) for red, green and blue, measured on the background
    shift: Array  # (2,) of the background, as a fraction of the image's longer side
    log_gain_imbalance: Array  # (strips, 3): the right half's log gains minus the left half's, by horizontal strip
    textured_fraction: float  # Of the background's pixels. 0 in the first frame.
    part_log_colors: Array  # (4, 3) of the head, torso, thighs and shins. NaN if out of view, or in a clipped channel.


@dataclass(frozen=True, eq=False)
class Detection:
    keypoints_px: Array  # (landmarks, 2), in the order of `body.landmarks`
    confidence: Array  # (landmarks,) float32: 0 for a keypoint that was not found or lies outside the image
    body_keypoints_m: Array  # (body landmarks, 3) float32: a rough estimate, relative to the hips, in camera axes
    mask: Array | None  # (side, side) uint8 over `box`; None once discarded
    box: RotatedBox
    predicted_box: RotatedBox | None = None  # Where to look in the next frame, if that differs from `box`.
    part_boxes: dict[str, RotatedBox] = field(default_factory=dict)  # Where to look for hands and face.
    statistics: FrameStatistics | None = None

    @property
    def size_px(self) -> float:
        """The person's approximate height."""
        return _HEIGHT_PER_BOX_SIDE * self.box.side_px

    @property
    def next_box(self) -> RotatedBox:
        return self.predicted_box or self.box

    def warp_mask(self, width: int, height: int, downscale_factor: int = 1) -> Array:
        """Return the (height, width) uint8 mask over the whole frame, downscaled by `downscale_factor`."""
        assert self.mask is not None
        return cv2.warpAffine(self.mask, self.box.compute_affine(len(self.mask), downscale_factor), (width, height))

    def downscale(self, factor: int) -> "Detection":
        """Return the detection for a downscaled frame, without the search boxes."""
        box = self.box.downscale(factor)
        return replace(self, keypoints_px=self.keypoints_px / factor, box=box, predicted_box=None, part_boxes={})


Detections = dict[int, Detection]
"""One person in one stream, by ascending frame index. Frames in which the person was not found are absent."""
