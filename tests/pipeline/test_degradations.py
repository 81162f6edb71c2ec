"""`create` on degraded recordings, and after interruptions."""

import errno
import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.perception.background_motion import estimate_exposure_drift
from splatkin.report import IssueCode, diagnose_avatar
from splatkin.track import RefinementSettings
from splatkin.train import Settings
from splatkin.train.settings import Schedule
from splatkin.train.step import AvatarOptimizer
from splatkin_dev.crowds import detect_frames
from splatkin_dev.degradations import (
    add_camera_orbit,
    add_camera_shake,
    add_entry_and_exit,
    add_exposure_drift,
    add_occluder,
    add_second_person,
    crop_upper_body,
    select_frontal_frames,
    warp_to_child,
    warp_to_heavy_build,
)
from splatkin_dev.samples import SAMPLE_VIDEO, make_front_camera, write_video

FAST_SETTINGS = Settings(tracked_frames=30, views=28, splats=4000, steps=200, fine_share=0)
VIDEO_FPS = 6


@pytest.fixture(scope="module")
def frames():
    return [frame.image for frame in open_capture(SAMPLE_VIDEO).primary.downscale(2).read(range(0, 150, 4))]


@pytest.fixture(scope="module")
def degraded_video(frames, tmp_path_factory):
    """A heavy person who enters late, is occluded and exits early, while the exposure drifts."""
    degraded_frames = add_entry_and_exit(add_exposure_drift(add_occluder(warp_to_heavy_build(frames))))
    return write_video(tmp_path_factory.mktemp("prise été") / "<b>&'take' 1.mp4", degraded_frames, fps=VIDEO_FPS)


@pytest.fixture(scope="module")
def uninterrupted_run(degraded_video):
    """The avatar's path and its diagnostics."""
    avatar_path = degraded_video.with_name("me.avatar")
    return avatar_path, create_with_diagnostics(degraded_video, avatar_path, FAST_SETTINGS)


