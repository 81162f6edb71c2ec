"""Frame-by-frame tracking with a regressor that adapts as frames arrive."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import Pose, Skeleton, landmarks
from splatkin.camera import Camera
from splatkin.perception import Detection
from splatkin.track.adapt import AdaptationBatch, Adapter
from splatkin.track.estimate import VirtualCamera
from splatkin.track.losses.priors import MEAN_ROTATIONS
from splatkin.track.regressors.model import BodyRegressor
from splatkin.track.settings import Method
from splatkin.track.sparse_body import BODY_JOINT_COUNT


@dataclass(frozen=True, eq=False)
class FrameEstimate:
    """One frame's result, in camera coordinates."""

    pose: Pose  # With relaxed fingers and a neutral face.
    skeleton: Skeleton
    shape: Tensor  # The default body's first coefficients.


class OnlineTracker:
    """Adapts to the detector's keypoints, or with `joints` to given keypoints that mark those joints."""

    def __init__(self, regressor: BodyRegressor, method: Method, joints: list[int] | None = None) -> None:
        self._regressor = regressor
        self._body = regressor.body if joints is None else regressor.body.use_joint_landmarks(joints)
        self.adapter = Adapter(regressor.network, self._body, regressor.pose_prior, regressor.replay_buffer, method)

    def step(
        self, detection: Detection, camera: Camera, image: Array | None = None, joints_px: Tensor | None = None
    ) -> FrameEstimate:
        """Adapt to one frame and estimate it. `joints_px` is (len(joints), 2), and required if `joints` was given."""
        rays = camera.unproject(torch.tensor(detection.keypoints_px[None, landmarks.BODY], dtype=torch.float32))
        confidence = torch.tensor(detection.confidence[None, landmarks.BODY])
        virtual_camera = VirtualCamera.from_rays(rays)
        inputs = self._regressor.encode_inputs(detection, image, camera, virtual_camera)
        if joints_px is not None:
            rays = camera.unproject(joints_px[None])
            confidence = torch.ones(1, len(joints_px))
        half_tangents = virtual_camera.half_tangents
        estimate = self.adapter.step(AdaptationBatch(inputs, half_tangents, virtual_camera.project(rays), confidence))

        [virtual_from_camera] = virtual_camera.virtual_from_camera
        [pelvis] = estimate.compute_pelvis(half_tangents)
        matrices = torch.cat([virtual_from_camera.T @ estimate.rotations[0, :1], estimate.rotations[0, 1:]])
        rotations = torch.tensor(Rotation.from_matrix(matrices.numpy()).as_rotvec(), dtype=torch.float32)
        pose = Pose(torch.cat([rotations, MEAN_ROTATIONS[BODY_JOINT_COUNT:]]), pelvis @ virtual_from_camera)
        return FrameEstimate(pose, self._body.build_skeleton(estimate.shape[0]), estimate.shape[0])


def retarget_estimates(estimates: Sequence[FrameEstimate], skeleton: Skeleton) -> Pose:
    """Return the poses of `estimates` on `skeleton`, each moved along its ray to keep its size in the image."""
    poses = Pose.stack([estimate.pose for estimate in estimates])
    sizes = torch.stack([_measure_size(estimate.skeleton) for estimate in estimates])
    return Pose(poses.rotations, poses.pelvis * (_measure_size(skeleton) / sizes)[:, None])


def _measure_size(skeleton: Skeleton) -> Tensor:
    return (skeleton.joints[:BODY_JOINT_COUNT] - skeleton.joints[0]).norm()
