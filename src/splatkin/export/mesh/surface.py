"""Extract a skinned triangle mesh from splats: render depth maps from all directions, and fuse them into a TSDF.

TSDF stands for truncated signed distance field.
"""

from dataclasses import dataclass, replace

import fast_simplification
import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from skimage.measure import marching_cubes
from torch import Tensor
from torch.nn.functional import grid_sample, max_pool3d, normalize, pad

from splatkin.avatar import Avatar
from splatkin.avatar.model import PosedSplats
from splatkin.body import JOINT, Pose
from splatkin.camera import Camera
from splatkin.errors import SplatkinError
from splatkin.export.bake import apply_mean_lighting, require_finite, sample_sphere_directions
from splatkin.limits import MAX_MESH_SPAN_M
from splatkin.progress import track_progress
from splatkin.splat import SkinWeights

# Rotation vectors of the left joints in the scan pose; the right ones are mirrored. They separate the legs and the
# fingers enough not to fuse, but not enough to tear a skirt.
_SCAN_POSE_ROTVECS = {"hip": (0, 0, 0.1), "index1": (0, -0.2, 0), "ring1": (0, 0.15, 0), "pinky1": (0, 0.3, 0)}
_MIN_OPACITY = 0.1  # Fainter splats do not contribute to the bounds.
_BOUNDS_MARGIN_M = 0.04

_SCAN_COUNT = 36
_CAMERA_DISTANCE_M = 8.0
_PIXEL_SIZE_M = 0.0015
_SCAN_MARGIN_PX = 40
_SOFTMIN_TEMPERATURE_M = 0.02
_BACKGROUND_DEPTH_M = 1e3

_VOXEL_SIZE_M = 0.004
_BLOCK_SIZE = 4  # Voxels along each side of a block of the coarse grid.
_VOXEL_CHUNK_SIZE = 2**16
_TRUNCATION_M = 0.012
_INSIDE_PRIOR_WEIGHT = 0.5
_FREE_SPACE_WEIGHT = 0.3  # Below 1, because rays that graze a thin part, such as a finger, would erode it.

_MIN_COMPONENT_FRACTION = 0.02  # Of the largest connected component's vertex count.
_TAUBIN_STEP_SIZES = (0.6, -0.63)
_TAUBIN_ITERATION_COUNT = 8
_TARGET_TRIANGLE_COUNT = 40_000
_SKIN_NEIGHBOR_COUNT = 8


