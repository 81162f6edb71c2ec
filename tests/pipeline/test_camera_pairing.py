"""Commands pair videos with cameras. The sample's person rotates in place, so its frames double as a camera ring."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatkin
from splatkin.capture import open_capture
from splatkin.perception import pair_cameras
from splatkin.perception.backends.mediapipe import MediaPipeDetector
from splatkin_dev.samples import SAMPLE_FOCAL_PX, SAMPLE_VIDEO, write_video

SAMPLE_FRAMES = {"front": 0, "right": 48, "left": 118}  # In the order of the calibration, which is not alphabetical.
AVATAR_PATH = Path(__file__).parents[1] / "released/version-2.avatar"


def write_capture(directory, blank_frame_count, person_frame_count):
    directory.mkdir()
    frames = open_capture(SAMPLE_VIDEO).primary.downscale(2).read(list(SAMPLE_FRAMES.values()))
    tilt = Rotation.from_euler("x", 7.3 - 180, degrees=True)
    text = ""
    for number, (name, frame) in enumerate(zip(SAMPLE_FRAMES, frames, strict=True)):
        write_video(
            directory / f"{name}.mp4", [0 * frame.image] * blank_frame_count + [frame.image] * person_frame_count
        )
        phase = 2 * np.pi * frame.index / 150
        rotation = tilt * Rotation.from_euler("y", phase - 0.7 * np.sin(phase))
        text += f"[cam{number}]\ndistortions = [0, 0, 0, 0]\nrotation = {rotation.as_rotvec().tolist()}\n"
        text += f"matrix = [[{SAMPLE_FOCAL_PX / 2}, 0, 179.5], [0, {SAMPLE_FOCAL_PX / 2}, 239.5], [0, 0, 1]]\n"
        text += f"translation = {tilt.apply([0, -1.31, -2.85]).tolist()}\n"
    (directory / "calibration.toml").write_text(text)
    return directory


def test_pair_cameras_triangulates_detected_keypoints_in_trimmed_capture(tmp_path):
    capture = open_capture(write_capture(tmp_path / "take", 2, 1)).trim(2 / 25, None)
    streams = pair_cameras(capture, MediaPipeDetector()).streams  # In the order front, left, right.
    assert [stream.names for stream in streams] == [[f"cam{number}_frame_000002"] for number in (0, 2, 1)]


COMMANDS = {
    "create": lambda footage, output_directory: splatkin.create(footage),
    "track": lambda footage, output_directory: splatkin.track_motion(footage),
    "evaluate": lambda footage, output_directory: splatkin.evaluate(AVATAR_PATH, footage),
    "export": lambda footage, output_directory: splatkin.export_avatar(
        AVATAR_PATH, output_directory / "a.glb", motion=footage
    ),
}


@pytest.mark.filterwarnings("ignore:No LPIPS")
@pytest.mark.parametrize("command", COMMANDS)
def test_command_rejects_videos_that_cannot_be_paired(tmp_path, command):
    with pytest.raises(splatkin.SplatkinError, match=r"Cannot pair .* Name each video after its camera \(cam0,"):
        COMMANDS[command](write_capture(tmp_path / "take", 1, 0), tmp_path)
