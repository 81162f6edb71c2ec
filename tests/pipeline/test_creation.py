"""The extension points of `create`: replaceable models and progress listeners."""

from dataclasses import replace

import numpy as np
import pytest

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.perception.backends.mediapipe import MediaPipeDetector
from splatkin.perception.matting.color_matting import ColorMatting
from splatkin.pipeline.models import Models, load_models
from splatkin.progress import send_progress_to
from splatkin.track import RefinementSettings
from splatkin.train import Settings
from splatkin.train.settings import Schedule
from splatkin_dev.samples import SAMPLE_VIDEO, make_front_camera, write_video

FRAME_COUNT = 6
FAST_SETTINGS = Settings(
    tracked_frames=FRAME_COUNT,
    views=FRAME_COUNT,
    splats=2000,
    steps=50,
    fine_share=0,
    tracking=RefinementSettings(keypoint_steps=40, silhouette_steps=20),
)
GREEN = (0, 255, 0)


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    frames = open_capture(SAMPLE_VIDEO).primary.downscale(3).read(range(FRAME_COUNT))
    return write_video(tmp_path_factory.mktemp("video") / "in.mp4", [frame.image for frame in frames])


class FrameSkippingDetector(MediaPipeDetector):
    """Detects nobody in `skipped_image`."""

    def __init__(self, skipped_image):
        super().__init__()
        self.skipped_image = skipped_image

    def detect_body(self, image, box):
        return None if np.array_equal(image, self.skipped_image) else super().detect_body(image, box)


class GreenMatting:
    """Replaces the default mattes' colors with green."""

    def estimate_mattes(self, stream, detections, frame_indices):
        for frame, matte in ColorMatting().estimate_mattes(stream, detections, frame_indices):
            rgba = matte.rgba.copy()
            rgba[:, :, :3] = GREEN
            yield frame, replace(matte, rgba=rgba)


class CancelledError(Exception):
    pass


def test_create_uses_replaced_detector_and_matting(video_path):
    last_image = next(open_capture(video_path).primary.read([FRAME_COUNT - 1])).image
    models = Models(FrameSkippingDetector(last_image), GreenMatting(), load_models().regressor)
    avatar = splatkin.create(video_path, quality=FAST_SETTINGS, models=models)
    assert avatar.motion.valid.tolist() == [True] * (FRAME_COUNT - 1) + [False]
    camera = make_front_camera(100)
    x, y = camera.project(avatar.skeleton.joints[JOINT["spine2"]]).int()
    np.testing.assert_allclose(255 * avatar.render(camera).color[y, x], GREEN, atol=50)


def test_listener_gets_preview_and_cancels_create_which_then_resumes(video_path, tmp_path, stage_directory):
    settings = replace(FAST_SETTINGS, schedule=Schedule(min_check_interval=40, checkpoint_interval_s=0))
    output_path = tmp_path / "me.avatar"
    initial_cache_entries = set(stage_directory.iterdir())
    previews = []

    def cancel_training(event):
        if event.stage == "Training" and event.completed == 45:
            previews.append(event.preview())
            raise CancelledError

    with send_progress_to(cancel_training), pytest.raises(CancelledError):
        splatkin.create(video_path, output_path, quality=settings)
    assert list(tmp_path.iterdir()) == []
    [preview] = previews
    assert (preview.dtype, preview.shape[2:]) == (np.uint8, (3,))
    assert preview[0, 0].min() > 245  # The background is white.
    assert 0.1 < (preview.max(2) < 200).mean() < 0.6

    events = []
    with send_progress_to(events.append):
        splatkin.create(video_path, output_path, quality=settings)
    assert "Detecting the person" not in {event.stage for event in events}
    assert {event.total for event in events if event.stage == "Training"} == {50 - 40}
    assert len(splatkin.Avatar.load(output_path).motion) == FRAME_COUNT
    assert set(stage_directory.iterdir()) == initial_cache_entries
