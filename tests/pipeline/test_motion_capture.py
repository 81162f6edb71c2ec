"""`track` on the sample clip's person, alone and with other people."""

from dataclasses import replace

import av
import cv2
import numpy as np
import pybvh
import pytest
import torch

import splatkin
from splatkin.body import JOINT
from splatkin.capture import Capture, open_capture
from splatkin.cli import main
from splatkin.track import Adapter
from splatkin_dev.crowds import composite_people, detect_frames, extract_sample_sprites, recolor_clothes
from splatkin_dev.samples import SAMPLE_FOCAL_PX, SAMPLE_VIDEO, write_video

FRAME_COUNT = 14
BACKGROUND_GRAY = 150  # The default of `composite_people`.


@pytest.fixture(scope="module")
def sprites():
    return extract_sample_sprites(FRAME_COUNT)


def project_pelvis_x(motion):
    return motion.camera.project(motion.poses.pelvis)[:, 0].numpy()


def detect_main_person(path):
    """Return the main person's detections in the capture at `path`, by frame index."""
    capture = open_capture(path)
    [[detections]] = detect_frames(capture, range(len(capture)))
    return detections


def test_track_fits_limbs_and_marks_empty_frames_invalid(sprites, tmp_path, capsys):
    empty_indices = [0, 6, 7]
    frames = [
        composite_people() if index in empty_indices else composite_people((sprite, 480, 0.8))
        for index, sprite in enumerate(sprites)
    ]
    video_path = write_video(tmp_path / "in.mp4", frames)
    motion_path = tmp_path / "m.npz"
    overlay_path = tmp_path / "overlay.mp4"
    main(["track", str(video_path), "-o", str(motion_path), "--overlay", str(overlay_path)])
    assert "11 of 14" in capsys.readouterr().out

    arrays = np.load(motion_path)
    assert np.flatnonzero(~arrays["valid"]).tolist() == empty_indices
    assert arrays["joints_camera"].shape == (FRAME_COUNT, 55, 3)
    limbs = [JOINT[f"{side}_{part}"] for side in ("left", "right") for part in ("elbow", "wrist", "knee", "ankle")]
    x, y = splatkin.Motion.load(motion_path).camera.project(torch.tensor(arrays["joints_camera"][3, limbs])).int().T
    assert (frames[3][y, x] != BACKGROUND_GRAY).any(1).all()
    assert x[1] > 520 > 440 > x[5]  # The left and right wrists.

    with av.open(str(overlay_path)) as container:
        overlays = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
    has_skeleton = [
        (np.abs(overlay - frame).max(2) > 60).sum() > 1000 for overlay, frame in zip(overlays, frames, strict=True)
    ]
    assert has_skeleton == arrays["valid"].tolist()


def test_track_writes_bvh_on_ground_facing_camera(tmp_path):
    image_directory = tmp_path / "frames"
    image_directory.mkdir()
    stream = open_capture(SAMPLE_VIDEO).primary
    for frame in stream.read(range(5)):
        cv2.imwrite(str(image_directory / f"{frame.index}.png"), frame.image[:, :, ::-1])
    camera_path = tmp_path / "c.npz"
    camera = splatkin.Camera.from_focal_length(SAMPLE_FOCAL_PX, stream.width, stream.height)
    np.savez(camera_path, intrinsic=camera.intrinsic)
    main(["track", str(image_directory), "-o", str(tmp_path / "m.bvh"), "--online", "--camera", str(camera_path)])

    bvh = pybvh.read_bvh_file(tmp_path / "m.bvh")
    positions_m = {name: bvh.joint_positions()[2, index] / 100 for name, index in bvh.joint_index.items()}
    assert 1.3 < positions_m["head"][1] < 1.8
    assert abs(min(positions_m["left_foot"][1], positions_m["right_foot"][1])) < 0.06
    assert positions_m["left_wrist"][0] > 0.3 > -0.3 > positions_m["right_wrist"][0]


