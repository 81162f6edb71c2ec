"""The trainable parameterization of an avatar, and its initialization."""

from dataclasses import dataclass, replace

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from splatkin.avatar import PosedSplats
from splatkin.avatar.correctives import OCCLUDER_COUNT, TIME_CODE_SIZE, Correctives, Nodes
from splatkin.avatar.interpolation import Interpolation
from splatkin.avatar.model import apply_expression
from splatkin.avatar.surface_sampling import SurfaceSamples
from splatkin.body import JOINT, PARENTS, Body, Pose, Skeleton
from splatkin.body.model import compute_vertex_normals, sample_farthest_vertices
from splatkin.splat import Shading, SkinWeights, Splats
from splatkin.splat.model import transform_points
from splatkin.train.settings import Settings

_NODE_COUNT = 1200
_NEIGHBOR_COUNT = 6
_DRIVER_JOINT_COUNT = 6
# The weight of the normal in nearest-neighbor searches. It separates facing surfaces: the thighs, adjacent fingers.
_NORMAL_DISTANCE_M = 0.02

# Scales are in units of the sample spacing, unless their name gives another.
_INITIAL_TANGENT_SCALE = 0.7
_INITIAL_NORMAL_SCALE = 0.2
_MAX_SCALE = 1.3
_MIN_SCALE_PX = 0.6  # The images do not constrain thinner splats, which appear as scratches in close-ups.
_MIN_SCALE_PER_STRETCH = 0.7
# Rotation vectors of left-side joints, mirrored for the right side, in the poses that stretch the surface most.
_EXTREME_POSES = (
    {"collar": (0, 0, 0.35), "shoulder": (0, 0, 1.0), "hip": (-1.6, 0, 0.2), "knee": (1.9, 0, 0.0)},
    {"collar": (0, -0.3, 0), "shoulder": (0, -1.2, 0), "elbow": (0, -2.0, 0)},
)

_INITIAL_OPACITY_LOGIT = 2.0
_INITIAL_COLOR = 0.5
# A person turning on the spot does not reveal it, and without it the underside of an arm stays dark when it is raised.
_INITIAL_OVERHEAD_LIGHT = 0.3
_OCCLUSION_STRENGTH = 0.5  # Approximates occlusion in linear light, for colors in sRGB.
_MIN_ROTATION_STD_RAD = 0.08  # Smaller motion of a joint gives too little signal for correctives.
_POSE_BASIS_SCALES = torch.tensor([1, 1, 1, 10.0])[:, None]  # An offset of 1 cm is as likely as a log gain of 0.1.

_PARENT_MATRIX = one_hot(torch.tensor((0, *PARENTS[1:])), len(PARENTS)).float()
_JOINT_ADJACENCY = _PARENT_MATRIX + _PARENT_MATRIX.T
_ADJACENT_JOINT_SLOT_SCORE = 1e-3
_ADJACENT_JOINT_DRIVER_SCORE = 0.3
_SECOND_ADJACENT_JOINT_DRIVER_SCORE = 0.05


@dataclass(frozen=True, eq=False)
class Parameters:
    """The optimized tensors, for N splats and M nodes."""

    shape_delta: Tensor  # (S,)
    node_offsets_m: Tensor  # (M, 3)
    offsets: Tensor  # (N, 3) in sample spacings
    quats_wxyz: Tensor  # (N, 4)
    log_scales: Tensor  # (N, 3) in sample spacings
    opacity_logits: Tensor  # (N,)
    colors: Tensor  # (N, 3)
    skin_weights: Tensor  # (N, 4)
    normals: Tensor  # (N, 3)
    sh_coefficients: Tensor  # (0, 3 or 8, N, 3)
    light: Tensor  # (8, 3)
    pose_basis: Tensor  # (M, 4, 3 D), before multiplication by `AvatarModel.pose_basis_scales`
    time_basis: Tensor  # (M, TIME_CODE_SIZE)