def create_with_diagnostics(video_path, avatar_path, settings):
    """Run `create`, and return the `Diagnostics` that its report is rendered from."""
    recorded = []

    def record_diagnostics(*args):
        recorded.append(diagnose_avatar(*args))
        return recorded[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("splatkin.pipeline.creation.diagnose_avatar", record_diagnostics)
        splatkin.create(video_path, avatar_path, quality=settings)
    [diagnostics] = recorded
    return diagnostics


def get_issue_values(diagnostics):
    return {issue.code: issue.values for issue in diagnostics.issues}


def read_report_text(avatar_path, suffix=".report.html"):
    return html.unescape(re.sub(r"<[^>]*>", " ", avatar_path.with_suffix(suffix).read_text("utf-8")))


def render_torso_colors(avatar, from_behind=False):
    """Return the (36, 3) colors of the pixels around the middle of the spine, in the rest pose."""
    camera = make_front_camera(200)
    pose = avatar.skeleton.make_rest_pose()
    pose.rotations[0, 1] = np.pi * from_behind
    x, y = camera.project(avatar.skeleton.joints[JOINT["spine2"]]).int()
    return avatar.render(camera, pose).color[y - 3 : y + 3, x - 3 : x + 3].flatten(0, 1)


def test_create_tolerates_absence_occlusion_and_exposure_drift(uninterrupted_run):
    avatar_path, _ = uninterrupted_run
    avatar = splatkin.Avatar.load(avatar_path)
    valid = avatar.motion.valid
    assert not valid[:24].any()
    assert not valid[-24:].any()
    assert valid[45:65].all()
    # The shirt is uniformly gray, and the occluder is red.
    front_colors = render_torso_colors(avatar)
    back_colors = render_torso_colors(avatar, from_behind=True)
    assert (front_colors.mean(0) - back_colors.mean(0)).abs().max() < 0.04
    assert (front_colors[:, 0] - front_colors[:, 2]).abs().max() < 0.06


def test_create_reports_absence_occlusion_and_exposure_drift(uninterrupted_run):
    avatar_path, diagnostics = uninterrupted_run
    issue_values = get_issue_values(diagnostics)
    assert issue_values[IssueCode.PERSON_NOT_FOUND]["ranges"].startswith("0.00 s to")
    assert issue_values[IssueCode.EXPOSURE_DRIFT]["exposure_range"] > 0.3
    assert IssueCode.OUTLIER_FRAMES in issue_values
    assert IssueCode.UNSEEN_SIDES not in issue_values
    outlier_frames = diagnostics.excluded_frames["outlier"]
    assert 5.8 < min(outlier_frames) / VIDEO_FPS < max(outlier_frames) / VIDEO_FPS < 7.1

    text = read_report_text(avatar_path)
    assert "The avatar from <b>&'take' 1.mp4" in text
    assert all(issue.message in text for issue in diagnostics.issues)
    assert max(map(float, re.findall(r"PSNR ([\d.]+)", text))) > 24


def test_create_resumes_to_identical_file_after_interruption_in_each_stage(
    degraded_video, uninterrupted_run, tmp_path, monkeypatch, stage_directory
):
    settings = replace(FAST_SETTINGS, schedule=Schedule(checkpoint_interval_s=0))
    output_path = tmp_path / "me.avatar"
    output_path.write_bytes(b"earlier")
    initial_cache_entries = set(stage_directory.iterdir())
    original_step = AvatarOptimizer.step
    step_count = 0

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def write_to_full_disk(path, frame):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def run_counted_step(*args):
        nonlocal step_count
        step_count += 1
        if step_count == 150:
            raise KeyboardInterrupt
        return original_step(*args)

    def run_failing_create(expected_error, target=None, replacement=None):
        with monkeypatch.context() as patch:
            if target:
                patch.setattr(target, replacement)
            with pytest.raises(expected_error):
                splatkin.create(degraded_video, output_path, quality=settings)
        assert list(tmp_path.iterdir()) == [output_path]
        assert output_path.read_bytes() == b"earlier"

    # Each finished stage's function is disabled, so a run that repeats the stage fails.
    monkeypatch.setattr(AvatarOptimizer, "step", run_counted_step)
    run_failing_create(KeyboardInterrupt, "splatkin.track.people.track_person", raise_interrupt)
    monkeypatch.delattr("splatkin.perception.people._detect_in_frames")
    run_failing_create(KeyboardInterrupt)
    monkeypatch.setattr("splatkin.track.people.track_person", lambda *_: pytest.fail("tracking was repeated"))
    run_failing_create(splatkin.SplatkinError, "splatkin.pipeline.creation.write_png", write_to_full_disk)
    splatkin.create(degraded_video, output_path, quality=settings)

    expected_path, _ = uninterrupted_run
    assert output_path.read_bytes() == expected_path.read_bytes()
    assert step_count == 150 + 80  # Training resumes from the checkpoint at step 120 of 200.
    assert set(stage_directory.iterdir()) == initial_cache_entries


def test_create_reports_and_fills_unseen_regions(frames, tmp_path):
    degraded_frames = crop_upper_body(add_camera_shake(select_frontal_frames(warp_to_child(frames))))
    video_path = write_video(tmp_path / "a.mp4", degraded_frames, fps=VIDEO_FPS)
    avatar_path = tmp_path / "me.avatar"
    issue_values = get_issue_values(create_with_diagnostics(video_path, avatar_path, replace(FAST_SETTINGS, steps=120)))
    assert "back" in issue_values[IssueCode.UNSEEN_SIDES]["sides"]
    assert issue_values[IssueCode.UNSEEN_PARTS]["parts"][:2] == ["legs", "feet"]
    back_colors = render_torso_colors(splatkin.Avatar.load(avatar_path), from_behind=True)
    assert np.ptp(back_colors.mean(0).numpy()) < 0.06


def test_create_raises_if_fit_fails(frames, tmp_path):
    """No avatar can match clothes whose color changes in every frame."""
    frame_gains = np.random.default_rng(0).uniform(0.1, 2.2, (10, 3))
    recolored_frames = [frames[0].copy() for _ in frame_gains]
    for frame, gains in zip(recolored_frames, frame_gains, strict=True):
        frame[120:420, 135:225] = (frame[120:420, 135:225] * gains).clip(0, 255)
    output_path = tmp_path / "me.avatar"
    output_path.write_bytes(b"earlier")
    settings = replace(FAST_SETTINGS, steps=60, tracking=RefinementSettings(keypoint_steps=40, silhouette_steps=20))
    with pytest.raises(splatkin.SplatkinError, match=r"The fit failed.*me\.failed\.html"):
        splatkin.create(write_video(tmp_path / "a.mp4", recolored_frames), output_path, quality=settings)
    assert output_path.read_bytes() == b"earlier"
    assert "The fit failed" in read_report_text(output_path, ".failed.html")


@pytest.mark.parametrize(
    ("degrade", "has_camera_motion"),
    [(add_second_person, False), (add_camera_orbit, True), (add_exposure_drift, False)],
)
def test_frame_statistics_measure_camera_motion_and_exposure_drift(frames, tmp_path, degrade, has_camera_motion):
    [[detections]] = detect_frames(open_capture(write_video(tmp_path / "a.mp4", degrade(frames))), range(14))
    statistics = [detection.statistics for detection in detections.values()]
    assert (np.ptp([frame.shift for frame in statistics], axis=0).max() > 0.02) == has_camera_motion
    log_gains = estimate_exposure_drift(statistics)
    if degrade is add_exposure_drift:
        np.testing.assert_allclose(np.ptp(log_gains, axis=0), np.multiply((0.48, 0.4, 0.3), 13 / 37), atol=0.02)
    else:
        assert log_gains is None