@pytest.mark.parametrize("online", [True, False])
def test_identity_is_kept_when_another_person_crosses_in_front(sprites, tmp_path, online):
    other_sprite = recolor_clothes(sprites[0])
    frames = [
        composite_people((sprites[index // 2], 480, 0.85), (other_sprite, x, 0.78))
        for index, x in enumerate(np.linspace(130, 830, 2 * FRAME_COUNT))
    ]
    frames += [composite_people((other_sprite, 700, 0.78))] * 2  # Without the main person.
    video_path = write_video(tmp_path / "in.mp4", frames)
    if online:
        motion = splatkin.track_motion(video_path, online=True, adapt="none")
        x_by_frame = {index: x for index, x in enumerate(project_pelvis_x(motion)) if motion.valid[index]}
    else:
        x_by_frame = {index: detection.box.center_px[0] for index, detection in detect_main_person(video_path).items()}
    assert {*range(8), *range(21, 28)} <= set(x_by_frame) <= set(range(28))
    assert np.abs(np.array(list(x_by_frame.values())) - 480).max() < 50


def test_identity_survives_background_change_and_rejects_other_person(sprites, tmp_path):
    frames = [
        composite_people((sprite, 480, 0.8), gray=200 if index < 4 else 60) for index, sprite in enumerate(sprites[:8])
    ]
    other_sprite = sprites[0].copy()
    waist_row = len(other_sprite) // 2
    other_sprite[:waist_row] = recolor_clothes(other_sprite)[:waist_row]
    frames += [composite_people(gray=200), *[composite_people((other_sprite, 180, 0.6), gray=200)] * 2]
    assert list(detect_main_person(write_video(tmp_path / "in.mp4", frames))) == list(range(8))


def test_person_is_detected_from_head_and_shoulders(sprites, tmp_path):
    frames = [composite_people((sprite, 480, 1))[:170, 340:620] for sprite in sprites[:2]]
    assert len(detect_main_person(write_video(tmp_path / "in.mp4", frames))) == 2


def test_mask_selects_person(sprites, tmp_path):
    smaller_person = (recolor_clothes(sprites[0]), 250, 0.7)
    image = composite_people(smaller_person, (sprites[0], 600, 0.9))
    mask = np.uint8(255) * (composite_people(smaller_person) != BACKGROUND_GRAY).any(2)
    for name, pixels in (("images", image[:, :, ::-1]), ("masks", mask)):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "0.png"), pixels)
    assert abs(detect_main_person(tmp_path)[0].box.center_px[0] - 250) < 20


def test_live_tracker_accepts_numpy_camera_in_inference_mode(sprites):
    with torch.inference_mode():
        camera = splatkin.Camera(np.array([[900.0, 0, 480], [0, 900, 270], [0, 0, 1]]), np.eye(4), 960, 540)
        estimate = splatkin.LiveTracker(camera).step(composite_people((sprites[0], 480, 0.8)), 0)
        assert 2 < estimate.pose.pelvis[2] < 6


def test_person_option_counts_from_left(sprites, tmp_path):
    frames = [composite_people((recolor_clothes(sprite), 250, 0.7), (sprite, 680, 0.9)) for sprite in sprites[:3]]
    video_path = write_video(tmp_path / "in.mp4", frames)
    for person, expected_x in ((None, 680), (1, 250), (2, 680)):
        motion = splatkin.track_motion(video_path, person=person, online=True)
        assert motion.valid.all()
        assert np.abs(project_pelvis_x(motion) - expected_x).max() < 20
    for online in (True, False):
        with pytest.raises(splatkin.SplatkinError, match="no more than 2"):
            splatkin.track_motion(video_path, person=3, online=online)


def test_online_tracking_finishes_each_frame_before_reading_next(sprites, tmp_path, monkeypatch):
    video_path = write_video(tmp_path / "in.mp4", [composite_people((sprite, 480, 0.8)) for sprite in sprites[:3]])
    stream = open_capture(video_path).primary
    original_step = Adapter.step
    events = []

    def read_frames(frame_indices):
        for frame in stream.read(frame_indices):
            events.append("read")
            yield frame

    def run_step(*args):
        result = original_step(*args)
        events.append("result")
        return result

    capture = Capture((replace(stream, read=read_frames),))
    monkeypatch.setattr("splatkin.pipeline.motion_capture.open_capture", lambda _: capture)
    monkeypatch.setattr(Adapter, "step", run_step)
    splatkin.track_motion(video_path, online=True)
    assert events == ["read", *["read", "result"] * 3]  # The first read checks the exposure.


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["-o", "m.fbx"], ".npz or .bvh"),
        (["-o", "m.npz", "--overlay", "in.mp4"], "also an input"),
        (["-o", "c.npz", "--camera", "c.npz"], "also an input"),
        (["-o", "m.npz", "--camera", "c.npz"], "is for 10x10"),
        (["-o", "m.npz", "--person", "0"], "no person 0"),
        (["-o", "m.npz", "--online"], "Nobody was found"),
    ],
)
def test_track_rejects_invalid_arguments(tmp_path, monkeypatch, capsys, options, expected_message):
    monkeypatch.chdir(tmp_path)
    write_video("in.mp4", [np.zeros((64, 64, 3), np.uint8)] * 2)
    np.savez("c.npz", **splatkin.Camera.from_focal_length(9, 10, 10).to_arrays())
    with pytest.raises(SystemExit, match="2"):
        main(["track", "in.mp4", *options])
    assert expected_message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 2
