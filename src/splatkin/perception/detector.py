"""The interface of a keypoint detector."""

from typing import Protocol

from splatkin.arrays import Array
from splatkin.perception.box import RotatedBox
from splatkin.perception.detection import Detection


class KeypointDetector(Protocol):
    """A top-down detector: it finds boxes, and then keypoints in a box. Images are (H, W, 3) uint8 RGB."""

    def detect_boxes(self, image: Array, tiled: bool) -> list[RotatedBox]:
        """Return candidate body boxes, the largest first. `tiled` is slower, and also finds small people."""

    def detect_body(self, image: Array, box: RotatedBox) -> Detection | None:
        """Return the body keypoints and the mask of the person in or near `box`, or None if there is nobody."""

    def detect_hands_and_face(self, image: Array, detection: Detection) -> Detection:
        """Add the hand and face keypoints to a `detection` from `detect_body`."""

    def detect_faces(self, image: Array) -> list[Array]:
        """Return each face of a close-up, the largest first, as (468, 2) pixels in MediaPipe's face mesh order."""

    def detect_face(self, image: Array, box: RotatedBox) -> Array | None:
        """Return the (468, 2) pixels of the face in `box`, or None if there is none."""
