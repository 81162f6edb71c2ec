"""The GPU backend, in Triton: project, sort once by depth, build bit masks per row and column of tiles, and blend.

Every buffer's size follows from the splat count and the image size, so the host never synchronizes with the device.
Gradients are summed with atomics, so their last bits differ between runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from splatkin.compute.devices import TRITON_OPTIONS
from splatkin.splat.gpu.blend import blend_backward, blend_forward
from splatkin.splat.gpu.project import BLOCK_SIZE, RECORD_SIZE, project_backward, project_forward
from splatkin.splat.gpu.tiles import LINES_PER_PROGRAM, TILE_PX, WORDS_PER_PROGRAM, build_masks


@dataclass(frozen=True, eq=False)
class TileBins:
    records: Tensor  # (N, RECORD_SIZE) projected splats
    depth_order: Tensor  # (N,) splat indices, nearest first
    masks: Tensor  # (tile columns + tile rows, words); see `tiles`


def forward(
    tensors: Sequence[Tensor], background: Tensor, width: int, height: int, antialias: bool
) -> tuple[Tensor, Tensor, TileBins]:
    """See `cpu.forward`."""
    joints, means, *_, transforms = tensors
    splat_count = len(means)
    column_count, row_count = _compute_tile_grid(width, height)
    line_count = column_count + row_count
    word_count = cdiv(splat_count, 32)
    records = means.new_empty(splat_count, RECORD_SIZE.value)
    depths = means.new_empty(splat_count)
    bounds = joints.new_empty(splat_count, 4)
    masks = joints.new_empty(line_count, word_count)
    color = means.new_empty(height, width, 3)
    alpha = means.new_empty(height, width)
    with torch.cuda.device_of(means):
        project_forward[(cdiv(splat_count, BLOCK_SIZE.value),)](
            *tensors, records, depths, bounds, splat_count, len(transforms), width, height, len(joints) > 0, antialias,
            **TRITON_OPTIONS,
        )  # fmt: skip
        depth_order = depths.argsort(stable=True)
        mask_grid = cdiv(word_count, WORDS_PER_PROGRAM.value), cdiv(line_count, LINES_PER_PROGRAM.value)
        build_masks[mask_grid](bounds, depth_order, masks, splat_count, column_count, line_count, **TRITON_OPTIONS)
        blend_forward[(column_count, row_count)](
            records, depth_order, masks, background, color, alpha, word_count, width, height, background.ndim > 1,
            num_warps=1, **TRITON_OPTIONS,
        )  # fmt: skip
    return color, alpha, TileBins(records, depth_order, masks)


def backward(tensors: Sequence[Tensor], bins: TileBins, images: Sequence[Tensor], antialias: bool) -> list[Tensor]:
    """See `cpu.backward`."""
    joints, means, *_, transforms = tensors
    splat_count = len(means)
    height, width = images[1].shape
    moments = torch.zeros_like(bins.records)
    gradients = [*(torch.empty_like(tensor) for tensor in tensors[1:-1]), torch.zeros_like(transforms)]
    with torch.cuda.device_of(means):
        blend_backward[_compute_tile_grid(width, height)](
            bins.records, bins.depth_order, bins.masks, *images, moments, bins.masks.shape[1], width, height,
            num_warps=1, **TRITON_OPTIONS,
        )  # fmt: skip
        project_backward[(cdiv(splat_count, BLOCK_SIZE.value),)](
            *tensors, moments, *gradients, splat_count, len(transforms), width, height, len(joints) > 0, antialias,
            **TRITON_OPTIONS,
        )  # fmt: skip
    return gradients


def _compute_tile_grid(width: int, height: int) -> tuple[int, int]:
    return cdiv(width, TILE_PX.value), cdiv(height, TILE_PX.value)
