"""Bake a posed avatar into static 3D Gaussians, without skinning or shading."""

import math
from dataclasses import dataclass, replace

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar.model import PosedSplats
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.compute.devices import map_tensors
from splatkin.errors import SplatkinError
from splatkin.splat import Shading, Splats, shade
from splatkin.splat.shading import evaluate_sh_basis

PLY_FROM_WORLD = torch.diag(torch.tensor([1.0, -1, -1]))  # Right, down, forward.
SPZ_FROM_WORLD = torch.eye(3)  # Right, up, back.

_SH_C0 = 0.28209479  # The spherical harmonic (SH) of degree 0.
_MIN_SCALE_M = 1e-6
_CHUNK_SIZE = 2**15  # Splats per chunk, so that their colors from all directions fit in the CPU cache.
_FIT_DIRECTION_COUNT = 64
_FIT_CAMERA_DISTANCE_M = 1000.0  # Far enough that all splats have the same view direction.
# People are rarely viewed from far above or below, so directions whose |y| exceeds this get a lower weight.
_STEEP_DIRECTION_Y = 0.55
_STEEP_DIRECTION_WEIGHT = 0.1
# The mean of each SH basis function over the camera-facing normals, weighted by projected area.
_MEAN_VISIBLE_SH_BASIS = torch.tensor([0, -2 / 3 * 0.48860251, 0, 0, 0, 0.5 * 0.31539157, 0, 0])


@dataclass(frozen=True, eq=False)
class StaticSplats:
    """Splats whose color depends only on the view direction, as in standard 3DGS."""

    splats: Splats
    sh_coefficients: Tensor  # (N, K, 3) from degree 1, where K is 0, 3, 8 or 15

    @property
    def sh_dc(self) -> Tensor:
        """(N, 3) SH coefficients of degree 0."""
        return (self.splats.colors - 0.5) / _SH_C0


def require_finite[T](value: T) -> T:
    """Return `value`, or raise if any tensor in it contains a NaN or an infinity.

    All exported data passes through here, because one NaN makes other programs crash or show nothing.
    """

    def check_tensor(tensor: Tensor) -> Tensor:
        if not tensor.isfinite().all():
            raise SplatkinError(
                f"The avatar or its motion gives values that are not finite ({int((~tensor.isfinite()).sum())} in a "
                f"tensor of shape {tuple(tensor.shape)}). Check both files for corruption."
            )
        return tensor

    return map_tensors(value, check_tensor)


def bake_splats(posed: PosedSplats, view_dependent: bool, file_from_world: Tensor) -> StaticSplats:
    """Apply the skinning and shading of `posed`, and convert to the file's axes with the (3, 3) `file_from_world`.

    With `view_dependent`, the shading is fitted with SH of degree 3. Otherwise each splat gets one color.
    """
    splat_count = len(require_finite(posed).splats.means)
    chunks = [
        _bake_chunk(_slice_splats(posed, slice(start, start + _CHUNK_SIZE)), view_dependent, file_from_world)
        for start in range(0, splat_count, _CHUNK_SIZE)
    ]
    splats = Splats.concatenate(chunk.splats for chunk in chunks)
    sh_coefficients = torch.cat([chunk.sh_coefficients for chunk in chunks])
    return require_finite(StaticSplats(splats, sh_coefficients))


def apply_mean_lighting(posed: PosedSplats) -> StaticSplats:
    """Return the rest-pose splats of `posed`, with colors and SH coefficients scaled by the mean of its lighting."""
    splats = posed.splats
    shading = posed.shading
    if shading is None:
        return StaticSplats(splats, torch.zeros(len(splats.means), 0, 3))
    gains = shading.gains[:, None] * (1 + _MEAN_VISIBLE_SH_BASIS @ shading.light)
    colors = (splats.colors * gains).clamp(0, 1)
    return StaticSplats(replace(splats, colors=colors), (shading.sh_coefficients * gains).transpose(0, 1))


def sample_sphere_directions(count: int) -> Tensor:
    """Return (count, 3) unit vectors on a Fibonacci spiral around the y axis."""
    y = (2 * torch.arange(count) + 1) / count - 1
    azimuths = torch.arange(count) * math.pi * (3 - math.sqrt(5))
    radii = (1 - y * y).sqrt()
    return torch.stack([radii * azimuths.sin(), y, radii * azimuths.cos()], 1)


