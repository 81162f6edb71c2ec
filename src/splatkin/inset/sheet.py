"""The before-and-after comparison sheet of an InsetGAN result."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.inset.regions import Region, resize_image

_MIN_HEIGHT_PX = 512
_PADDING_PX = 2  # White, on the left and on the right of each image.


def build_sheet(before: Tensor, after: Tensor, regions: Sequence[Region] = ()) -> Tensor:
    """Return one row of images: `before` and `after` in full, then both cropped around each of `regions`."""
    images = [before, after]
    for region in regions:
        box = region.box
        margin_px = box.width // 4
        rows = slice(max(box.top - margin_px, 0), box.top + box.height + margin_px)
        columns = slice(max(box.left - margin_px, 0), box.left + box.width + margin_px)
        images += [before[rows, columns], after[rows, columns]]
    height = max(_MIN_HEIGHT_PX, len(before))
    tiles = [resize_image(image.clamp(0, 1), round(image.shape[1] * height / len(image)), height) for image in images]
    return torch.cat([pad(tile, (0, 0, _PADDING_PX, _PADDING_PX), value=1) for tile in tiles], 1)
