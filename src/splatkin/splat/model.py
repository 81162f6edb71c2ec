"""The rasterizer's input and output types, and the 3DGS constants that all backends share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from splatkin.arrays import check_shapes

BLUR_PX2 = 0.3  # Added to each projected variance, so that no splat falls between pixel centers.
NEAR_PLANE_M = 0.01
GUARD_BAND = 0.15  # The projection is linearized at most this fraction of the image size outside the image.
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.99
MIN_TRANSMITTANCE = 1e-4  # Blending of a pixel stops once its transmittance is below this.
JOINTS_PER_SPLAT = 4
# Normalization constants of the spherical harmonics y, z, x, xy, yz, 3z² - 1, xz and x² - y².
SH_CONSTANTS = (-0.48860251, 0.48860251, -0.48860251, 1.09254843, -1.09254843, 0.31539157, -1.09254843, 0.54627422)


@dataclass(frozen=True, eq=False)
class Splats:
    """3D Gaussians with activated values: scales are not logarithms, and opacities are not logits."""

    means: Tensor  # (N, 3), meters
    quats_wxyz: Tensor  # (N, 4), not necessarily normalized
    scales: Tensor  # (N, 3), standard deviations in meters
    opacities: Tensor  # (N,), 0 to 1
    colors: Tensor  # (N, C): RGB, or any other channels to blend

    def __post_init__(self) -> None:
        check_shapes(
            means=(self.means, "N 3"),
            quats_wxyz=(self.quats_wxyz, "N 4"),
            scales=(self.scales, "N 3"),
            opacities=(self.opacities, "N"),
            colors=(self.colors, "N C"),
        )

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The fields, in the order that the constructor and `rasterize` take them."""
        return self.means, self.quats_wxyz, self.scales, self.opacities, self.colors

    @property
    def unit_quats_wxyz(self) -> Tensor:
        """The normalized quaternions. A zero quaternion becomes the identity, as it does in the rasterizer."""
        quats = torch.nn.functional.normalize(self.quats_wxyz, dim=1)
        return torch.where(quats.norm(dim=1, keepdim=True) < 0.5, quats.new_tensor([1, 0, 0, 0]), quats)

    @staticmethod
    def concatenate(parts: Iterable["Splats"]) -> "Splats":
        """Return the splats of all `parts`, in order."""
        fields = zip(*(part.tensors for part in parts), strict=True)
        return Splats(*(torch.cat(tensors) for tensors in fields))


@dataclass(frozen=True, eq=False)
class SkinWeights:
    """Sparse linear blend skinning weights. A splat's transform is a weighted sum of four, and may include shear."""

    joints: Tensor  # (N, 4), int32 joint indices
    weights: Tensor  # (N, 4), rows summing to 1

    def __post_init__(self) -> None:
        check_shapes(joints=(self.joints, "N 4"), weights=(self.weights, "N 4"))

    @staticmethod
    def from_dense(dense_weights: Tensor) -> "SkinWeights":
        """Keep the four largest entries in each row of the (N, J) `dense_weights`, and renormalize them."""
        weights, joints = dense_weights.topk(JOINTS_PER_SPLAT, dim=1)
        return SkinWeights(joints.to(torch.int32), weights / weights.sum(1, keepdim=True))

    def to_dense(self, joint_count: int) -> Tensor:
        """Return the weights as an (N, `joint_count`) matrix."""
        return self.weights.new_zeros(len(self.weights), joint_count).scatter_add(1, self.joints.long(), self.weights)

    def blend_transforms(self, transforms: Tensor) -> Tensor:
        """Return each splat's weighted sum of the (J, 3 or 4, 4) `transforms`."""
        flat_transforms = transforms.flatten(1)
        weights = self.weights.to(flat_transforms)
        blended = embedding_bag(self.joints, flat_transforms, mode="sum", per_sample_weights=weights)
        return blended.unflatten(1, transforms.shape[1:])

    def check_joints(self, joint_count: int) -> None:
        """Raise ValueError unless every joint index is in `range(joint_count)`."""
        if len(self.joints) and not 0 <= self.joints.min() <= self.joints.max() < joint_count:
            raise ValueError(
                f"the skin weights refer to joints outside the range 0 to {joint_count - 1}: "
                f"got indices from {int(self.joints.min())} to {int(self.joints.max())}"
            )


@dataclass(frozen=True, eq=False)
class Rendering:
    """A rendered image and its accumulated opacity."""

    color: Tensor  # (H, W, C), composited over the background
    alpha: Tensor  # (H, W)


def transform_vectors(transforms: Tensor, vectors: Tensor) -> Tensor:
    """Multiply each of the (N, 3) `vectors` by the linear part of the matching one of N `transforms`."""
    return (transforms[:, :3, :3] * vectors[:, None]).sum(2)  # Faster than a batched matrix product.


def transform_points(transforms: Tensor, points: Tensor) -> Tensor:
    """Apply each of the (N, 3 or 4, 4) affine `transforms` to the matching one of the (N, 3) `points`."""
    return transform_vectors(transforms, points) + transforms[:, :3, 3]


def clamp_keeping_gradient(values: Tensor, lower: float, upper: float) -> Tensor:
    """Like `clamp`, but a value equal to `lower` or `upper` keeps its gradient, so it can move off the bound."""
    clamped = values.detach().clamp(lower, upper)
    return values.where(clamped == values, clamped)
