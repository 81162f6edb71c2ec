"""The `BodyRegressor` interface, and the weights file of the default regressor."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from splatkin import Camera
from splatkin.body import landmarks
from splatkin.camera import CameraTrajectory
from splatkin.capture import Capture, Frame, Stream
from splatkin.perception import Detection, StreamObservations
from splatkin.track import METHODS, RefinementSettings, track_people
from splatkin.track.regressors.keypoint_mlp import WEIGHTS_PATH, load_keypoint_regressor

FRAME_COUNT = 8
WIDTH, HEIGHT = 96, 128
DETECTED_FRAMES = [1, 2, 5, 7]


@dataclass
class RecordingRegressor:
    """Delegates to the default regressor, and records the arguments of `encode_inputs`."""

    needs_image: bool
    calls: list = field(default_factory=list)

    def __getattr__(self, name):
        return getattr(load_keypoint_regressor(), name)

    def encode_inputs(self, detection, image, camera, virtual_camera):
        self.calls.append((detection, image, camera))
        return load_keypoint_regressor().encode_inputs(detection, image, camera, virtual_camera)


def run_tracking(body, regressor, read_frames, downscale_factor):
    """Track a person in `DETECTED_FRAMES` of a `WIDTH` x `HEIGHT` stream, and return the detections."""
    camera = Camera.from_focal_length(150, WIDTH, HEIGHT)
    times_s = np.arange(FRAME_COUNT) / 30
    stream = Stream(Path(), [""] * FRAME_COUNT, times_s, 30, WIDTH, HEIGHT, read_frames, [], camera=camera)
    points_m = (body.landmarks.template - body.joint_template[0]) * torch.tensor([1, -1, -1])
    keypoints_px = camera.project(points_m + torch.tensor([0, 0, 3])).numpy() / downscale_factor
    confidence = np.ones(landmarks.COUNT, np.float32)
    detections = {
        index: Detection(keypoints_px, confidence, points_m[landmarks.BODY].numpy(), None, None)
        for index in DETECTED_FRAMES
    }
    person = (StreamObservations(stream, list(range(FRAME_COUNT)), detections, downscale_factor=downscale_factor),)
    cameras = [CameraTrajectory.from_camera(camera)]
    settings = RefinementSettings(keypoint_steps=1, silhouette_steps=1, surface_point_count=10)
    track_people(Capture((stream,)), [person], cameras, body, regressor, METHODS["none"], settings)
    return detections


@pytest.mark.parametrize("downscale_factor", [1, 2])
def test_image_regressor_receives_pixels_of_each_detected_frame(body, downscale_factor):
    height, width = HEIGHT // downscale_factor, WIDTH // downscale_factor
    expected_images = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, height, width, 3), np.uint8)
    images = expected_images.repeat(downscale_factor, 1).repeat(downscale_factor, 2)

    def read_frames(indices):
        return (Frame(index, images[index]) for index in indices)

    regressor = RecordingRegressor(needs_image=True)
    detections = run_tracking(body, regressor, read_frames, downscale_factor)
    for index, (detection, image, camera) in zip(DETECTED_FRAMES, regressor.calls, strict=True):
        assert detection is detections[index]
        np.testing.assert_array_equal(image, expected_images[index], strict=True)
        assert (camera.width, camera.height) == (width, height)


def test_tracking_decodes_no_frames_unless_regressor_needs_images(body):
    regressor = RecordingRegressor(needs_image=False)
    run_tracking(body, regressor, lambda indices: pytest.fail(f"decoded frames {indices}"), downscale_factor=1)
    assert [image for _, image, _ in regressor.calls] == [None] * len(DETECTED_FRAMES)


def test_to_tensors_reproduces_shipped_weights_file():
    expected = load_file(WEIGHTS_PATH)
    actual = load_keypoint_regressor().to_tensors()
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(actual[key], tensor.float()), key