def _slice_splats(posed: PosedSplats, rows: slice) -> PosedSplats:
    splats, skin = map_tensors((posed.splats, posed.skin), lambda tensor: tensor[rows])
    shading = posed.shading
    if shading:
        sh_coefficients = shading.sh_coefficients[:, rows].contiguous()
        shading = Shading(shading.normals[rows], sh_coefficients, shading.light, shading.gains[rows])
    return PosedSplats(splats, skin, posed.world_from_rest, shading)


def _bake_chunk(posed: PosedSplats, view_dependent: bool, file_from_world: Tensor) -> StaticSplats:
    splats = posed.splats
    file_from_rest = (file_from_world @ posed.skin.blend_transforms(posed.world_from_rest)[:, :3, :3]).double()

    # Linear blend skinning shears a splat, so its new axes are the eigenvectors of its posed covariance.
    rest_axes = torch.from_numpy(Rotation.from_quat(splats.unit_quats_wxyz.numpy(), scalar_first=True).as_matrix())
    covariance_factors = file_from_rest @ (rest_axes * splats.scales[:, None])
    variances, axes = torch.linalg.eigh(covariance_factors @ covariance_factors.mT)
    axes[:, :, 2] = torch.linalg.cross(axes[:, :, 0], axes[:, :, 1])  # Make the axes right-handed.
    quats_wxyz = torch.from_numpy(Rotation.from_matrix(axes.numpy()).as_quat(scalar_first=True)).float()
    scales = variances.clamp_min(_MIN_SCALE_M**2).sqrt().float()

    if view_dependent and posed.shading:
        colors, sh_coefficients = _fit_sh_coefficients(posed, posed.shading, file_from_world)
    else:
        colors = apply_mean_lighting(posed).splats.colors
        sh_coefficients = torch.zeros(len(scales), 0, 3)
    means = posed.means @ file_from_world.T
    return StaticSplats(Splats(means, quats_wxyz, scales, splats.opacities, colors), sh_coefficients)


def _fit_sh_coefficients(posed: PosedSplats, shading: Shading, file_from_world: Tensor) -> tuple[Tensor, Tensor]:
    """Fit (N, 3) colors and (N, 15, 3) SH coefficients to the shaded colors from all directions, by least squares.

    The fit rotates each splat's own SH with the splat. It also absorbs the lighting, which is fixed to a level camera.
    """
    directions = sample_sphere_directions(_FIT_DIRECTION_COUNT)
    x, _, z = directions.T
    camera_from_world = torch.eye(4).repeat(_FIT_DIRECTION_COUNT, 1, 1)
    camera_from_world[:, :3, :3] = rotvec_to_rotmat(x.atan2(z)[:, None] * torch.tensor([0, -1, 0]))
    camera_from_world[:, :2, :3] *= -1
    camera_directions = (camera_from_world[:, :3, :3] @ directions[:, :, None])[:, :, 0]
    camera_from_world[:, :3, 3] = _FIT_CAMERA_DISTANCE_M * camera_directions
    shaded_colors = torch.stack(
        [shade(posed.splats, posed.skin, shading, transform @ posed.world_from_rest) for transform in camera_from_world]
    )

    weights = torch.where(directions[:, 1:2].abs() < _STEEP_DIRECTION_Y, 1, _STEEP_DIRECTION_WEIGHT)
    pseudoinverse = torch.linalg.pinv(weights * _evaluate_fit_basis(directions @ file_from_world.T)) * weights.T
    coefficients = (pseudoinverse @ shaded_colors.flatten(1)).unflatten(1, (-1, 3))
    return coefficients[0], coefficients[1:].transpose(0, 1)


def _evaluate_fit_basis(directions: Tensor) -> Tensor:
    """Return (D, 16) values at (D, 3) `directions`: the constant 1, then the SH basis of degrees 1 to 3."""
    x, y, z = normalize(directions, dim=1).T
    third_degree = (
        -0.59004359 * y * (3 * x * x - y * y),
        2.89061144 * x * y * z,
        -0.45704580 * y * (5 * z * z - 1),
        0.37317633 * z * (5 * z * z - 3),
        -0.45704580 * x * (5 * z * z - 1),
        1.44530572 * z * (x * x - y * y),
        -0.59004359 * x * (x * x - 3 * y * y),
    )
    return torch.cat([torch.ones(len(x), 1), evaluate_sh_basis(directions), torch.stack(third_degree, 1)], 1)
