"""An avatar's head and shoulders in the rest pose, with their unlit colors, which are view-independent."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar import Avatar
from splatkin.body import JOINT, PARENTS
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.camera import Camera
from splatkin.compute.devices import map_tensors
from splatkin.errors import SplatkinError
from splatkin.inset.face.images import IMAGE_WIDTH_M, blur_image, make_pixel_centers
from splatkin.splat import Splats, draw

OCCLUSION_DEPTH_M = 0.014  # A point this far behind the visible surface counts as occluded.
_HEAD_JOINTS = torch.tensor([JOINT[name] for name in ("head", "jaw", "left_eye", "right_eye")])
_SELECTION_RADIUS_M = 0.28
_CAMERA_DISTANCE_M = 1.0
_FRONT_CAMERA_ROTATION = torch.diag(torch.tensor([1.0, -1, -1]))
_DEPTH_SMOOTHING_M = 0.003
_DEPTH_WEIGHT_FALLOFF_M = 0.04


@dataclass(frozen=True, eq=False)
class HeadView:
    """The color and the geometry of the head as rendered by `camera`."""

    camera: Camera
    color: Tensor  # (H, W, 3), premultiplied by alpha
    alpha: Tensor  # (H, W)
    head_coverage: Tensor  # (H, W): the fraction of each pixel that the head covers, without neck and shoulders
    points_m: Tensor  # (H, W, 3)
    normals: Tensor  # (H, W, 3)

    def composite_over(self, background: Tensor | float) -> Tensor:
        return (self.color + (1 - self.alpha[:, :, None]) * background).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class Head:
    """The splats of an avatar that lie within `_SELECTION_RADIUS_M` of the center of its head."""

    splats: Splats
    indices: Tensor  # (N,) into the avatar's splats
    head_weights: Tensor  # (N,): each splat's total skin weight on the joints of the head
    center_m: Tensor  # (3,)

    @staticmethod
    def from_avatar(avatar: Avatar) -> "Head":
        head_weights = (avatar.skin.weights * torch.isin(avatar.skin.joints, _HEAD_JOINTS)).sum(1)
        is_on_head = head_weights > 0.5
        if avatar.skeleton.parents != PARENTS or not is_on_head.any():
            raise SplatkinError("The avatar has no head on splatkin's skeleton. Use an avatar that `create` made.")
        head_means = avatar.splats.means[is_on_head]
        center_m = (head_means.amin(0) + head_means.amax(0)) / 2
        indices = ((avatar.splats.means - center_m).norm(dim=1) < _SELECTION_RADIUS_M).nonzero()[:, 0]
        return Head(
            map_tensors(avatar.splats, lambda values: values[indices]), indices, head_weights[indices], center_m
        )

    def make_camera(self, size_px: int, yaw_rad: float = 0, pitch_rad: float = 0) -> Camera:
        """Return a camera facing the head. Positive `yaw_rad` moves it to the person's left, `pitch_rad` downward."""
        yaw, pitch = rotvec_to_rotmat(torch.tensor([[0, yaw_rad, 0], [pitch_rad, 0, 0]], dtype=torch.float32))
        camera_from_world = torch.eye(4)
        camera_from_world[:3, :3] = _FRONT_CAMERA_ROTATION @ (yaw @ pitch).T
        camera_from_world[:3, 3] = torch.tensor([0, 0, _CAMERA_DISTANCE_M]) - camera_from_world[:3, :3] @ self.center_m
        camera = Camera.from_focal_length(size_px * _CAMERA_DISTANCE_M / IMAGE_WIDTH_M, size_px, size_px)
        return replace(camera, camera_from_world=camera_from_world)

    @torch.no_grad()
    def render_view(self, camera: Camera) -> HeadView:
        # The back of the head shows slightly through the face and would bias a plain mean, so near splats weigh more.
        splat_depths_m = camera.compute_depths(self.splats.means)[:, None]
        depth_weights = ((camera.compute_depths(self.center_m) - splat_depths_m) / _DEPTH_WEIGHT_FALLOFF_M).exp()
        channels = [self.splats.colors, depth_weights * splat_depths_m, depth_weights, self.head_weights[:, None]]
        rendering = draw(replace(self.splats, colors=torch.cat(channels, 1)), camera, antialias=True)
        color, depth_sums, weight_sums, head_coverage = rendering.color.split([3, 1, 1, 1], 2)
        alpha = rendering.alpha[:, :, None]
        premultiplied_depths_m = alpha * depth_sums / weight_sums.clamp_min(1e-12)

        # Splats lie in uneven layers, on which a projected photo would shift with the view, so the depth is smoothed.
        # The weights keep the neck from being smoothed into the chin.
        smoothing_weights = head_coverage.square() + 0.01
        smoothed_depths_m = blur_image(smoothing_weights * premultiplied_depths_m, _DEPTH_SMOOTHING_M)
        smoothed_alpha = blur_image(smoothing_weights * alpha, _DEPTH_SMOOTHING_M)
        rays = camera.unproject(make_pixel_centers(camera.width, camera.height))
        camera_points_m = rays * smoothed_depths_m / smoothed_alpha.clamp_min(1e-9)
        world_from_camera = camera.camera_from_world.inverse()
        points_m = camera_points_m @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]
        return HeadView(camera, color, rendering.alpha, head_coverage[:, :, 0], points_m, compute_normals(points_m))


def compute_normals(points_m: Tensor) -> Tensor:
    """Return the unit normals of an (H, W, 3) map of surface points."""
    tangents = torch.gradient(blur_image(points_m, _DEPTH_SMOOTHING_M / 2), dim=(0, 1))
    return normalize(torch.linalg.cross(*tangents), dim=2)