@dataclass(frozen=True, eq=False)
class Surface:
    """Constant data about the surface samples that the splats were initialized on."""

    positions: Tensor  # (N, 3)
    normals: Tensor  # (N, 3)
    spacings_m: Tensor  # (N, 3): repeated, because broadcasting over an axis of length 3 is slow
    skin: SkinWeights
    expression_basis: Tensor | None
    neighbors: Tensor  # (N, K): the indices of the nearest other samples
    node_neighbors: Tensor  # (M, K)
    node_shape_basis: Tensor  # (M, 3, S): a small change of shape is smooth, so it is interpolated from the nodes
    log_scale_limits: tuple[Tensor, Tensor]  # The minimum and the maximum, (N, 3) each.


@dataclass(frozen=True, eq=False)
class AvatarModel:
    """An avatar as a differentiable function of `parameters`."""

    initial_shape: Tensor  # (S,)
    initial_joints: Tensor  # (J, 3)
    joint_shape_basis: Tensor  # (J, 3, S)
    surface: Surface
    displaced_positions: Tensor  # (N, 3): the sample positions plus the hash field's displacement
    initial_correctives: Correctives
    pose_basis_scales: Tensor  # (M, 4, 3 D)
    view_occlusions: Tensor  # (views, M): computed once, because pose refinement barely changes them
    parameters: Parameters

    def compute_shape(self) -> Tensor:
        return self.initial_shape + self.parameters.shape_delta

    def build_skeleton(self) -> Skeleton:
        return Skeleton(self.initial_joints + self.joint_shape_basis @ self.parameters.shape_delta)

    def build_skin(self) -> SkinWeights:
        return SkinWeights(self.surface.skin.joints, self.parameters.skin_weights)

    def build_correctives(self) -> Correctives:
        pose_basis = self.parameters.pose_basis * self.pose_basis_scales
        return replace(self.initial_correctives, pose_basis=pose_basis, time_basis=self.parameters.time_basis)

    def build_splats(self, corrective_offsets_m: Tensor | float = 0) -> Splats:
        """Return the rest-pose splats, with the nodes additionally displaced by `corrective_offsets_m` (M, 3)."""
        parameters = self.parameters
        surface = self.surface
        shape_offsets_m = surface.node_shape_basis @ parameters.shape_delta
        node_offsets_m = parameters.node_offsets_m + shape_offsets_m + corrective_offsets_m
        positions = self.displaced_positions + self.initial_correctives.to_splats(node_offsets_m)
        means = torch.addcmul(positions, parameters.offsets, surface.spacings_m)
        scales = parameters.log_scales.exp() * surface.spacings_m
        return Splats(means, parameters.quats_wxyz, scales, parameters.opacity_logits.sigmoid(), parameters.colors)

    def build_shading(self, gains: Tensor) -> Shading:
        return Shading(self.parameters.normals, self.parameters.sh_coefficients, self.parameters.light, gains)

    def pose_splats(self, pose: Pose, view_index: int, time_code: Tensor | None) -> PosedSplats:
        """Return the splats in `pose`, with the occlusion of the view `view_index`.

        This equals `Avatar.pose`, but interpolates the constant and the pose-dependent offsets in one pass.
        """
        correctives = self.build_correctives()
        occlusion = self.view_occlusions[view_index]
        node_offsets_m, node_gains = correctives.evaluate_nodes(pose.rotations, occlusion, time_code)
        splats = self.build_splats(node_offsets_m)
        means = apply_expression(splats.means, self.surface.expression_basis, pose.expression)
        shading = self.build_shading(correctives.to_splats(node_gains[:, None])[:, 0])
        world_from_rest = self.build_skeleton().compute_world_from_rest(pose)
        return PosedSplats(replace(splats, means=means), self.build_skin(), world_from_rest, shading)


