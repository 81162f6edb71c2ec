"""`LeftRightCorrector` undoes left-right swaps, and does not change real limb crossings and body rotations."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatkin import Pose
from splatkin.body import JOINT, landmarks
from splatkin.perception import Detection, RotatedBox
from splatkin.perception.flip_correction import LeftRightCorrector
from splatkin_dev.samples import make_front_camera

FRAME_COUNT = 120
FPS = 30


@pytest.fixture(scope="module")
def walk_detections(body):
    """Noisy detections of a person who walks on the spot while rotating by 360 degrees."""
    torch.manual_seed(0)
    swing = (torch.arange(FRAME_COUNT) * 2 * np.pi / FPS).sin()
    rotations = torch.zeros(FRAME_COUNT, 55, 3)
    rotations[:, 0, 1] = torch.linspace(0, 2 * np.pi, FRAME_COUNT)
    for side, sign in (("left", 1), ("right", -1)):
        rotations[:, JOINT[f"{side}_hip"], 0] = 0.4 * sign * swing
        rotations[:, JOINT[f"{side}_shoulder"], 2] = -1.2 * sign
    skeleton = body.build_skeleton(body.get_mean_shape())
    transforms = skeleton.compute_world_from_rest(Pose(rotations, skeleton.joints[0].expand(FRAME_COUNT, 3)))
    points_m = body.landmarks.apply_skinning(body.landmarks.template, transforms)
    points_px = make_front_camera(500).project(points_m) + 2 * torch.randn(FRAME_COUNT, landmarks.COUNT, 2)
    box = RotatedBox(np.full(2, 250), np.array([0, -290]))
    confidence = np.ones(landmarks.COUNT, np.float32)
    return [
        Detection(keypoints_px.numpy(), confidence, keypoints_m[landmarks.BODY].numpy(), None, box)
        for keypoints_px, keypoints_m in zip(points_px, points_m, strict=True)
    ]


def swap_sides(detection, part_names):
    order = np.arange(landmarks.COUNT)
    for name in part_names:
        left, right = landmarks.LANDMARK[f"left_{name}"], landmarks.LANDMARK[f"right_{name}"]
        order[[left, right]] = right, left
    return replace(detection, keypoints_px=detection.keypoints_px[order])


def find_mismatched_frames(actual_detections, expected_detections):
    return [
        index
        for index, (actual, expected) in enumerate(zip(actual_detections, expected_detections, strict=True))
        if not np.array_equal(actual.keypoints_px[landmarks.BODY], expected.keypoints_px[landmarks.BODY])
    ]


def test_corrector_undoes_body_and_leg_swaps(walk_detections):
    all_parts = [name.removeprefix("left_") for name in landmarks.BODY_NAMES if name.startswith("left")]
    leg_parts = all_parts[-4:]
    swaps = dict.fromkeys((0, 1, 58, 59, 60, 61), all_parts) | dict.fromkeys((22, 23, 110), leg_parts)
    swapped = [swap_sides(detection, swaps.get(index, ())) for index, detection in enumerate(walk_detections)]
    assert find_mismatched_frames(swapped, walk_detections) == sorted(swaps)

    corrector = LeftRightCorrector()
    corrected_online = [corrector.update(detection, index / FPS) for index, detection in enumerate(swapped)]
    assert find_mismatched_frames(corrector.backtrack(swapped), walk_detections) == []
    # Online, no earlier frame gives evidence against the swaps in frames 0 and 1.
    assert set(find_mismatched_frames(corrected_online, walk_detections)) <= set(range(FPS // 2))
    assert not corrected_online[59].confidence[landmarks.FACE].any()


@pytest.mark.parametrize("stride", [1, 4, 15])
def test_corrector_preserves_correct_detections(walk_detections, stride):
    detections = walk_detections[::stride]
    corrector = LeftRightCorrector()
    for index, detection in enumerate(detections):
        assert corrector.update(detection, index * stride / FPS) is detection
    assert corrector.backtrack(detections) == detections
