"""An image that the metrics read one window at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:  # The metrics do not otherwise import the image decoders.
    from splatkin.io.images import CompactImage


@dataclass(frozen=True, eq=False)
class LazyImage:
    """Like a float32 tensor (H, W, 3) on `device`, but only the windows that are indexed take that much memory."""

    source: "CompactImage"
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.colors.shape

    def __getitem__(self, window: slice | tuple[slice, slice]) -> Tensor:
        return torch.from_numpy(self.source.to_float(window)).to(self.device)
