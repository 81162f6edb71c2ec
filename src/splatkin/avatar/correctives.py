"""Pose-dependent effects that skinning does not model: cloth deformation and ambient occlusion.

Both are smooth, so they are evaluated at about a thousand surface nodes and interpolated to the splats.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.arrays import check_shapes
from splatkin.avatar.interpolation import Interpolation
from splatkin.compute.devices import get_device_constant
from splatkin.splat import SkinWeights
from splatkin.splat.model import transform_points, transform_vectors

OCCLUDER_COUNT = 128  # The first nodes, which cover the whole body, also act as occluding disks.
TIME_CODE_SIZE = 9
_FADE_WIDTH_RAD = 0.6  # Width of the Gaussian falloff outside a joint's training range.
_MAX_LOG_GAIN = 20  # Every color saturates by then, and an infinite gain would turn black into NaN.
_TIME_FREQUENCIES = math.pi * 2.0 ** torch.arange(TIME_CODE_SIZE // 2)


@dataclass(frozen=True, eq=False)
class Nodes:
    """The skinned surface points at which correctives are evaluated."""

    positions: Tensor  # (M, 3) in the rest pose
    normals: Tensor  # (M, 3)
    skin: SkinWeights
    disk_area_m2: Tensor  # (): the area of one occluding disk

    @torch.no_grad()
    def compute_occlusion(self, world_from_rest: Tensor) -> Tensor:
        """Return the ambient occlusion (M,), from 0 to 1, for the joint transforms `world_from_rest` (J, 4, 4).

        The occluded fraction of each node's hemisphere is approximated by the sum of the disks' form factors.
        """
        transforms = self.skin.blend_transforms(world_from_rest[:, :3])
        points = transform_points(transforms, self.positions)
        points = points - points[0]
        normals = normalize(transform_vectors(transforms, self.normals), dim=1)
        disk_centers = points[:OCCLUDER_COUNT]
        disk_normals = normals[:OCCLUDER_COUNT]

        # (M, OCCLUDER_COUNT): the height of each disk above each node's tangent plane, and the reverse.
        plane_offsets = (points * normals).sum(1)
        disk_heights = torch.addmm(-plane_offsets[:, None], normals, disk_centers.T).relu_()
        node_heights = torch.addmm(-plane_offsets[:OCCLUDER_COUNT], points, disk_normals.T).relu_()

        # The squared radius is added to each squared distance, which bounds the form factor of a nearby disk.
        squared_radius = self.disk_area_m2 / math.pi
        squared_norms = points.square().sum(1)
        disk_terms = squared_norms[:OCCLUDER_COUNT] + squared_radius
        squared_distances = torch.addmm(disk_terms, points, disk_centers.T, alpha=-2).add_(squared_norms[:, None])
        occlusion = squared_radius * disk_heights.mul_(node_heights).div_(squared_distances.square_()).sum(1)
        return occlusion.nan_to_num_().clamp(max=1)


@dataclass(frozen=True, eq=False)
class Correctives:
    """A linear model of each node's offset and log color gain, from joint rotations, occlusion and time."""

    nodes: Nodes
    to_splats: Interpolation
    driver_joints: Tensor  # (M, D) int64: the joints whose rotations affect each node
    rotation_statistics: Tensor  # (4, J, 3): minimum, mean, maximum and standard deviation of the training rotations
    pose_basis: Tensor  # (M, 4, 3 D): offset in meters and log gain, per standard deviation of each driver's rotation
    time_basis: Tensor  # (M, TIME_CODE_SIZE): log gain per term of the time code
    mean_occlusion: Tensor  # (M,): the mean over the training poses, which is baked into the colors
    occlusion_strength: Tensor  # (): the decrease in log gain per unit of occlusion above the mean

    def __post_init__(self) -> None:
        check_shapes(
            positions=(self.nodes.positions, "M 3"),
            normals=(self.nodes.normals, "M 3"),
            node_joints=(self.nodes.skin.joints, "M 4"),
            node_starts=(self.to_splats.node_starts, "M"),
            driver_joints=(self.driver_joints, "M D"),
            rotation_statistics=(self.rotation_statistics, "4 J 3"),
            pose_basis=(self.pose_basis, f"M 4 {3 * self.driver_joints.shape[-1]}"),
            time_basis=(self.time_basis, f"M {TIME_CODE_SIZE}"),
            mean_occlusion=(self.mean_occlusion, "M"),
            occlusion_strength=(self.occlusion_strength, ""),
            disk_area_m2=(self.nodes.disk_area_m2, ""),
        )

    def evaluate_nodes(self, rotations: Tensor, occlusion: Tensor, time_code: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return rest-pose offsets (M, 3) and color gains (M,) for `rotations` (J, 3) and `occlusion` (M,).

        `time_code` comes from `encode_time`, and applies only when the training motion is replayed.
        """
        minimum, mean, maximum, std = self.rotation_statistics
        # There is no data outside the training range, so a joint's contribution fades out there.
        clamped_rotations = rotations.clamp(minimum, maximum)
        squared_excess = (rotations - clamped_rotations).detach().square().sum(1, keepdim=True)
        fade = (squared_excess / -(_FADE_WIDTH_RAD**2)).exp()
        features = ((clamped_rotations - mean) / std * fade).index_select(0, self.driver_joints.flatten())
        outputs = (self.pose_basis * features.view(len(self.driver_joints), 1, -1)).sum(2)
        log_gains = outputs[:, 3] - self.occlusion_strength * (occlusion - self.mean_occlusion)
        if time_code is not None:
            log_gains = torch.addmv(log_gains, self.time_basis, time_code)
        return outputs[:, :3], log_gains.clamp(max=_MAX_LOG_GAIN).exp()


def encode_time(normalized_times: Tensor) -> Tensor:
    """Return the Fourier features (..., TIME_CODE_SIZE) of `normalized_times` in [0, 1].

    This is the time code of "Animatable 3D Gaussian", minus its mean over that interval.
    """
    times = normalized_times[..., None]
    phases = times * get_device_constant(_TIME_FREQUENCIES, times.device)
    sines = phases.sin()
    return torch.cat([sines[..., :1] - 2 / math.pi, sines[..., 1:], phases.cos(), times - 0.5], -1)
