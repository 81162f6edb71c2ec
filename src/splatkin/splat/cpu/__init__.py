"""The CPU backend: project the splats, bin them into tiles, then sort and blend each tile in cache.

The order of summation does not depend on the thread count, so results are deterministic.
In both backends, `d_x` is the gradient of the loss with respect to `x`.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from splatkin.compute.simd import LANE_COUNT, allocate_aligned
from splatkin.splat.cpu.blend import blend_backward, blend_forward
from splatkin.splat.cpu.layout import SceneArrays, SceneGradients, TileBins, Viewport
from splatkin.splat.cpu.project import project_backward, project_forward
from splatkin.splat.cpu.tiles import bin_splats
from splatkin.splat.model import SkinWeights


def forward(
    tensors: Sequence[Tensor], background: Tensor, width: int, height: int, antialias: bool
) -> tuple[Tensor, Tensor, TileBins]:
    """Return color, alpha and the bins that `backward` needs. `tensors` are the fields of `SceneArrays`, in order."""
    joints, *_, weights, transforms = tensors
    SkinWeights(joints, weights).check_joints(len(transforms))
    scene = _to_scene_arrays(tensors)
    records = allocate_aligned(len(scene.means) * LANE_COUNT).reshape(-1, LANE_COUNT)
    splat_counts = project_forward(scene, Viewport(width, height, antialias), records)
    bins = bin_splats(records, splat_counts, width)
    color = torch.empty(height, width, 3, dtype=torch.float32)
    alpha = torch.empty(height, width, dtype=torch.float32)
    flat_background = background.detach().numpy().reshape(-1)
    blend_forward(bins, flat_background, color.numpy(), alpha.numpy(), numba.get_num_threads())
    return color, alpha, bins


def backward(tensors: Sequence[Tensor], bins: TileBins, images: Sequence[Tensor], antialias: bool) -> list[Tensor]:
    """Return the gradients of all `tensors` except the joints. `images` are color, alpha and their gradients."""
    scene = _to_scene_arrays(tensors)
    color, alpha, d_color, d_alpha = (image.detach().numpy() for image in images)
    moments = allocate_aligned(len(bins.entries) * LANE_COUNT)
    blend_backward(bins, (color, alpha, d_color, d_alpha), moments, numba.get_num_threads())
    gradients = SceneGradients(*(np.empty_like(array) for array in scene[1:-1]))
    height, width = alpha.shape
    d_transforms = project_backward(scene, Viewport(width, height, antialias), bins.records, moments, gradients).sum(0)
    return [torch.from_numpy(array) for array in (*gradients, d_transforms)]


def _to_scene_arrays(tensors: Sequence[Tensor]) -> SceneArrays:
    return SceneArrays(*(tensor.detach().numpy() for tensor in tensors))
