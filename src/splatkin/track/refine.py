"""Whole-sequence refinement: one shape, one focal length and a pose for each frame, fitted to all frames at once."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.body import Body, Pose, landmarks
from splatkin.body.model import sample_farthest_vertices
from splatkin.body.skeleton import transform_poses
from splatkin.camera import CameraTrajectory
from splatkin.perception import PersonObservations
from splatkin.progress import track_progress
from splatkin.track.initialization import initialize_poses, initialize_shape
from splatkin.track.losses import priors
from splatkin.track.losses.foot_contact import FootContacts
from splatkin.track.losses.initial_poses import compute_given_pose_loss, compute_regressor_loss
from splatkin.track.losses.keypoints import Keypoints, compute_offset_prior
from splatkin.track.losses.silhouette import SilhouetteLoss
from splatkin.track.model import PersonTrack
from splatkin.track.parameters import TrackParameters
from splatkin.track.regressors.model import BodyRegressor
from splatkin.track.settings import Method, RefinementSettings
from splatkin.track.sparse_body import BODY_JOINT_COUNT

_LOG_FOCAL_STD = 0.5
# Errors are correlated between frames, so the priors on per-sequence variables are weighted by the frame count.
_SHAPE_PRIOR_WEIGHT = 0.1
_FOCAL_PRIOR_WEIGHT = 0.02


def track_person(
    observations: PersonObservations,
    cameras: Sequence[CameraTrajectory],
    body: Body,
    regressor: BodyRegressor,
    method: Method,
    settings: RefinementSettings,
    fit_focal: bool,
    known_shape: Tensor | None = None,
) -> tuple[PersonTrack, Tensor]:
    """Track the frames that have a detection or a silhouette in any stream.

    `cameras` are at the resolution of `observations`. Poses that come with the stream act as a prior, and with a
    calibration they replace the regressor. Returns the track and the first camera's intrinsic matrix, whose focal
    length is optimized if `fit_focal`.
    """
    primary = observations[0].stream
    frame_indices = sorted({index for stream in observations for index in (*stream.detections, *stream.silhouettes)})
    reference_from_world = cameras[0][frame_indices[0]].camera_from_world
    shape = initialize_shape(body, primary) if known_shape is None else known_shape
    given = transform_poses(primary.motion.poses[frame_indices], reference_from_world) if primary.motion else None
    if given and not fit_focal:
        initial = given
    else:
        initial = initialize_poses(body, shape, observations, cameras, frame_indices, regressor, method)
    if given:  # Without a calibration, only their root pose is meaningless.
        initial.rotations[:, 1:] = given.rotations[:, 1:]

    world_from_reference = reference_from_world.inverse()
    cameras = [camera.select_frames(frame_indices) for camera in cameras]
    cameras = [replace(camera, camera_from_world=camera.camera_from_world @ world_from_reference) for camera in cameras]
    if cameras[0].is_static:
        cameras[0] = replace(cameras[0], camera_from_world=torch.eye(4)[None])  # Without rounding error.
    may_leave_view = len(cameras) > 1 or not cameras[0].is_static
    parameters = TrackParameters(body, shape, initial, cameras[0], may_leave_view)
    objective = _Objective(observations, cameras, frame_indices, body, shape, initial, given, not fit_focal, settings)
    optimizer = parameters.create_optimizer(settings, fit_shape=known_shape is None, fit_focal=fit_focal)
    # Without keypoints, the priors alone would pull the given poses too far for the silhouettes to recover.
    first_step = 0 if objective.has_keypoints else settings.keypoint_steps
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _get_lr_scale(first_step + step, settings))
    steps = range(first_step, settings.keypoint_steps + settings.silhouette_steps)
    for step in track_progress(steps, "Refining the track"):
        # A robust loss ignores large initial errors, so its scale starts wide.
        robust_scale = max(1, 4 - 6 * step / settings.keypoint_steps)
        loss = objective.compute_loss(parameters, robust_scale, use_silhouettes=step >= settings.keypoint_steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    with torch.no_grad():
        poses, camera = parameters.decode()
    poses = transform_poses(poses, world_from_reference)
    track = PersonTrack(frame_indices, poses, parameters.shape.detach(), observations[0].sampled_frames)
    return track, camera.intrinsic


class _Objective:
    """The refinement loss. `cameras` and the `initial` and `given` poses are in the reference camera's coordinates."""

    def __init__(
        self,
        observations: PersonObservations,
        cameras: Sequence[CameraTrajectory],
        frame_indices: list[int],
        body: Body,
        shape: Tensor,
        initial: Pose,
        given: Pose | None,
        is_calibrated: bool,
        settings: RefinementSettings,
    ) -> None:
        self.has_keypoints = any(stream.detections for stream in observations)
        self._body = body
        self._other_cameras = cameras[1:]
        self._given = given
        self._is_calibrated = is_calibrated
        self._times_s = torch.tensor(observations[0].stream.times_s[frame_indices], dtype=torch.float32)
        self._surface = body.vertices[sample_farthest_vertices(body, settings.surface_point_count)]
        self._keypoints = [
            Keypoints.stack([stream.detections.get(index) for index in frame_indices]) for stream in observations
        ]
        self._silhouette_losses = [
            SilhouetteLoss(stream.silhouettes, frame_indices) if stream.silhouettes else None for stream in observations
        ]
        self._px_per_m = [
            camera.intrinsic[0, 0] / camera.compute_depths(initial.pelvis[:, None])[:, 0].clamp_min(0.1)
            for camera in cameras
        ]
        self._foot_contacts = FootContacts.from_keypoints(self._keypoints, self._px_per_m, self._times_s)
        centered = Pose(initial.rotations, 0 * initial.pelvis)
        self._initial_joints = body.build_skeleton(shape).posed_joints(centered)[:, :BODY_JOINT_COUNT]

    def compute_loss(self, parameters: TrackParameters, robust_scale: float, use_silhouettes: bool) -> Tensor:
        body = self._body
        poses, first_camera = parameters.decode()
        skeleton = body.build_skeleton(parameters.shape)
        transforms = skeleton.compute_world_from_rest(poses)
        rest_points = body.landmarks.apply_shape(parameters.shape) + parameters.landmark_offsets_m
        points = body.landmarks.apply_skinning(rest_points, transforms)

        loss = torch.zeros(())
        for camera, keypoints, silhouette_loss, px_per_m in zip(
            (first_camera, *self._other_cameras), self._keypoints, self._silhouette_losses, self._px_per_m, strict=True
        ):
            loss = loss + keypoints.compute_reprojection_loss(camera.project(points), px_per_m, robust_scale)
            if silhouette_loss and use_silhouettes:
                loss += silhouette_loss(self._surface, parameters.shape, transforms, camera, px_per_m)

        # Depth enters as the image scale. In meters, a shorter focal length would look like a smoother motion.
        image_pelvis = torch.cat([parameters.image_positions_m, 1.5 * parameters.log_px_per_m[:, None]], 1)
        image_points = points[:, landmarks.BODY] - poses.pelvis[:, None] + image_pelvis[:, None]
        loss += priors.compute_pose_prior(poses.rotations)
        if self.has_keypoints:
            smoothness = priors.compute_smoothness_prior(poses.rotations, image_points, self._times_s)
            loss += smoothness + priors.compute_variance_prior(poses.rotations)
        if self._given:
            loss += compute_given_pose_loss(poses, self._given, include_root=self._is_calibrated)
        else:
            loss += compute_regressor_loss(transforms, skeleton, self._initial_joints) / len(self._keypoints) ** 2
            # For the same reason, foot sliding sends no gradient to the focal length.
            log_focal_scale = parameters.log_focal_scale
            pelvis = poses.pelvis * pad((log_focal_scale.detach() - log_focal_scale).exp()[None], (2, 0), value=1)
            loss += self._foot_contacts.compute_sliding_loss(points + (pelvis - poses.pelvis)[:, None])

        shape_prior = _SHAPE_PRIOR_WEIGHT * parameters.shape.square().sum()
        focal_prior = _FOCAL_PRIOR_WEIGHT * (parameters.log_focal_scale / _LOG_FOCAL_STD).square()
        sequence_prior = shape_prior + focal_prior + compute_offset_prior(parameters.landmark_offsets_m)
        return loss + len(self._times_s) * 0.5 * sequence_prior


def _get_lr_scale(step: int, settings: RefinementSettings) -> float:
    """Decay linearly over the keypoint steps, and then restart with a cosine decay over the silhouette steps."""
    if step < settings.keypoint_steps:
        return 1 - 0.8 * step / settings.keypoint_steps
    return 0.02 + 0.4 * math.cos(math.pi / 2 * (step - settings.keypoint_steps) / settings.silhouette_steps)