def initialize_model(
    body: Body, shape: Tensor, poses: Pose, meters_per_px: float, settings: Settings, samples: SurfaceSamples
) -> AvatarModel:
    """Return an untrained model, on the CPU, with one splat at each of the `samples` of `body`.

    `poses` has one pose per training view, and `meters_per_px` is the size of a pixel at the person's depth.
    """
    skeleton = body.build_skeleton(shape)
    vertices = body.vertices.apply_shape(shape)
    node_vertices = sample_farthest_vertices(body, _NODE_COUNT)
    node_weights = body.vertices.weights[node_vertices]
    nodes = Nodes(
        positions=vertices[node_vertices],
        normals=compute_vertex_normals(vertices, body.triangles)[node_vertices],
        skin=SkinWeights.from_dense(node_weights),
        disk_area_m2=samples.spacings_m.square().sum() / OCCLUDER_COUNT,
    )
    node_features = torch.cat([nodes.positions, _NORMAL_DISTANCE_M * nodes.normals], 1)
    sample_features = torch.cat([samples.positions, _NORMAL_DISTANCE_M * samples.normals], 1)
    view_occlusions = torch.stack(
        [nodes.compute_occlusion(world_from_rest) for world_from_rest in skeleton.compute_world_from_rest(poses)]
    )
    correctives = Correctives(
        nodes=nodes,
        to_splats=Interpolation.from_nearest_nodes(node_features, sample_features),
        driver_joints=_select_driver_joints(node_weights),
        rotation_statistics=_compute_rotation_statistics(poses.rotations),
        pose_basis=torch.zeros(_NODE_COUNT, 4, 3 * _DRIVER_JOINT_COUNT),
        time_basis=torch.zeros(_NODE_COUNT, TIME_CODE_SIZE),
        mean_occlusion=view_occlusions.mean(0),
        occlusion_strength=torch.tensor(_OCCLUSION_STRENGTH * settings.shading),
    )

    skin = _select_skin_joints(samples.weights)
    spacings_m = samples.spacings_m[:, None].repeat(1, 3)
    neighbors = _find_neighbors(samples.positions)
    stretch = _measure_stretch(samples.positions, skin, skeleton, neighbors)
    surface = Surface(
        positions=samples.positions,
        normals=samples.normals,
        spacings_m=spacings_m,
        skin=skin,
        expression_basis=samples.expression_basis if samples.expression_basis.numel() else None,
        neighbors=neighbors,
        node_neighbors=_find_neighbors(node_features),
        node_shape_basis=body.vertices.shape_basis[node_vertices],
        log_scale_limits=_compute_log_scale_limits(spacings_m, stretch, meters_per_px),
    )
    return AvatarModel(
        initial_shape=shape,
        initial_joints=skeleton.joints,
        joint_shape_basis=body.joint_shape_basis,
        surface=surface,
        displaced_positions=samples.positions.clone(),
        initial_correctives=correctives,
        pose_basis_scales=_POSE_BASIS_SCALES.expand_as(correctives.pose_basis).contiguous(),
        view_occlusions=view_occlusions,
        parameters=_initialize_parameters(shape, samples, skin, correctives, settings),
    )


def _initialize_parameters(
    shape: Tensor, samples: SurfaceSamples, skin: SkinWeights, correctives: Correctives, settings: Settings
) -> Parameters:
    splat_count = settings.splats
    scales = torch.tensor([_INITIAL_TANGENT_SCALE, _INITIAL_TANGENT_SCALE, _INITIAL_NORMAL_SCALE])
    overhead_light = torch.full((1, 3), _INITIAL_OVERHEAD_LIGHT * settings.shading)
    return Parameters(
        shape_delta=torch.zeros_like(shape),
        node_offsets_m=torch.zeros(_NODE_COUNT, 3),
        offsets=torch.zeros(splat_count, 3),
        quats_wxyz=samples.compute_quats_wxyz(),
        log_scales=scales.log().repeat(splat_count, 1),
        opacity_logits=torch.full((splat_count,), _INITIAL_OPACITY_LOGIT),
        colors=torch.full((splat_count, 3), _INITIAL_COLOR),
        skin_weights=skin.weights.clone(),
        normals=samples.normals.clone(),
        sh_coefficients=torch.zeros((settings.sh_degree + 1) ** 2 - 1, splat_count, 3),
        light=pad(overhead_light, (0, 0, 0, 7)),  # The first of the 8 harmonics is the vertical one.
        pose_basis=correctives.pose_basis.clone(),
        time_basis=correctives.time_basis.clone(),
    )


