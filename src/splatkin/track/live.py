"""Detect and track one person in images as they arrive."""

from dataclasses import replace

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.body.default import DEFAULT_BODY_NAME
from splatkin.body.skeleton import transform_poses
from splatkin.camera import Camera
from splatkin.capture import Frame, Stream
from splatkin.motion import Motion
from splatkin.motion.model import interpolate_poses
from splatkin.perception import Detection, KeypointDetector
from splatkin.perception.cameras import create_default_camera
from splatkin.perception.cuts import CutDetector
from splatkin.perception.flip_correction import LeftRightCorrector
from splatkin.perception.identity import IdentityTracker
from splatkin.perception.observations import make_no_person_error
from splatkin.perception.shots import describe_shots, list_excluded_frames, select_shots
from splatkin.perception.underexposure import apply_gain, estimate_gain
from splatkin.progress import log_message, track_progress
from splatkin.track.online import FrameEstimate, OnlineTracker, retarget_estimates
from splatkin.track.regressors.model import BodyRegressor
from splatkin.track.settings import Method


class ImageTracker:
    """Tracks `person`, counted from the left from 1. Without `camera`, the default focal length is assumed."""

    @torch.inference_mode(False)
    def __init__(
        self,
        detector: KeypointDetector,
        regressor: BodyRegressor,
        method: Method,
        camera: Camera | None,
        person: int | None,
    ) -> None:
        self.camera = camera
        self._regressor = regressor
        self._online_tracker = OnlineTracker(regressor, method)
        self._identity_tracker = IdentityTracker(detector, person)
        self._corrector = LeftRightCorrector(keep_history=False)

    def step(self, image: Array, time_s: float, mask: Array | None = None) -> FrameEstimate | None:
        """Track the (H, W, 3) uint8 RGB `image`. Returns None if the person is absent, or outside the (H, W) `mask`."""
        result = self._track_frame(Frame(0, image, mask), time_s)
        return result and result[1]

    @torch.inference_mode(False)
    def track_stream(self, stream: Stream) -> Motion:
        """Track every frame of `stream`, and drop the shots that do not match the main one afterwards.

        The motion has the skeleton of the median shape.
        """
        stream = apply_gain(stream, estimate_gain(stream))
        cut_detector = CutDetector(stream)
        detections = {}
        estimates = {}
        for frame in track_progress(stream.read(range(len(stream))), "Tracking", len(stream)):
            cut_detector.update(frame)
            if result := self._track_frame(frame, stream.times_s[frame.index]):
                detections[frame.index] = replace(result[0], mask=None, part_boxes={})
                estimates[frame.index] = result[1]
        if shots := select_shots(stream, cut_detector.find_cuts(), detections):
            log_message(describe_shots(shots, stream))
            excluded = list_excluded_frames(shots)
            estimates = {index: estimate for index, estimate in estimates.items() if index not in excluded}
        self._identity_tracker.check_target_found()
        if not (estimates and self.camera):
            raise make_no_person_error(stream)
        shapes = torch.stack([estimate.shape for estimate in estimates.values()])
        skeleton = self._regressor.body.build_skeleton(shapes.quantile(0.5, 0))
        poses = retarget_estimates(list(estimates.values()), skeleton)
        poses = transform_poses(poses, self.camera.camera_from_world.inverse())
        poses = interpolate_poses(poses, stream.times_s[list(estimates)], stream.times_s)
        valid = torch.tensor([index in estimates for index in range(len(stream))])
        return Motion(poses, stream.fps, valid, DEFAULT_BODY_NAME, skeleton, self.camera).replace_times(stream.times_s)

    @torch.inference_mode(False)
    def _track_frame(self, frame: Frame, time_s: float) -> tuple[Detection, FrameEstimate] | None:
        image = frame.image
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise ValueError(f"the image is {image.dtype} of shape {image.shape}, not uint8 of shape (H, W, 3)")
        self.camera = self.camera or create_default_camera(image.shape[1], image.shape[0])
        detection = self._identity_tracker.update(frame)
        if detection is None:
            return None
        return detection, self._online_tracker.step(self._corrector.update(detection, time_s), self.camera, image)
