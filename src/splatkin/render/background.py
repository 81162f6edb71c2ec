"""Render backgrounds: a (3,) color, an (H, W, 3) image, or None for transparency."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor, ImageOps
from torch import Tensor

from splatkin.camera import Camera
from splatkin.errors import SplatkinError
from splatkin.io.images import read_image
from splatkin.option_types import PathLike
from splatkin.render.output import to_uint8


def load_background(name: PathLike) -> Tensor | None:
    """Interpret `name` as "transparent", a CSS color or the path of an image, in that order."""
    if name == "transparent":
        return None
    try:
        return torch.tensor(ImageColor.getrgb(os.fspath(name))[:3]) / 255
    except ValueError:
        if not os.path.isfile(name):
            raise SplatkinError(
                f"background must be a CSS color, an image file or transparent, got {name}. Try black or '#336699'."
            ) from None
        return torch.from_numpy(read_image(Path(name)))


def fit_background(background: Tensor | None, camera: Camera) -> Tensor | None:
    """Scale and crop an image `background` to fill the frame of `camera`. Return any other background unchanged."""
    if background is None or background.ndim == 1:
        return background
    image = ImageOps.fit(Image.fromarray(to_uint8(background)), (camera.width, camera.height))
    return torch.from_numpy(np.array(image)) / 255
