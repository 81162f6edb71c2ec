"""A motion keeps one pose per frame with its timestamp, and constant-rate outputs are resampled from those."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatkin import Motion, Pose, SplatkinError, export_avatar, render_avatars
from splatkin.camera import CameraTrajectory
from splatkin.pipeline import exports
from splatkin.track.model import PersonTrack, SceneTrack
from splatkin_dev.samples import make_front_camera, make_toy_avatar

TIMES_S = np.concatenate([np.arange(30) / 30, 1 + np.arange(11) / 10])  # A second at 30 fps, then one at 10 fps.
MEAN_FPS = 20


def make_sliding_poses(times_s):
    """Return poses that move along x at 1 m/s, so that the pelvis's x equals the time."""
    return Pose(torch.zeros(len(times_s), 55, 3), torch.tensor(np.outer(times_s, [1, 0, 0])).float())


@pytest.fixture
def motion():
    valid = torch.tensor(TIMES_S < 1.52)
    return Motion(make_sliding_poses(TIMES_S), MEAN_FPS, valid, "any", grounded=True).replace_times(TIMES_S + 7)


def test_file_keeps_one_pose_per_timestamp(motion, tmp_path):
    motion.save(tmp_path / "m.npz")
    loaded = Motion.load(tmp_path / "m.npz")
    np.testing.assert_allclose(loaded.get_times_s(), TIMES_S, atol=1e-9)
    assert torch.equal(loaded.poses.pelvis, motion.poses.pelvis)


@pytest.mark.parametrize("fps", [10, MEAN_FPS, 60])
def test_resampling_honors_timestamps(motion, fps):
    for actual in (motion.resampled(fps), motion.limit_fps(fps)):
        expected_times_s = np.arange(len(actual)) / actual.fps
        assert actual.times_s is None
        assert expected_times_s[-1] == pytest.approx(2, abs=0.11)
        np.testing.assert_allclose(actual.poses.pelvis[:, 0], expected_times_s.clip(max=2), atol=1e-5)
        assert actual.valid[expected_times_s < 1.5].all()
        assert not actual.valid[expected_times_s > 1.6].any()


def test_exported_bvh_has_constant_speed(motion, tmp_path):
    motion.save(tmp_path / "m.npz")
    make_toy_avatar().save(tmp_path / "me.avatar")
    export_avatar(tmp_path / "me.avatar", tmp_path / "m.bvh", motion=tmp_path / "m.npz")
    rows = (tmp_path / "m.bvh").read_text().partition("Frame Time:")[2].splitlines()[1:]
    steps = np.diff(np.loadtxt(rows)[:, 0])
    np.testing.assert_allclose(steps, steps.mean(), rtol=0.01)


def test_fps_override_replaces_timestamps(motion, tmp_path):
    motion.save(tmp_path / "m.npz")
    np.testing.assert_allclose(Motion.load(tmp_path / "m.npz", fps=50).get_times_s(), np.arange(41) / 50)


def test_timestamps_rounded_to_milliseconds_are_constant_rate(motion):
    assert replace(motion, fps=29.97).replace_times((np.arange(41) / 29.97).round(3)).times_s is None


@pytest.mark.parametrize("times_s", [TIMES_S[::-1], TIMES_S[:5], TIMES_S * np.nan])
def test_load_rejects_invalid_timestamps(motion, tmp_path, times_s):
    np.savez(tmp_path / "m.npz", **motion.to_arrays() | {"body": "any", "times_s": times_s})
    with pytest.raises(SplatkinError, match=r"times_s|finite"):
        Motion.load(tmp_path / "m.npz")


def test_track_stores_timestamps_of_sampled_frames(body):
    frame_indices = list(range(len(TIMES_S)))
    person = PersonTrack(frame_indices, make_sliding_poses(TIMES_S), body.get_mean_shape(), frame_indices)
    scene = SceneTrack(body, (person,), (CameraTrajectory.from_camera(make_front_camera()),), TIMES_S, MEAN_FPS)
    for motion in (scene.to_motion(person, TIMES_S), scene.to_motion(person)):
        assert len(motion) == len(TIMES_S)
        np.testing.assert_allclose(motion.poses.pelvis[:, 0], motion.get_times_s(), atol=1e-5)


def test_staged_motion_keeps_timestamps(motion):
    np.testing.assert_allclose(make_toy_avatar().staged(replace(motion, grounded=False)).times_s, TIMES_S, atol=1e-9)


def test_rendered_frames_match_poses_one_to_one(motion, tmp_path):
    motion.save(tmp_path / "variable.npz")
    motion.replace_fps(MEAN_FPS).save(tmp_path / "constant.npz")
    make_toy_avatar().save(tmp_path / "me.avatar")
    for name in ("variable", "constant"):
        options = {"motion": tmp_path / f"{name}.npz", "frame": 20, "size": "48", "view": "fixed"}
        render_avatars(tmp_path / "me.avatar", tmp_path / f"{name}.png", **options)
    assert (tmp_path / "variable.png").read_bytes() == (tmp_path / "constant.png").read_bytes()


def test_motion_fps_applies_to_default_clips_of_page():
    avatars = [make_toy_avatar()]
    *sources, _ = exports._build_clip_menu(avatars, [], motion_fps=7)
    assert [source.load_motions(avatars)[0].fps for source in sources] == [7] * 4
