"""Multi-camera captures. The sample's person rotates in place, so its frames double as views from a ring of cameras."""

import av
import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.train import Settings
from splatkin.train.exposures import Exposures
from splatkin_dev.crowds import detect_frames
from splatkin_dev.samples import SAMPLE_FOCAL_PX, SAMPLE_VIDEO, write_video

SOURCE_FRAMES = (0, 48, 118)  # The sample frame that each camera shows.
CAMERA_GAINS = (1, 0.75, 1)
PERSON_HEIGHT_M = 1.81


def read_sample_images(frame_indices):
    """Return the sample's images at half resolution."""
    return [frame.downscale(2).image for frame in open_capture(SAMPLE_VIDEO).primary.read(frame_indices)]


def pad_right(image, column_count):
    return np.pad(image, ((0, 0), (0, column_count), (0, 0)), "edge")


@pytest.fixture(scope="module")
def images():
    """One image per camera. The first also shows a bystander, who is larger and closer to the center."""
    *views, bystander = read_sample_images([*SOURCE_FRAMES, 140])
    padded = [pad_right(gain * view, 540) for gain, view in zip(CAMERA_GAINS, views, strict=True)]
    padded[0][:, 400:778] = cv2.resize(bystander, None, fx=1.05, fy=1.05)[12:492, :, ::-1]
    return [image.astype(np.uint8) for image in padded]


def write_capture(directory, images, units_per_m=1, source_frames=SOURCE_FRAMES, center_x=179.5):
    """Write a two-frame video of each of `images`, and the calibration of the cameras that see `source_frames`."""
    text = ""
    for number, (image, frame_index) in enumerate(zip(images, source_frames, strict=True), 1):
        write_video(directory / f"cam{number}.mp4", [image] * 2)
        heading = 2 * np.pi * frame_index / 150 - 0.7 * np.sin(2 * np.pi * frame_index / 150)
        tilt = Rotation.from_euler("x", 180 - 7.3, degrees=True).inv()
        rotation = tilt * Rotation.from_euler("y", heading)
        translation = -units_per_m * tilt.apply([0, 1.31, 2.85])
        text += f"[cam_0{number}]\nname = 'cam_0{number}'\nsize = [900, 480]\ndistortions = [0, 0, 0, 0]\n"
        text += f"matrix = [[{SAMPLE_FOCAL_PX / 2}, 0, {center_x}], [0, {SAMPLE_FOCAL_PX / 2}, 239.5], [0, 0, 1]]\n"
        text += f"rotation = {rotation.as_rotvec().tolist()}\ntranslation = {translation.tolist()}\n"
    (directory / "Calib.toml").write_text(text)
    return directory


def test_track_recovers_metric_size_and_position(images, tmp_path):
    overlay_path = tmp_path / "out/overlay.mp4"
    motion = splatkin.track_motion(write_capture(tmp_path, images, units_per_m=1000), overlay=overlay_path)
    joints = motion.skeleton.posed_joints(motion[0])
    assert joints[JOINT["pelvis"], ::2].norm() < 0.08
    assert joints[JOINT["left_wrist"], 0] > 0.4
    assert abs(joints[JOINT["left_eye"], 1] - 0.935 * PERSON_HEIGHT_M) < 0.04
    assert abs(joints[JOINT["left_foot"], 1]) < 0.07
    with av.open(str(overlay_path)) as container:
        assert len(list(container.decode(video=0))) == 2


def test_create_uses_all_cameras_and_learns_their_exposures(images, tmp_path, monkeypatch):
    instances = []

    def create_exposures(*args):
        instances.append(Exposures(*args))
        return instances[-1]

    monkeypatch.setattr("splatkin.train.step.Exposures", create_exposures)
    avatar_path = tmp_path / "out/me.avatar"
    settings = Settings(tracked_frames=6, views=6, splats=4000, steps=240, fine_share=0)
    splatkin.create(write_capture(tmp_path, images), avatar_path, quality=settings)
    gains = instances[0].log_gains.detach().mean(1).exp()
    assert gains[1] < 0.9 * torch.minimum(gains[0], gains[2])

    render_directory = tmp_path / "out/renders"
    scores = splatkin.evaluate(avatar_path, tmp_path, downscale=2, renders=render_directory)
    assert scores.frames == len(list(render_directory.iterdir())) == 6
    assert scores.psnr > 25


def test_identical_people_are_associated_across_cameras(tmp_path):
    # Two copies of the person, side by side. Their order is reversed in the camera that is nearly behind them.
    source_frames = (0, 70)
    images = [pad_right(np.tile(image[:, 20:340], (1, 2, 1)), 260) for image in read_sample_images(source_frames)]
    write_capture(tmp_path, images, source_frames=source_frames, center_x=319.5)
    people = detect_frames(open_capture(tmp_path), range(2), "all")
    is_on_left = [[detections[0].box.center_px[0] < 320 for detections in person] for person in people]
    assert sorted(is_on_left) == [[False, True], [True, False]]


def test_track_rejects_calibration_with_wrong_scale(images, tmp_path):
    with pytest.raises(splatkin.SplatkinError, match=r"is 1\d\.\d\d m tall"):
        splatkin.track_motion(write_capture(tmp_path, images, units_per_m=10), adapt="none")


def test_track_rejects_calibration_with_inconsistent_cameras(images, tmp_path):
    shifted_images = [np.roll(image, 150 * index, 1) for index, image in enumerate(images)]
    with pytest.raises(splatkin.SplatkinError, match="No two cameras"):
        splatkin.track_motion(write_capture(tmp_path, shifted_images, source_frames=(0, 0, 0)), adapt="none")
