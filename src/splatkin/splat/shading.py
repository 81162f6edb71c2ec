"""View-dependent color and lighting, both as spherical harmonics (SH)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import normalize

from splatkin.arrays import check_shapes
from splatkin.splat.model import (
    SH_CONSTANTS,
    SkinWeights,
    Splats,
    clamp_keeping_gradient,
    transform_points,
    transform_vectors,
)


@dataclass(frozen=True, eq=False)
class Shading:
    """Parameters of the shaded color, (base color + view-dependent color) × irradiance × gain.

    The light is fixed in the camera frame, like studio lighting, so it does not rotate with the subject.
    """

    normals: Tensor  # (N, 3) in the rest pose, not necessarily normalized
    sh_coefficients: Tensor  # (0, 3 or 8, N, 3): SH from degree 1, over the view direction in the rest frame
    light: Tensor  # (8, 3): SH over the normal in the camera frame; the irradiance is 1 plus their sum
    gains: Tensor  # (N,)

    def __post_init__(self) -> None:
        sh_count = len(self.sh_coefficients) if len(self.sh_coefficients) in (0, 3) else 8
        check_shapes(
            normals=(self.normals, "N 3"),
            sh_coefficients=(self.sh_coefficients, f"{sh_count} N 3"),
            light=(self.light, "8 3"),
            gains=(self.gains, "N"),
        )

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fields, in the order that the constructor takes them."""
        return self.normals, self.sh_coefficients, self.light, self.gains


def shade(splats: Splats, skin: SkinWeights, shading: Shading, camera_from_rest: Tensor) -> Tensor:
    """Return the (N, 3) shaded colors, from 0 to 1, of `splats` posed by the (J, 4, 4) `camera_from_rest`.

    Gradients reach only `splats.colors` and `shading`, so that training does not move geometry to fit the lighting.
    """
    check_shapes(colors=(splats.colors, "N 3"), normals=(shading.normals, "N 3"), joints=(skin.joints, "N 4"))
    if not splats.colors.is_cpu:
        return shade_reference(splats, skin, shading, camera_from_rest)
    skin.check_joints(len(camera_from_rest))
    inputs = (splats.colors, *shading.tensors, splats.means, skin.weights, camera_from_rest)
    return _Shade.apply(*(tensor.float().contiguous() for tensor in inputs), skin.joints.int().contiguous())


def shade_reference(splats: Splats, skin: SkinWeights, shading: Shading, camera_from_rest: Tensor) -> Tensor:
    """Compute `shade` in plain PyTorch. This is also the GPU implementation."""
    with torch.no_grad():
        transforms = skin.blend_transforms(camera_from_rest[:, :3])
        view_directions = transform_vectors(transforms[:, :, :3].mT, transform_points(transforms, splats.means))
        view_basis = evaluate_sh_basis(view_directions)[:, : len(shading.sh_coefficients)]
    colors = splats.colors + (view_basis.T[:, :, None] * shading.sh_coefficients).sum(0)
    irradiance = 1 + evaluate_sh_basis(transform_vectors(transforms, shading.normals)) @ shading.light
    return clamp_keeping_gradient(colors * irradiance * shading.gains[:, None], 0, 1)


def evaluate_sh_basis(directions: Tensor) -> Tensor:
    """Return the (N, 8) real SH of degrees 1 and 2 at the (N, 3) `directions`, with 3DGS's order and signs."""
    x, y, z = normalize(directions, dim=1).unbind(1)
    terms = (y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y)
    return torch.stack([constant * term for constant, term in zip(SH_CONSTANTS, terms, strict=True)], 1)


class _Shade(torch.autograd.Function):
    """Calls the CPU kernels, which are imported on first use because loading Numba is slow."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        from splatkin.splat.cpu.shade import shade_forward

        ctx.save_for_backward(*tensors)
        return shade_forward(tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_shaded: Tensor) -> tuple[Tensor | None, ...]:
        from splatkin.splat.cpu.shade import shade_backward

        return *shade_backward(ctx.saved_tensors, d_shaded.contiguous()), None, None, None, None
