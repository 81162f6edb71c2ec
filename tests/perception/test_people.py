"""`detect_people`, with the default detector, locates the keypoints of the person in the sample clip."""

from dataclasses import replace

import numpy as np
import pytest

from splatkin.body import landmarks
from splatkin.body.landmarks import LANDMARK
from splatkin.capture import Capture, Frame, open_capture
from splatkin_dev.crowds import detect_frames
from splatkin_dev.samples import SAMPLE_VIDEO


@pytest.fixture(scope="module")
def capture():
    return open_capture(SAMPLE_VIDEO)


def test_detect_people_distinguishes_front_and_back_views(capture):
    [[detections]] = detect_frames(capture, [0, 75])
    front, back = detections[0], detections[75]
    left_wrist, right_wrist = LANDMARK["left_wrist"], LANDMARK["right_wrist"]
    assert front.keypoints_px[left_wrist, 0] > 500
    assert front.keypoints_px[right_wrist, 0] < 220
    assert back.keypoints_px[left_wrist, 0] < 220
    assert front.confidence.min() > 0.5
    assert not back.confidence[landmarks.FACE].any()
    assert np.linalg.norm(front.keypoints_px[landmarks.FACE].mean(0) - front.keypoints_px[LANDMARK["nose"]]) < 10
    hand_root_px, middle_fingertip_px = front.keypoints_px[landmarks.LEFT_HAND][[0, 12]]
    assert np.linalg.norm(hand_root_px - front.keypoints_px[left_wrist]) < 15
    assert middle_fingertip_px[1] > hand_root_px[1] + 30


def test_detect_people_follows_image_shift_and_skips_empty_frame(capture):
    image = next(capture.primary.read([0])).image
    unshifted = np.pad(image, ((0, 30), (0, 600), (0, 0)), mode="edge")
    shifted = np.pad(image, ((30, 0), (500, 100), (0, 0)), mode="edge")
    frames = [Frame(0, unshifted), Frame(1, np.full_like(unshifted, 90)), Frame(2, shifted)]
    stream = replace(capture.primary, read=lambda indices: (frames[index] for index in indices))
    [[detections]] = detect_frames(Capture((stream,)), range(3))
    assert list(detections) == [0, 2]
    shifts_px = detections[2].keypoints_px - detections[0].keypoints_px
    assert np.median(np.linalg.norm(shifts_px - [500, 30], axis=1)) < 2
