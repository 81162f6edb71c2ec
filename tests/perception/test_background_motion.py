"""Exposure drift with known gains: it is removed where it can be measured, and compensation never adds error."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from splatkin.capture import open_capture
from splatkin.perception.background_motion import BackgroundTracker, estimate_exposure_drift
from splatkin_dev.crowds import detect_frames
from splatkin_dev.degradations import (
    add_camera_orbit,
    add_camera_shake,
    add_plain_wall_orbit,
    crop_upper_body,
    recolor_back,
)
from splatkin_dev.samples import SAMPLE_VIDEO, write_video

FRAME_INDICES = range(0, 150, 5)
TIMES = np.linspace(-1, 1, len(FRAME_INDICES))[:, None]
DRIFTS = {
    "none": np.zeros((len(TIMES), 3)),
    "ramp": TIMES * (0.24, 0.2, 0.15),
    "wave": np.sin(4 * TIMES) * (-0.08, -0.06, -0.1),
    "tint": TIMES * (0.15, 0, -0.15),
}


@pytest.fixture(scope="module")
def frames():
    return [frame.image for frame in open_capture(SAMPLE_VIDEO).primary.downscale(4).read(FRAME_INDICES)]


@pytest.fixture(scope="module")
def detections(frames, tmp_path_factory):
    return detect_person(frames, tmp_path_factory.mktemp("static"))


def detect_person(frames, output_directory):
    capture = open_capture(write_video(output_directory / "clip.mp4", frames))
    [[detections]] = detect_frames(capture, range(len(frames)))
    return [detections[index] for index in range(len(frames))]


def measure_errors(frames, detections, drift):
    """Apply `drift`, and return each channel's RMS error in log gain, up to a constant, after compensation."""
    tracker = BackgroundTracker()
    statistics = [
        tracker.update(cv2.transform(frame, np.diag(np.exp(log_gains))), detection)
        for frame, detection, log_gains in zip(frames, detections, DRIFTS[drift], strict=True)
    ]
    estimate = estimate_exposure_drift(statistics)
    return (DRIFTS[drift] - (0 if estimate is None else estimate)).std(0)


def assert_no_added_error(frames, detections):
    for drift in ("none", "ramp", "tint"):
        assert (measure_errors(frames, detections, drift) <= DRIFTS[drift].std(0) + 1e-9).all(), drift


@pytest.mark.parametrize("drift", DRIFTS)
def test_static_camera_drift_is_removed_despite_a_different_back(frames, detections, drift):
    assert measure_errors(recolor_back(frames), detections, drift).max() < 0.005


def test_handheld_camera_drift_is_removed(frames, tmp_path):
    shaken_frames = add_camera_shake(frames)
    detections = detect_person(shaken_frames, tmp_path)
    for drift in DRIFTS:
        assert measure_errors(shaken_frames, detections, drift).max() < 0.01, drift


@pytest.mark.parametrize("field_of_view_rad", [0.8, 0])
@pytest.mark.parametrize("phase_rad", [0, 3.1, 4.7])
def test_plain_wall_orbit_adds_no_error(frames, detections, phase_rad, field_of_view_rad):
    assert_no_added_error(add_plain_wall_orbit(recolor_back(frames), phase_rad, field_of_view_rad), detections)


def test_light_that_brightens_wall_and_person_is_not_compensated(frames, detections):
    gains = np.exp(0.2 * np.sin(np.pi * (TIMES[:, 0] + 1)))
    lit_frames = []
    for frame, detection, gain in zip(add_plain_wall_orbit(frames), detections, gains, strict=True):
        is_person = detection.warp_mask(frame.shape[1], frame.shape[0])[:, :, None] > 128
        lit_frames.append(np.where(is_person, cv2.convertScaleAbs(frame, alpha=gain), frame))
    assert_no_added_error(lit_frames, detections)


@pytest.mark.parametrize("is_mask_empty", [False, True])
def test_drift_is_not_compensated_without_colors_of_the_person(frames, detections, is_mask_empty):
    if is_mask_empty:
        detections = [replace(detection, mask=np.zeros_like(detection.mask)) for detection in detections]
    else:
        frames = [
            frame * (detection.warp_mask(frame.shape[1], frame.shape[0])[:, :, None] == 0)
            for frame, detection in zip(frames, detections, strict=True)
        ]
    np.testing.assert_array_equal(measure_errors(frames, detections, "ramp"), DRIFTS["ramp"].std(0))


def test_upper_body_confirms_drift(frames, detections):
    assert measure_errors(crop_upper_body(frames), detections, "ramp").max() < 0.01


def test_textured_orbit_drift_is_not_overcompensated(frames, detections):
    orbit_frames = add_camera_orbit(frames * 2)[: len(frames)]  # Half speed, which optical flow can track.
    assert_no_added_error(orbit_frames, detections)
    assert (measure_errors(orbit_frames, detections, "ramp") < 0.5 * DRIFTS["ramp"].std(0)).all()
