"""Pairing videos with cameras. The detections are OpenCV's projections of random 3D keypoints, with noise."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatkin import SplatkinError
from splatkin.body import landmarks
from splatkin.capture import Stream
from splatkin.capture.calibration import Calibration
from splatkin.capture.multiview import CameraRig
from splatkin.perception import Detection, RotatedBox
from splatkin.perception.pairing import choose_pairing
from splatkin.progress import send_progress_to

INTRINSIC = np.array([[900.0, 0, 639.5], [0, 900, 359.5], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.05, 0, 0])
FRAME_COUNT = 4


def make_ring(camera_count, irregularity=1.0, arc_deg=360):
    """Return the calibrations of cameras that face the origin from about 4 m."""
    rng = np.random.default_rng(camera_count)
    calibrations = []
    for index in range(camera_count):
        angles_deg = [arc_deg * index / camera_count, 10, 0] + irregularity * rng.normal(0, 4, 3)
        translation = [0, 0, 4] + irregularity * rng.normal(0, 0.3, 3)
        rotation = Rotation.from_euler("yxz", angles_deg, degrees=True).as_rotvec()
        calibrations.append(Calibration.from_parameters(f"cam{index}", INTRINSIC, DISTORTION, rotation, translation))
    return calibrations


def detect_person(points_world, calibration, rng):
    points_camera = points_world @ calibration.extrinsic[:, :3].T + calibration.extrinsic[:, 3]
    keypoints_px = cv2.projectPoints(points_camera, np.zeros(3), np.zeros(3), INTRINSIC, DISTORTION)[0][:, 0] + 0.5
    height_px = 1.7 * INTRINSIC[0, 0] / points_camera[:, 2].mean()
    keypoints_px += rng.normal(0, 0.01 * height_px, keypoints_px.shape)
    estimate_m = points_camera - points_camera.mean(0) + rng.normal(0, 0.1, points_camera.shape)
    box = RotatedBox(keypoints_px.mean(0), np.array([0, -height_px / 1.4]))
    return Detection(keypoints_px, np.ones(len(keypoints_px)), estimate_m, None, box)


def detect_scene(calibrations, true_pairing, person_count=1):
    """Return the detections by source and frame. Each source lists the people in a random order."""
    rng = np.random.default_rng(0)
    shape = (FRAME_COUNT, person_count, landmarks.BODY.stop, 3)
    points_world = rng.uniform(-1, 1, shape) * [0.3, 0.85, 0.2] + rng.normal(0, 0.5, (person_count, 1, 3)) * [1, 0, 1]
    return [
        [
            [detect_person(points, calibrations[index], rng) for points in rng.permutation(people)]
            for people in points_world
        ]
        for index in true_pairing
    ]


def make_rig(calibrations, source_count, named_pairing=None, numbered_pairing=None):
    sources = [
        Stream(Path(f"{index}.mp4"), ["0"], np.zeros(1), 25, 1280, 720, iter, []) for index in range(source_count)
    ]
    return CameraRig(Path("take"), sources, calibrations, [], named_pairing, numbered_pairing)


@pytest.mark.parametrize(
    ("camera_count", "source_count", "person_count"), [(2, 2, 1), (3, 3, 2), (4, 4, 3), (6, 3, 1), (16, 16, 1)]
)
def test_choose_pairing_recovers_permutation(camera_count, source_count, person_count):
    calibrations = make_ring(camera_count, arc_deg=300)
    expected = tuple(np.random.default_rng(3).permutation(camera_count)[:source_count].tolist())
    detections = detect_scene(calibrations, expected, person_count)
    messages = []
    with send_progress_to(lambda event: messages.append(event.message)):
        assert choose_pairing(make_rig(calibrations, source_count), detections) == expected
    assert f"0.mp4 = cam{expected[0]}, 1.mp4 = cam{expected[1]}" in messages[0]


@pytest.mark.parametrize("guess", [{"named_pairing": (1, 2, 3)}, {"numbered_pairing": (1, 0, 2)}])
def test_choose_pairing_corrects_names_and_numbers(guess):
    calibrations = make_ring(4)
    assert choose_pairing(make_rig(calibrations, 3, **guess), detect_scene(calibrations, (0, 1, 2))) == (0, 1, 2)


def test_choose_pairing_distinguishes_two_symmetric_cameras_by_depth_order():
    calibrations = make_ring(2, irregularity=0, arc_deg=100)
    rig = make_rig(calibrations, 2, numbered_pairing=(0, 1))
    assert choose_pairing(rig, detect_scene(calibrations, (1, 0))) == (1, 0)


def test_choose_pairing_tolerates_source_without_person():
    calibrations = make_ring(5)
    detections = detect_scene(calibrations, (2, 4, 0, 1, 3))
    detections[0] = [[]] * FRAME_COUNT
    assert choose_pairing(make_rig(calibrations, 5), detections) == (2, 4, 0, 1, 3)


def test_choose_pairing_resolves_symmetric_rig_only_by_name_or_number():
    calibrations = make_ring(4, irregularity=0)
    detections = detect_scene(calibrations, range(4))
    assert choose_pairing(make_rig(calibrations, 4, numbered_pairing=(0, 1, 2, 3)), detections) == (0, 1, 2, 3)
    with pytest.raises(SplatkinError, match=r"both .* triangulate\. Name each video after its camera \(cam0, cam1"):
        choose_pairing(make_rig(calibrations, 4), detections)


@pytest.mark.parametrize(
    ("detections", "message"),
    [(detect_scene(make_ring(9), (0, 1, 2, 3)), "reprojection error"), ([[[]] * FRAME_COUNT] * 4, "in only 0 of")],
)
def test_choose_pairing_rejects_footage_that_does_not_triangulate(detections, message):
    with pytest.raises(SplatkinError, match=message):
        choose_pairing(make_rig(make_ring(4), 4, numbered_pairing=(0, 1, 2, 3)), detections)


def test_choose_pairing_keeps_name_of_moved_camera():
    # The last source is nearer to the unused camera 4 than to its own camera 3, but consistent with neither.
    calibrations = make_ring(5)
    extrinsic = calibrations[4].extrinsic + np.outer([0, 0.2, 0], [0, 0, 0, 1])
    detections = detect_scene([*calibrations[:3], replace(calibrations[4], extrinsic=extrinsic)], range(4))
    assert choose_pairing(make_rig(calibrations, 4, named_pairing=(0, 1, 2, 3)), detections) == (0, 1, 2, 3)
