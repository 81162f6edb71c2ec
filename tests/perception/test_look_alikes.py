"""`IdentityTracker` keeps its target when an identically dressed person crosses it."""

from dataclasses import dataclass

import numpy as np
import pytest

from splatkin.body import landmarks
from splatkin.capture import Frame
from splatkin.perception.box import RotatedBox
from splatkin.perception.detection import Detection
from splatkin.perception.identity import IdentityTracker

IMAGE = np.full((300, 1000, 3), 120, np.uint8)  # Uniform, so all descriptors are equal.
FRAME_COUNT = 40
OCCLUSION_DISTANCE_PX = 30


@dataclass
class StubDetector:
    """Detects people at `positions_px`, the frontmost first. The frontmost occludes anyone near them."""

    positions_px: tuple[float, ...] = ()

    def detect_boxes(self, image, tiled):
        front_px, *others_px = self.positions_px
        visible_px = [front_px, *(x for x in others_px if abs(x - front_px) > OCCLUSION_DISTANCE_PX)]
        return [RotatedBox(np.array([x, 150.0]), np.array([0, -140.0])) for x in visible_px]

    def detect_body(self, image, box):
        nearest = min(self.detect_boxes(image, False), key=box.compute_distance)
        if box.compute_distance(nearest) > 0.3:
            return None
        keypoint_count = len(landmarks.LANDMARK)
        keypoints_px = nearest.center_px + np.linspace((0, -100), (0, 100), keypoint_count)
        return Detection(keypoints_px, np.ones(keypoint_count), np.zeros((keypoint_count, 3)), None, nearest)


@pytest.mark.parametrize("is_target_in_front", [False, True])
@pytest.mark.parametrize("frame_step", [1, 4])
@pytest.mark.parametrize(
    ("target_path_px", "other_path_px"),
    [((200, 800), (800, 200)), ((450, 450), (800, 100)), ((100, 800), (450, 450)), ((100, 900), (300, 700))],
    ids=["opposite", "target_static", "other_static", "overtaking"],
)
def test_update_keeps_target_after_crossing(target_path_px, other_path_px, frame_step, is_target_in_front):
    detector = StubDetector()
    tracker = IdentityTracker(detector, person=1)
    paths_px = [np.linspace(*path_px, FRAME_COUNT) for path_px in (target_path_px, other_path_px)]
    for index, (target_px, other_px) in enumerate(zip(*paths_px, strict=True)):
        detector.positions_px = (target_px, other_px) if is_target_in_front else (other_px, target_px)
        detection = tracker.update(Frame(index * frame_step, IMAGE))
        if abs(target_px - other_px) > OCCLUSION_DISTANCE_PX:
            assert detection is not None
            assert detection.box.center_px[0] == target_px
