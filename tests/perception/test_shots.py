"""Videos edited from the sample clip: only shots that continue each other are used, and false cuts lose nothing."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import splatkin
from splatkin.capture import open_capture
from splatkin.perception import Selection, detect_people, extract_mattes
from splatkin.perception.cuts import CutDetector
from splatkin.perception.shots import Shot
from splatkin.pipeline.models import load_models
from splatkin.progress import send_progress_to
from splatkin.track import RefinementSettings
from splatkin_dev.samples import SAMPLE_VIDEO, write_video

QUICK_REFINEMENT = RefinementSettings(keypoint_steps=20, silhouette_steps=5)


@pytest.fixture(scope="module")
def frames():
    return [frame.image for frame in open_capture(SAMPLE_VIDEO).primary.downscale(2).read(range(20, 44))]


def change_shirt(image):
    changed = image.copy()
    torso = changed[110:230]
    torso[(torso.max(2) < 120) & (np.ptp(torso, axis=2) < 25)] = (210, 30, 30)
    return changed


def zoom_out(image):
    affine = cv2.getRotationMatrix2D((180, 240), 0, 0.65)
    return cv2.warpAffine(image, affine, (360, 480), borderMode=cv2.BORDER_REPLICATE)


def mirror(image):
    return image[:, ::-1]


def darken(frames, gain):
    return [(gain * image).astype(np.uint8) for image in frames]


def detect(video, max_frames=8):
    return detect_people(open_capture(video), Selection(max_frames=max_frames), load_models().detector)


@pytest.mark.parametrize(
    ("edit", "mismatches"),
    [(change_shirt, {"appearance", "absent"}), (zoom_out, {"viewpoint"}), (mirror, {"mirrored"})],
)
def test_detect_people_excludes_the_shorter_mismatched_shot(frames, tmp_path, edit, mismatches):
    detections = detect(write_video(tmp_path / "cut.mp4", [*frames[:17], *map(edit, frames[17:])]))
    used, excluded = detections.shots
    assert used == Shot(0, 17) and (excluded.start, excluded.stop) == (17, 24) and excluded.mismatch in mismatches
    assert len(detections.people[0][0]) == 8 and max(detections.people[0][0]) == 16


def test_detect_people_excludes_a_dissolve_and_the_shot_after_it(frames, tmp_path):
    there_and_back = [*frames[:10], *frames[10:0:-1]]
    weights = np.clip((np.arange(60) - 36) / 8, 0, 1)
    edited = [
        cv2.addWeighted(image, 1 - weight, zoom_out(change_shirt(image)), weight, 0)
        for image, weight in zip(3 * there_and_back, weights, strict=True)
    ]
    used, transition, excluded = detect(write_video(tmp_path / "dissolve.mp4", edited, fps=8), 12).shots
    assert used.mismatch is None and transition.mismatch == "transition" and excluded.mismatch
    assert 32 <= used.stop <= 38 and 44 <= excluded.start <= 48


def test_detect_people_joins_shots_around_an_insert(frames, tmp_path):
    insert = [np.random.default_rng(0).integers(0, 255, (6, 5, 3), np.uint8).repeat(80, 0).repeat(72, 1)] * 6
    detections = detect(write_video(tmp_path / "cut.mp4", [*frames[:10], *insert, *frames[10:20]]), 12)
    assert detections.shots == [Shot(0, 10), Shot(10, 16, "absent"), Shot(16, 26)]


@pytest.mark.parametrize("edit", ["jump cut", "exposure step", "flash", "flicker", "camera bump"])
def test_detect_people_keeps_all_frames_across_harmless_change(frames, tmp_path, edit):
    edited = {
        "jump cut": [*frames[:8], *frames[16:]],
        "exposure step": [*frames[:12], *darken(frames[12:], 0.6)],
        "flash": [*frames[:12], cv2.convertScaleAbs(frames[12], alpha=1.4), *frames[13:]],
        "flicker": [*frames[:12], np.roll(frames[12], 6, 1), *frames[13:]],
        "camera bump": [*frames[:12], *(np.roll(image, (12, 20), (0, 1)) for image in frames[12:])],
    }[edit]
    detections = detect(write_video(tmp_path / "cut.mp4", edited))
    assert detections.shots == [] and len(detections.people[0][0]) == 8


@pytest.mark.parametrize("repeat_count", [1, 2, 10])
def test_find_cuts_ignores_steady_large_changes(tmp_path, repeat_count):
    stills = np.random.default_rng(0).integers(0, 255, (12, 8, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    stream = open_capture(write_video(tmp_path / "stills.mp4", stills.repeat(repeat_count, 0))).primary
    cut_detector = CutDetector(stream)
    for frame in stream.read(range(len(stream))):
        cut_detector.update(frame)
    assert cut_detector.find_cuts() == []


def test_find_cuts_tolerates_frames_that_fail_to_decode_after_a_seek(frames, tmp_path):
    stream = open_capture(write_video(tmp_path / "cut.mp4", [*frames[:12], *map(zoom_out, frames[12:])], fps=4)).primary

    def read_frames(indices):
        return (frame for frame in stream.read(indices) if len(indices) > 3)

    cut_detector = CutDetector(replace(stream, read=read_frames))
    for frame in stream.read(range(len(stream))):
        cut_detector.update(frame)
    assert cut_detector.find_cuts() == []


@pytest.mark.parametrize("online", [False, True])
def test_track_motion_invalidates_and_reports_the_other_shot(frames, tmp_path, online):
    video = write_video(tmp_path / "cut.mp4", [*map(zoom_out, frames[:7]), *frames[7:18]], fps=10)
    messages = []
    with send_progress_to(lambda event: messages.append(event.message)):
        motion = splatkin.track_motion(video, online=online, adapt="none", start=0.2, refinement=QUICK_REFINEMENT)
    assert motion.valid.tolist() == [False] * 5 + [True] * 11
    assert motion.poses.pelvis.diff(dim=0).norm(dim=1).max() < 0.3
    assert "Left out 0.20 s to 0.60 s: the camera or the framing differs. Used 0.70 s to 1.70 s." in " ".join(messages)


def test_extract_mattes_brightens_underexposed_footage(frames, tmp_path):
    levels = []
    for gain in (1, 0.35):
        capture = open_capture(write_video(tmp_path / f"{gain}.mp4", darken(frames[:3], gain)))
        models = load_models()
        [[observations]] = extract_mattes(
            capture, detect_people(capture, Selection(None, 3), models.detector), models.matting
        )
        rgba = observations.mattes[0].rgba
        levels.append(rgba[rgba[:, :, 3] == 255, :3].mean())
        assert (observations.gain > 2) == (gain < 1)
    assert levels[1] == pytest.approx(levels[0], rel=0.2)


def test_create_rejects_footage_too_dark_to_recover(frames, tmp_path):
    with pytest.raises(splatkin.SplatkinError, match=r"is underexposed: .* reach \d\d of 255"):
        splatkin.create(write_video(tmp_path / "dark.mp4", darken(frames[:3], 0.1)), tmp_path / "me.avatar")
    assert [path.name for path in tmp_path.iterdir()] == ["dark.mp4"]
