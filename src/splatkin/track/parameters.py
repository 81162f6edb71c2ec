"""The optimized variables of whole-sequence refinement."""

from dataclasses import replace

import torch
from torch import Tensor

from splatkin.body import Body, Pose
from splatkin.camera import Camera, CameraTrajectory
from splatkin.track.losses.priors import ROTATION_STD
from splatkin.track.settings import RefinementSettings

_ROTATION_UNITS_RAD = (3 * ROTATION_STD).clamp(max=1)
_MIN_DEPTH_M = 2.0


class TrackParameters:
    """In the coordinates of a reference camera, starting from `poses` and `shape`.

    The pelvis is stored as an image position and a scale, which a change of focal length leaves unchanged. If the
    person `may_leave_view`, the image is that of a camera moved back until the pelvis is in front of it in all frames.
    """

    def __init__(self, body: Body, shape: Tensor, poses: Pose, camera: CameraTrajectory, may_leave_view: bool) -> None:
        self._camera = camera
        depth_offset_m = (_MIN_DEPTH_M - poses.pelvis[:, 2].min()).clamp_min(0)
        self._offset_m = depth_offset_m * torch.tensor([0, 0, may_leave_view])
        pelvis = poses.pelvis + self._offset_m
        px_per_m = camera.intrinsic[0, 0] / pelvis[:, 2]
        self._median_px_per_m = float(px_per_m.median())

        self.rotations = poses.rotations / _ROTATION_UNITS_RAD  # (F, J, 3)
        self.image_positions_m = (pelvis @ camera.intrinsic.T)[:, :2] / pelvis[:, 2:] / self._median_px_per_m  # (F, 2)
        self.log_px_per_m = px_per_m.log()  # (F,)
        self.shape = shape.clone()  # (S,)
        self.log_focal_scale = torch.zeros(())
        self.landmark_offsets_m = torch.zeros_like(body.landmarks.template)  # (landmarks, 3)

    def create_optimizer(self, settings: RefinementSettings, fit_shape: bool, fit_focal: bool) -> torch.optim.Adam:
        learning_rates = [
            (self.rotations, settings.rotation_lr),
            (self.image_positions_m, settings.position_lr),
            (self.log_px_per_m, settings.position_lr),
            (self.landmark_offsets_m, settings.landmark_offset_lr),
            *([(self.shape, settings.shape_lr)] if fit_shape else []),
            *([(self.log_focal_scale, settings.focal_length_lr)] if fit_focal else []),
        ]
        groups = [{"params": tensor.requires_grad_(), "lr": learning_rate} for tensor, learning_rate in learning_rates]
        return torch.optim.Adam(groups, betas=settings.betas, fused=True)

    def decode(self) -> tuple[Pose, CameraTrajectory]:
        """Return the poses, and the camera with the current focal length."""
        intrinsic = self._camera.intrinsic * torch.cat([self.log_focal_scale.exp().expand(2), torch.ones(1)])
        reference = Camera(intrinsic, torch.eye(4), self._camera.width, self._camera.height)
        rays = reference.unproject(self.image_positions_m * self._median_px_per_m)
        pelvis = rays * (intrinsic[0, 0] / self.log_px_per_m.exp())[:, None] - self._offset_m
        return Pose(self.rotations * _ROTATION_UNITS_RAD, pelvis), replace(self._camera, intrinsic=intrinsic)