@dataclass(frozen=True, eq=False)
class Scan:
    """A color image and a depth map of the splats."""

    camera: Camera
    colors: Tensor  # (3, H, W)
    depths_m: Tensor  # (H, W), with _BACKGROUND_DEPTH_M in the background

    @property
    def direction_to_camera(self) -> Tensor:
        """(3,) unit vector."""
        return -self.camera.camera_from_world[2, :3]

    def compute_signed_distances(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return how many meters the (P, 3) `points` are in front of the surface, and their (1, 1, P, 2) coordinates.

        The coordinates are normalized for `grid_sample`.
        """
        size_px = torch.tensor([self.camera.width, self.camera.height])
        grid = (self.camera.project(points) * (2 / size_px) - 1)[None, None]
        surface_depths_m = grid_sample(self.depths_m[None, None], grid, "nearest", "border", False).flatten()
        return surface_depths_m - self.camera.compute_depths(points), grid


@dataclass(frozen=True, eq=False)
class Surface:
    """A mesh in the scan pose, with the splats and scans that it was extracted from."""

    vertices: Tensor  # (V, 3)
    triangles: Tensor  # (T, 3), counterclockwise from outside
    skin: SkinWeights
    posed: PosedSplats
    scans: list[Scan]


def extract_surface(avatar: Avatar) -> Surface:
    """Return a smoothed, simplified and skinned mesh of the visible surface of `avatar`."""
    posed = require_finite(_apply_scan_pose(avatar))
    means = posed.means[posed.splats.opacities > _MIN_OPACITY]
    if len(means) < _SKIN_NEIGHBOR_COUNT:
        raise _make_no_surface_error(f"only {len(means)} have an opacity above {_MIN_OPACITY}")
    bounds_min = means.amin(0) - _BOUNDS_MARGIN_M
    bounds_max = means.amax(0) + _BOUNDS_MARGIN_M
    span_m = (bounds_max - bounds_min).max()
    if span_m > MAX_MESH_SPAN_M:
        raise SplatkinError(
            f"The avatar's splats span over {MAX_MESH_SPAN_M} m ({float(span_m):.2f} m). Export it without --mesh."
        )

    directions = track_progress(sample_sphere_directions(_SCAN_COUNT), "Scanning the surface")
    scans = [_render_scan(posed, means, direction) for direction in directions]
    tsdf = _build_tsdf_grid(scans, means, bounds_min, bounds_max)
    if not tsdf.min() < 0 < tsdf.max():
        raise _make_no_surface_error("their depth maps enclose no volume")

    vertices, faces = marching_cubes(tsdf.numpy(), 0, allow_degenerate=True)[:2]
    vertices, faces = _remove_small_components(vertices, faces)
    vertices = _smooth_vertices(vertices, faces) * _VOXEL_SIZE_M + bounds_min.numpy()
    target_count = min(_TARGET_TRIANGLE_COUNT, len(faces))
    vertices, faces = fast_simplification.simplify(vertices, faces, target_count=target_count, agg=5)
    points = torch.from_numpy(vertices).float()
    return Surface(points, torch.from_numpy(faces).long(), _transfer_skin_weights(points, posed), posed, scans)


def _make_no_surface_error(reason: str) -> SplatkinError:
    return SplatkinError(f"The avatar's splats are too faint to form a surface: {reason}. Export it without --mesh.")


def _apply_scan_pose(avatar: Avatar) -> PosedSplats:
    rotations = torch.zeros_like(avatar.skeleton.joints)
    for name, rotvec in _SCAN_POSE_ROTVECS.items():
        rotations[JOINT[f"left_{name}"]] = torch.tensor(rotvec)
        rotations[JOINT[f"right_{name}"]] = -torch.tensor(rotvec)
    world_from_rest = avatar.skeleton.compute_world_from_rest(Pose(rotations, avatar.skeleton.joints[0]))
    return PosedSplats(apply_mean_lighting(avatar.get_canonical_splats()).splats, avatar.skin, world_from_rest)


def _render_scan(posed: PosedSplats, means: Tensor, forward: Tensor) -> Scan:
    """Render `posed` with a camera that looks along `forward` and is cropped to the (N, 3) `means`."""
    right = normalize(torch.linalg.cross(forward, torch.tensor([0.0, 1, 0])), dim=0)
    camera_from_world = torch.eye(4)
    camera_from_world[:3, :3] = torch.stack([right, torch.linalg.cross(forward, right), forward])
    camera_from_world[:3, 3] = torch.tensor([0, 0, _CAMERA_DISTANCE_M]) - camera_from_world[:3, :3] @ means.mean(0)
    camera = Camera.from_focal_length(_CAMERA_DISTANCE_M / _PIXEL_SIZE_M, 2, 2)
    camera = replace(camera, camera_from_world=camera_from_world)
    means_px = camera.project(means)
    top_left = means_px.amin(0).int() - _SCAN_MARGIN_PX
    bottom_right = means_px.amax(0).int() + _SCAN_MARGIN_PX
    camera = camera.crop(*top_left.tolist(), *(bottom_right - top_left).tolist())

    # Composite a soft minimum of depth. The mean depth is biased inward wherever the far side shows through.
    exponents = (_CAMERA_DISTANCE_M - camera.compute_depths(posed.means)) / _SOFTMIN_TEMPERATURE_M
    features = torch.cat([posed.splats.colors, exponents.clamp(-80, 80).exp()[:, None]], 1)  # Finite in float32.
    rendered = replace(posed, splats=replace(posed.splats, colors=features)).render(camera, (0.0,) * 4)
    channels = rendered.color.permute(2, 0, 1) / rendered.alpha.clamp_min(1e-3)
    depths_m = _CAMERA_DISTANCE_M - _SOFTMIN_TEMPERATURE_M * channels[3].log()
    return Scan(camera, channels[:3].half(), torch.where(rendered.alpha > 0.5, depths_m, _BACKGROUND_DEPTH_M))


def _fuse_scans(scans: list[Scan], points: Tensor) -> Tensor:
    """Return the TSDF at (P, 3) `points`, from -1 inside to 1 outside.

    A scan has no weight at points that are occluded in it. Points occluded in all scans count as inside.
    """
    weighted_sums = torch.full((len(points),), -_INSIDE_PRIOR_WEIGHT)
    weight_sums = torch.full((len(points),), _INSIDE_PRIOR_WEIGHT)
    for scan in scans:
        distances = scan.compute_signed_distances(points)[0] / _TRUNCATION_M
        weights = (distances > -1) * torch.where(distances > 1, _FREE_SPACE_WEIGHT, 1)
        weighted_sums.addcmul_(distances.clamp_(max=1), weights)
        weight_sums.add_(weights)
    return weighted_sums / weight_sums


def _build_tsdf_grid(scans: list[Scan], means: Tensor, bounds_min: Tensor, bounds_max: Tensor) -> Tensor:
    """Return the TSDF on a voxel grid whose origin is `bounds_min`.

    Only blocks near one of `means` or near the coarse surface are evaluated at full resolution.
    """
    block_size_m = _BLOCK_SIZE * _VOXEL_SIZE_M
    block_counts = ((bounds_max - bounds_min) / block_size_m).ceil().int().tolist()
    block_centers = bounds_min + block_size_m * torch.ones(block_counts).nonzero() + (block_size_m - _VOXEL_SIZE_M) / 2
    is_inside = (_fuse_scans(scans, block_centers) < 0).view(block_counts).float()
    splat_blocks = ((means - bounds_min) / block_size_m).long()
    has_splat = torch.zeros(block_counts).index_put_(tuple(splat_blocks.T), torch.ones(()))

    is_near_surface = _dilate_mask(is_inside) & _dilate_mask(1 - is_inside)
    fine_blocks = (is_near_surface | _dilate_mask(has_splat)).nonzero()
    voxels = (_BLOCK_SIZE * fine_blocks[:, None] + torch.ones([_BLOCK_SIZE] * 3).nonzero()).flatten(0, 1)
    tsdf = 1 - 2 * is_inside
    for axis in range(3):
        tsdf = tsdf.repeat_interleave(_BLOCK_SIZE, axis)
    for chunk in track_progress(voxels.split(_VOXEL_CHUNK_SIZE), "Fusing the scans"):
        tsdf[tuple(chunk.T)] = _fuse_scans(scans, bounds_min + _VOXEL_SIZE_M * chunk)
    return pad(tsdf[1:-1, 1:-1, 1:-1], (1,) * 6, value=1)  # Mark the border as outside, so the surface is closed.


def _dilate_mask(mask: Tensor) -> Tensor:
    return max_pool3d(mask[None], 3, 1, 1)[0] > 0


def _build_adjacency(faces: np.ndarray, vertex_count: int) -> coo_array:
    edges = (faces.flatten(), np.roll(faces, 1, 1).flatten())
    return coo_array((np.ones(faces.size, np.float32), edges), (vertex_count, vertex_count))


def _remove_small_components(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `vertices` and `faces` without floaters and internal cavities."""
    labels = connected_components(_build_adjacency(faces, len(vertices)), directed=False)[1]
    component_sizes = np.bincount(labels)
    is_kept = component_sizes[labels] >= _MIN_COMPONENT_FRACTION * component_sizes.max()
    new_indices = is_kept.cumsum() - 1
    return vertices[is_kept], new_indices[faces[is_kept[faces[:, 0]]]]


def _smooth_vertices(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Apply Taubin smoothing, which does not shrink the mesh."""
    adjacency = _build_adjacency(faces, len(vertices)).tocsr()
    degrees = adjacency.sum(1)[:, None].clip(1)
    for step_size in _TAUBIN_STEP_SIZES * _TAUBIN_ITERATION_COUNT:
        vertices = vertices + step_size * (adjacency @ vertices / degrees - vertices)
    return vertices


def _transfer_skin_weights(points: Tensor, posed: PosedSplats) -> SkinWeights:
    """Blend the skin weights of the splats nearest to (P, 3) `points`, by opacity and inverse squared distance."""
    distances_m, neighbors = map(torch.from_numpy, KDTree(posed.means).query(points, _SKIN_NEIGHBOR_COUNT, workers=-1))
    weights = posed.skin.weights[neighbors] * (posed.splats.opacities[neighbors] + 0.01)[:, :, None]
    weights = (weights / (distances_m[:, :, None].float() + 0.002) ** 2).flatten(1)
    dense_weights = torch.zeros(len(points), len(posed.world_from_rest))
    dense_weights.scatter_add_(1, posed.skin.joints[neighbors].long().flatten(1), weights)
    return SkinWeights.from_dense(dense_weights)
