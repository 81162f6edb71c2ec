"""Operations on the square (H, W, C) images that frame an avatar's head."""

import cv2
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

IMAGE_WIDTH_M = 0.32  # The width that every image spans at the head's distance.
IMAGE_SIZE_PX = 448  # 0.7 mm per pixel.


def blur_image(image: Tensor, sigma_m: float) -> Tensor:
    """Apply a Gaussian blur to an `image` of any resolution that spans `IMAGE_WIDTH_M`."""
    sigma_px = sigma_m / IMAGE_WIDTH_M * len(image)
    return torch.from_numpy(cv2.GaussianBlur(image.numpy(), (0, 0), sigma_px)).view_as(image)


def make_pixel_centers(width: int, height: int) -> Tensor:
    """Return the (`height`, `width`, 2) coordinates, x then y, of the center of every pixel."""
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), 2) + 0.5


def sample_image(image: Tensor, points_px: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolate (..., C) values from `image` at (..., 2) `points_px`. Points outside the image give zeros."""
    grid = (2 * points_px / torch.tensor(image.shape[1::-1]) - 1).reshape(1, 1, -1, 2)
    values = grid_sample(image.movedim(2, 0)[None], grid, mode, align_corners=False)
    return values[0, :, 0].T.reshape(*points_px.shape[:-1], -1)
