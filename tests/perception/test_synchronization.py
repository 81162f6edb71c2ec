"""Time offsets between videos. The detections are OpenCV's projections of an analytic 3D motion, with noise."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from splatkin import SplatkinError
from splatkin.body import landmarks
from splatkin.capture import Stream
from splatkin.capture.calibration import Calibration
from splatkin.capture.multiview import CameraRig
from splatkin.perception import Detection, RotatedBox
from splatkin.perception.synchronization import check_synchronization, estimate_frame_offsets

FPS = 30
FRAME_COUNT = 120
INTRINSIC = np.array([[900.0, 0, 639.5], [0, 900, 359.5], [0, 0, 1]])
TRANSLATION_M = np.array([0, 0, 4.0])
HEIGHT_PX = 380


def make_rotation_vector(camera_index):
    return np.array([0.1, 1.1 * camera_index, 0])


def make_capture(camera_count):
    names = list(map(str, range(FRAME_COUNT)))
    sources = [
        Stream(Path(f"video{index}.mp4"), names, np.arange(FRAME_COUNT) / FPS, FPS, 1280, 720, iter, [])
        for index in range(camera_count)
    ]
    calibrations = [
        Calibration.from_parameters(f"cam{index}", INTRINSIC, np.zeros(4), make_rotation_vector(index), TRANSLATION_M)
        for index in range(camera_count)
    ]
    return CameraRig(Path("take"), sources, calibrations, [], None, None).build_capture(range(camera_count))


def simulate_detections(offsets, frame_step=1, amplitude_m=0.2):
    """Return the detections of cameras that show each event `offsets` frames late."""
    rng = np.random.default_rng(0)
    rest_points = rng.uniform(-1, 1, (landmarks.BODY.stop, 3)) * [0.3, 0.85, 0.2]
    frequencies_hz = rng.uniform(0.2, 1, rest_points.shape)
    phases = rng.uniform(0, 1, rest_points.shape)

    def detect_person(camera_index, time_s):
        points = rest_points + amplitude_m * np.sin(2 * np.pi * (frequencies_hz * time_s + phases))
        projected, _ = cv2.projectPoints(points, make_rotation_vector(camera_index), TRANSLATION_M, INTRINSIC, None)
        keypoints_px = projected[:, 0] + 0.5 + rng.normal(0, 0.01 * HEIGHT_PX, (len(points), 2))
        box = RotatedBox(keypoints_px.mean(0), np.array([0, -HEIGHT_PX / 1.4]))
        return Detection(keypoints_px, np.ones(len(points)), points, None, box)

    return [
        {index: detect_person(camera_index, (index - offset) / FPS) for index in range(0, FRAME_COUNT, frame_step)}
        for camera_index, offset in enumerate(offsets)
    ]


@pytest.mark.parametrize(
    ("offsets", "frame_step"),
    [((0, 0, 0), 1), ((0, 0), 12), ((0, 7), 1), ((0, 0, -50), 1), ((0, 4, 0), 8), ((0, 20, 0, -9), 2)],
)
def test_estimate_frame_offsets_recovers_offsets(offsets, frame_step):
    estimates = estimate_frame_offsets(make_capture(len(offsets)), simulate_detections(offsets, frame_step))
    np.testing.assert_allclose(list(estimates.values()), offsets, atol=frame_step // 4)


def test_estimate_frame_offsets_accepts_stream_with_few_frames():
    detections = simulate_detections((0, 0, 30))
    detections[2] = dict(list(detections[2].items())[::13])
    assert estimate_frame_offsets(make_capture(3), detections) == {0: 0, 1: 0, 2: 30}


@pytest.mark.parametrize("camera_count", [2, 3])
@pytest.mark.parametrize("false_frame_count", [0, FRAME_COUNT // 2])
def test_check_synchronization_accepts_static_person(camera_count, false_frame_count):
    detections = simulate_detections((0, 20, 0)[:camera_count], frame_step=3, amplitude_m=0)
    for index in range(0, false_frame_count, 3):
        detections[0][index].keypoints_px[:] += 50
    check_synchronization(make_capture(camera_count), detections)


def test_check_synchronization_accepts_streams_without_common_frames():
    first, second = (list(detections.items()) for detections in simulate_detections((0, 0)))
    check_synchronization(make_capture(3), [dict(first[:50]), dict(second[70:]), {}])


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (15, r"video1.mp4 is about 15 frames \(0.50 s\) behind video0.mp4\. Remove the first 15 frames of video1.mp4"),
        (-6, r"video1.mp4 is .* ahead of video0.mp4\. Remove the first 6 frames of video0.mp4, 6 frames of video2.mp4"),
    ],
)
def test_check_synchronization_reports_video_offset_and_remedy(offset, message):
    with pytest.raises(SplatkinError, match=message):
        check_synchronization(make_capture(3), simulate_detections((0, offset, 0), frame_step=2))


def test_check_synchronization_qualifies_offset_from_sparse_frames():
    with pytest.raises(SplatkinError, match=r"0\.5 s apart, so the offset may be wrong"):
        check_synchronization(make_capture(3), simulate_detections((0, 15, 0), frame_step=15))
