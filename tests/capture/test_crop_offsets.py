"""Anipose's crop offsets. Anipose adds a camera's offset to the keypoints to get pixels of the calibrated image."""

import cv2
import numpy as np
import pytest
import torch

from splatkin import SplatkinError
from splatkin.capture import open_capture
from splatkin_dev.samples import write_video

INTRINSIC = np.array([[110.0, 0, 66], [0, 105, 44], [0, 0, 1]])
TRANSLATION_M = np.array([0.1, 0.2, 3])
POINT_M = np.array([0.3, -0.2, 0.1])


def write_project(directory, config_text, size_entries="size = [128, 96]"):
    """Write a project whose videos have half the calibrated size, and return its session directory."""
    session = directory / "day/session"
    (session / "videos-raw").mkdir(parents=True)
    (directory / "day/calibration").mkdir()
    text = ""
    for index, name in enumerate("AB"):
        write_video(session / f"videos-raw/{name}.mp4", [np.zeros((48, 64, 3), np.uint8)] * 2)
        text += f"[cam_{index}]\nname = '{name}'\n{size_entries}\nmatrix = {INTRINSIC.tolist()}\n"
        text += f"distortions = [0, 0, 0, 0, 0]\nrotation = [0, 0, 0]\ntranslation = {TRANSLATION_M.tolist()}\n"
    (directory / "day/calibration/calibration.toml").write_text(text)
    (directory / "config.toml").write_text(f"nesting = 2\n[filter]\noffset_threshold = 25\n{config_text}")
    return session


def assert_is_cropped(stream, offset_px, scale=1):
    projected, _ = cv2.projectPoints(POINT_M[None], np.zeros(3), TRANSLATION_M, INTRINSIC, None)
    expected_px = scale * (projected.flatten() + 0.5) - offset_px
    np.testing.assert_allclose(stream.camera.project(torch.tensor(POINT_M).float()), expected_px, atol=1e-3)


@pytest.mark.parametrize("size_entries", ["size = [128, 96]", ""])
def test_open_capture_applies_crop_offsets(tmp_path, size_entries):
    config_text = "[cameras.A]\noffset = [40, 12]\n[cameras.B]\noffset = [0, 0, 64, 48]\n"
    first, second = open_capture(write_project(tmp_path, config_text, size_entries)).streams
    assert_is_cropped(first, (40, 12))
    assert_is_cropped(second, (0, 0))
    assert tmp_path.resolve() / "config.toml" in first.files


def test_open_capture_scales_camera_without_crop_offset(tmp_path):
    _, second = open_capture(write_project(tmp_path, "[cameras.A]\noffset = [40, 12]\n")).streams
    assert_is_cropped(second, (0, 0), scale=0.5)


def test_open_capture_applies_duplicated_offset_once(tmp_path):
    session = write_project(tmp_path, "[cameras.A]\noffset = [40, 12]\n", "size = [64, 48]\noffset = [40, 12]")
    assert_is_cropped(open_capture(session).primary, (40, 12))


@pytest.mark.parametrize(
    ("offset", "message"), [("[100, 0]", r"crop offset \[100, 0\] it exceeds the 128x96"), ("3", "offset must be")]
)
def test_open_capture_rejects_invalid_crop_offset(tmp_path, offset, message):
    with pytest.raises(SplatkinError, match=message):
        open_capture(write_project(tmp_path, f"[cameras.A]\noffset = {offset}\n"))
