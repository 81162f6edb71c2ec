"""The image loss of posed splats against a training view, over a random background."""

import torch
from torch import Tensor

from splatkin.avatar import PosedSplats
from splatkin.compute.devices import get_device_constant
from splatkin.train.loss import compute_image_loss
from splatkin.train.views import TrainingView

_BACKGROUND_COLORS = torch.rand(1021, 3, generator=torch.Generator().manual_seed(0))


def get_background_color(index: int, device: torch.device) -> Tensor:
    """Return color `index` (3,) of a fixed random sequence. Over varying colors, no splat can imitate transparency."""
    return get_device_constant(_BACKGROUND_COLORS, device)[index % len(_BACKGROUND_COLORS)]


def compute_view_loss(posed: PosedSplats, view: TrainingView, background_index: int) -> Tensor:
    """Render `posed` over the background color `background_index`, and return its image loss against `view`."""
    background = get_background_color(background_index, view.rgba.device)
    return compute_image_loss(posed.render(view.camera, background), view.rgba, background)
