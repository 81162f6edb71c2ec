"""The options of the `render` command, checked against the rendered images."""

import av
import numpy as np
import pytest
from PIL import Image

from splatkin import Motion
from splatkin.body import JOINT
from splatkin.cli import main
from splatkin.render import build_motion_sequence
from splatkin.render.cameras import make_portrait_camera
from splatkin_dev.samples import make_capsule_avatar


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_capsule_avatar().save("me.avatar")


def run_render(options, output):
    main(["render", "me.avatar", "-o", output, *options.split()])


def render_png(options):
    run_render(options, "a.png")
    return np.asarray(Image.open("a.png")).astype(float)


def test_transparent_render_composites_to_opaque_render():
    options = "--motion dance --frame 70 --size 90x120"
    transparent = render_png(f"{options} --background transparent")
    on_blue = render_png(f"{options} --background #0000ff")
    alpha = transparent[:, :, 3:] / 255
    assert transparent.shape == (120, 90, 4)
    assert 0.02 < alpha.mean() < 0.5
    assert np.abs(transparent[:, :, :3] * alpha + (1 - alpha) * (0, 0, 255) - on_blue).max() < 2


def test_background_image_fills_frame():
    Image.fromarray(np.repeat(np.uint8([[[255, 0, 0]] * 20 + [[0, 255, 0]] * 20]), 10, 0)).save("room.png")
    assert render_png("--size 64 --background room.png")[0, [0, -1]].tolist() == [[255, 0, 0], [0, 255, 0]]


@pytest.mark.parametrize(
    ("options", "expected_frame_count", "expected_fps"),
    [("", 66, 30), ("--motion-fps 120", 33, 60), ("--fps 10", 22, 10)],
)
def test_fps_options_set_frame_count_and_rate(options, expected_frame_count, expected_fps):
    run_render(f"--motion walk --size 32 {options}", "a.mp4")
    with av.open("a.mp4") as container:
        assert len(list(container.decode(video=0))) == expected_frame_count
        assert container.streams.video[0].average_rate == expected_fps


@pytest.mark.parametrize("view", ["auto", "fixed", "orbit", "follow"])
def test_view_keeps_whole_body_in_frame(view, tmp_path):
    run_render(f"--motion walk --fps 5 --size 80x60 --view {view}", "frames/")
    masks = np.stack([np.asarray(Image.open(path)).min(2) < 235 for path in sorted((tmp_path / "frames").iterdir())])
    heights_px = masks.any(2).sum(1)
    assert not masks[:, [0, -1]].any()
    assert not masks[:, :, [0, -1]].any()
    assert heights_px.max() > 35
    assert (heights_px[-1] > 1.3 * heights_px[0]) == (view == "fixed")  # The avatar walks toward the camera.


@pytest.mark.parametrize(
    ("view", "joint_name"), [("face", "jaw"), ("left-hand", "left_middle1"), ("right-hand", "right_middle1")]
)
def test_close_up_keeps_joint_near_center(view, joint_name):
    avatar = make_capsule_avatar()
    sequence = build_motion_sequence([avatar], [Motion.load("dance")], make_portrait_camera(100, 100), view)
    positions = avatar.skeleton.posed_joints(sequence.poses[0])[:, JOINT[joint_name]]
    for frame in range(0, len(sequence), 7):
        camera = sequence.cameras[frame]
        assert (camera.project(positions[frame]) - 50).abs().max() < 25
        assert camera.compute_depths(positions[frame]) < 1.1


def test_orbit_reverses_direction_at_midpoint():
    camera = make_portrait_camera(100, 100)
    sequence = build_motion_sequence([make_capsule_avatar()], [Motion.load("dance")], camera, "orbit")
    forward_z = sequence.cameras.camera_from_world[[0, len(sequence) // 2], 2, 2]
    assert forward_z.tolist() == pytest.approx([-1, 1], abs=0.01)


def test_smpl_poses_keep_world_frame_when_visible_to_camera():
    thetas = np.pad([[np.pi]], ((0, 0), (0, 71)))
    translations = [[0.3, 0.2, 4]]
    np.savez("plain.npz", poses=thetas, trans=translations)
    np.savez("snapshot.npz", thetas=thetas, transl=translations)
    intrinsic = [[140, 0, 47.5], [0, 140, 47.5], [0, 0, 1]]
    np.savez("camera.npz", intrinsic=intrinsic, extrinsic=np.eye(4) + np.eye(4, k=3) / 5)
    plain_image = render_png("--motion plain.npz --camera camera.npz")
    snapshot_image = render_png("--motion snapshot.npz --camera camera.npz")
    assert np.abs(plain_image - snapshot_image).max() < 30
    assert plain_image.min() < 128


def test_size_extends_capture_camera_without_cropping():
    original = render_png("--motion me.avatar")
    widened = render_png("--motion me.avatar --size 136x96")
    assert np.abs(widened[:, 20:-20] - original).max() <= 1
    assert original.min() < 128
