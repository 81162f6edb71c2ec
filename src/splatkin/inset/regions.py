"""The region of a canvas that an inset covers."""

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn.functional import interpolate, pad

_BORDER_FRACTION = 8 / 256  # Of the box's width, as in the paper.
_MIN_BORDER_PX = 2
_INTERIOR_FRACTION = 0.4  # The interior starts at this fraction of the largest distance from the mask's edge.


@dataclass(frozen=True)
class Box:
    """A rectangle in canvas pixels, which may extend past the edges of the canvas."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Region:
    """The inset is resized to `box`, and pasted where `mask` is set."""

    box: Box
    mask: Tensor  # (H, W) bool, over the whole canvas
    core: Tensor | None = None  # (H, W) bool: the part of the inset to preserve. By default, its center.

    @staticmethod
    def from_box(box: Box, canvas: Tensor, segmentation: Tensor | None = None) -> "Region":
        """Return the region of `canvas` that `box` covers, limited to the (H, W) mask `segmentation` if given."""
        height, width = canvas.shape[:2]
        rows = torch.arange(height, device=canvas.device)
        columns = torch.arange(width, device=canvas.device)
        row_mask = (rows >= box.top) & (rows < box.top + box.height)
        column_mask = (columns >= box.left) & (columns < box.left + box.width)
        mask = row_mask[:, None] & column_mask
        if segmentation is not None:
            mask = mask & segmentation.to(mask)
        if not mask.any():
            raise ValueError(f"the region in {box} covers none of the canvas ({width} x {height} pixels)")
        return Region(box, mask)

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and the columns of the canvas that `box` covers."""
        box = self.box
        return slice(max(box.top, 0), box.top + box.height), slice(max(box.left, 0), box.left + box.width)

    @property
    def border_mask(self) -> Tensor:
        """(h, w) bool over `window`: the band inside the mask's edge. The canvas's edges have no seam, so no band."""
        border_px = max(_MIN_BORDER_PX, round(_BORDER_FRACTION * self.box.width))
        return (self._edge_distances_px > 0) & (self._edge_distances_px <= border_px)

    @property
    def interior_mask(self) -> Tensor:
        """(h, w) bool over `window`: the pixels of the inset that the `keep` loss preserves."""
        if self.core is not None:
            return (self.core & self.mask)[self.window] & ~self.border_mask
        return self._edge_distances_px >= _INTERIOR_FRACTION * self._edge_distances_px.max()

    @cached_property
    def _edge_distances_px(self) -> Tensor:
        """The distance from each pixel of `window` to the nearest pixel outside `mask`."""
        if self.mask.all():
            return torch.full_like(self.mask, torch.inf, dtype=torch.float32)
        return torch.from_numpy(distance_transform_edt(self.mask.cpu())[self.window]).float().to(self.mask.device)

    def resize_to_window(self, inset: Tensor) -> Tensor:
        """Resize `inset` to `box` and crop it to the canvas. Return (h, w, 3) pixels over `window`."""
        box = self.box
        height, width = self.mask.shape
        rows = slice(max(-box.top, 0), height - box.top)
        columns = slice(max(-box.left, 0), width - box.left)
        return resize_image(inset, box.width, box.height)[rows, columns]

    def composite_inset(self, canvas: Tensor, inset: Tensor) -> Tensor:
        """Return `canvas` with `inset` pasted where `mask` is set, without blending."""
        patch = self.resize_to_window(inset)
        rows, columns = self.window
        bottom_padding = canvas.shape[0] - rows.start - patch.shape[0]
        right_padding = canvas.shape[1] - columns.start - patch.shape[1]
        padded = pad(patch, (0, 0, columns.start, right_padding, rows.start, bottom_padding))
        return torch.where(self.mask[:, :, None], padded, canvas)


def resize_image(image: Tensor, width: int, height: int) -> Tensor:
    """Resize an (H, W, C) `image` differentiably, with antialiased bilinear interpolation."""
    if image.shape[:2] == (height, width):
        return image
    return interpolate(image.movedim(2, 0)[None], (height, width), mode="bilinear", antialias=True)[0].movedim(0, 2)
