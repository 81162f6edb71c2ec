"""The initial shape and poses for refinement."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import Body, Pose, landmarks
from splatkin.body.skeleton import transform_poses
from splatkin.camera import CameraTrajectory
from splatkin.capture import Stream
from splatkin.errors import SplatkinError
from splatkin.perception import PersonObservations, StreamObservations
from splatkin.perception.triangulation import triangulate_keypoints
from splatkin.progress import track_progress
from splatkin.track.online import OnlineTracker, retarget_estimates
from splatkin.track.regressors.model import BodyRegressor
from splatkin.track.settings import Method
from splatkin.track.sparse_body import BODY_JOINT_COUNT

_JOINT_STD_M = 0.04
_TYPICAL_HEIGHT_M = 1.7
_SCALE_RANGE = (0.4, 1.6)  # Of the triangulated person, relative to a typical adult.


def initialize_shape(body: Body, stream: Stream) -> Tensor:
    """Return the most likely shape for the skeleton of the stream's poses, or else the mean shape."""
    if not (stream.camera and stream.motion and stream.motion.skeleton):
        return body.get_mean_shape()
    target, template, basis = (
        joints[:BODY_JOINT_COUNT] - joints[0]
        for joints in (stream.motion.skeleton.joints, body.joint_template, body.joint_shape_basis)
    )
    jacobian = basis.flatten(0, 1) / _JOINT_STD_M
    return torch.linalg.solve(
        jacobian.T @ jacobian + torch.eye(jacobian.shape[1]), jacobian.T @ (target - template).flatten() / _JOINT_STD_M
    )


def initialize_poses(
    body: Body,
    shape: Tensor,
    observations: PersonObservations,
    cameras: Sequence[CameraTrajectory],
    frame_indices: list[int],
    regressor: BodyRegressor,
    method: Method,
) -> Pose:
    """Regress a pose for each of `frame_indices`, in the coordinates of the first camera in the first of them.

    In a frame that several streams show, the pose nearest to the triangulated keypoints is translated onto them.
    """
    skeleton = body.build_skeleton(shape)
    body_landmarks = body.landmarks[landmarks.BODY]
    hypotheses: dict[int, list[tuple[Pose, Tensor]]] = {index: [] for index in frame_indices}
    for stream, camera in zip(observations, cameras, strict=True):
        if not stream.detections:
            continue
        tracker = OnlineTracker(regressor, method)
        images = track_progress(_read_images(stream, regressor), "Tracking", len(stream.detections))
        estimates = [tracker.step(stream.detections[index], camera[index], image) for index, image in images]
        poses = retarget_estimates(estimates, skeleton)
        if len(cameras) == 1 and camera.is_static:
            return poses
        poses = _transform_to_world(poses, camera.select_frames(list(stream.detections)))
        points = body_landmarks.apply_skinning(
            body_landmarks.apply_shape(shape), skeleton.compute_world_from_rest(poses)
        )
        for row, index in enumerate(stream.detections):
            hypotheses[index].append((poses[row], points[row]))

    selected = []
    scales = []
    for index, options in hypotheses.items():
        pose, points = options[0]
        if len(options) > 1:
            views = [
                (camera[index], stream.detections[index])
                for stream, camera in zip(observations, cameras, strict=True)
                if index in stream.detections
            ]
            triangulated = torch.from_numpy(triangulate_keypoints(views)).float()
            errors = [float(_subtract_mean(points - triangulated).norm(dim=1).mean()) for _, points in options]
            pose, points = options[errors.index(min(errors))]
            pose = Pose(pose.rotations, pose.pelvis + (triangulated - points).median(0).values)
            scales.append(float(_subtract_mean(triangulated).norm() / _subtract_mean(points).norm()))
        selected.append(pose)
    if scales and not _SCALE_RANGE[0] < (scale := float(np.median(scales))) < _SCALE_RANGE[1]:
        raise SplatkinError(
            f"With this calibration the person is {_TYPICAL_HEIGHT_M * scale:.2f} m tall. "
            "Give its translations in meters or millimeters."
        )
    return transform_poses(Pose.stack(selected), cameras[0][frame_indices[0]].camera_from_world)


def _read_images(observations: StreamObservations, regressor: BodyRegressor) -> Iterator[tuple[int, Array | None]]:
    """Yield the index of each frame with a detection, and its image if `regressor` needs one."""
    if not regressor.needs_image:
        return ((index, None) for index in observations.detections)
    frames = observations.stream.downscale(observations.downscale_factor).read(list(observations.detections))
    return ((frame.index, frame.image) for frame in frames)


def _transform_to_world(poses: Pose, camera: CameraTrajectory) -> Pose:
    if camera.is_static:
        return transform_poses(poses, camera[0].camera_from_world.inverse())
    transforms = camera.camera_from_world.inverse()
    return Pose.stack([transform_poses(poses[[row]], transform)[0] for row, transform in enumerate(transforms)])


def _subtract_mean(points: Tensor) -> Tensor:
    return points - points.mean(0)