def _select_skin_joints(dense_weights: Tensor) -> SkinWeights:
    """Reduce `dense_weights` (N, J) to four joints per splat.

    Unused slots get joints adjacent to the used ones, so that training can give those a weight.
    """
    scores = dense_weights + _ADJACENT_JOINT_SLOT_SCORE * dense_weights @ _JOINT_ADJACENCY
    joints = scores.topk(4, 1).indices
    return SkinWeights(joints.int(), normalize(dense_weights.gather(1, joints), p=1, dim=1))


def _compute_log_scale_limits(spacings_m: Tensor, stretch: Tensor, meters_per_px: float) -> tuple[Tensor, Tensor]:
    min_scales = (_MIN_SCALE_PX * meters_per_px / spacings_m).clamp(max=_INITIAL_TANGENT_SCALE)
    # Skinning moves the centers apart in an armpit or on a knee, but does not widen the splats.
    min_tangent_scales = (_MIN_SCALE_PER_STRETCH * (stretch - 1)).clamp(max=_MAX_SCALE)
    min_scales[:, :2] = min_scales[:, :2].maximum(min_tangent_scales[:, None])
    return min_scales.log(), torch.full_like(min_scales, _MAX_SCALE).log()


def _measure_stretch(positions: Tensor, skin: SkinWeights, skeleton: Skeleton, neighbors: Tensor) -> Tensor:
    """Return the factor (N,) by which `_EXTREME_POSES` increase the distance from each point to its `neighbors`."""
    distances = []
    for part_rotations in ({}, *_EXTREME_POSES):
        rotations = torch.zeros_like(skeleton.joints)
        for part, (x, y, z) in part_rotations.items():
            rotations[JOINT[f"left_{part}"]] = torch.tensor([x, y, z])
            rotations[JOINT[f"right_{part}"]] = torch.tensor([x, -y, -z])
        world_from_rest = skeleton.compute_world_from_rest(Pose(rotations, skeleton.joints[0]))
        points = transform_points(skin.blend_transforms(world_from_rest), positions)
        distances.append((points[neighbors] - points[:, None]).norm(dim=2))
    ratios = torch.stack(distances).amax(0) / distances[0].clamp_min(1e-9)
    # The second largest ratio, because the largest may belong to a neighbor on the other thigh.
    return ratios.kthvalue(_NEIGHBOR_COUNT - 1, 1).values


def _select_driver_joints(node_weights: Tensor) -> Tensor:
    """Return the joints (M, D) with the largest `node_weights` (M, J), after diffusing those along the skeleton."""
    scores = (
        node_weights
        + _ADJACENT_JOINT_DRIVER_SCORE * node_weights @ _JOINT_ADJACENCY
        + _SECOND_ADJACENT_JOINT_DRIVER_SCORE * node_weights @ _JOINT_ADJACENCY @ _JOINT_ADJACENCY
    )
    scores[:, 0] = -1  # Correctives must not depend on the root's orientation.
    return scores.topk(_DRIVER_JOINT_COUNT, 1).indices


def _compute_rotation_statistics(rotations: Tensor) -> Tensor:
    """Return the minimum, mean, maximum and standard deviation (4, J, 3) of `rotations` (F, J, 3)."""
    minimum = rotations.amin(0)
    mean = rotations.mean(0)
    maximum = rotations.amax(0)
    std = rotations.std(0, correction=0).clamp_min(_MIN_ROTATION_STD_RAD)
    # The face and fingers are too small in the images for reliable rotations. An empty range disables them as drivers.
    small_joints = slice(JOINT["jaw"], None)
    minimum[small_joints] = mean[small_joints]
    maximum[small_joints] = mean[small_joints]
    return torch.stack([minimum, mean, maximum, std])


def _find_neighbors(features: Tensor) -> Tensor:
    """Return the indices (N, K) of the nearest other rows of `features` (N, C)."""
    _, indices = KDTree(features).query(features, range(2, 2 + _NEIGHBOR_COUNT), workers=-1)
    return torch.from_numpy(indices).int()
