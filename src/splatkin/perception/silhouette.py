"""A matte's outline, in the compact form that tracking fits a body to."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.capture import Matte

_GRID_SIZE = (192, 256)  # Width and height of the signed distance field.
_CONTOUR_POINT_COUNT = 300
_NORMAL_STEP_PX = 3  # Of the central differences that give the normals.


@dataclass(frozen=True, eq=False)
class Silhouette:
    """One frame's, or with a leading axis several frames'."""

    corner_px: Tensor  # (2,): the top left of the matte
    size_px: Tensor  # (2,): the matte's width and height
    signed_distances_px: Tensor  # (h, w) over the matte, positive outside the person
    contour_px: Tensor  # (P, 2)
    normals: Tensor  # (P, 2) outwards; zero where the contour is the edge of the frame or of an occluder

    @staticmethod
    def stack(frames: Sequence["Silhouette"]) -> "Silhouette":
        return Silhouette(
            torch.stack([frame.corner_px for frame in frames]),
            torch.stack([frame.size_px for frame in frames]),
            torch.stack([frame.signed_distances_px for frame in frames]),
            torch.stack([frame.contour_px for frame in frames]),
            torch.stack([frame.normals for frame in frames]),
        )


def extract_silhouette(matte: Matte, occluders: Sequence[Matte] = ()) -> Silhouette:
    """The area of the `occluders` counts as inside, since the person may be anywhere behind them."""
    visible = (matte.rgba[:, :, 3] > 127).view(np.uint8)
    occluded = np.max([0 * visible, *(occluder.to_window_of(matte)[:, :, 3] > 64 for occluder in occluders)], 0)
    inside = visible | occluded
    height, width = inside.shape
    distances = cv2.distanceTransform(1 - inside, cv2.DIST_L2, 5) - cv2.distanceTransform(inside, cv2.DIST_L2, 5)
    distances = distances.clip(-width - height, width + height)  # They are infinite if the person fills the matte.

    contours, _ = cv2.findContours(visible, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    contour = np.concatenate([*contours, np.zeros((1, 1, 2), np.int32)])[:, 0]
    x, y = contour[np.linspace(0, len(contour) - 1, _CONTOUR_POINT_COUNT, endpoint=False).astype(int)].T
    right, left, below, above = (
        distances[(y + _NORMAL_STEP_PX * dy).clip(0, height - 1), (x + _NORMAL_STEP_PX * dx).clip(0, width - 1)]
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1))
    )
    is_true_edge = (x > 0) & (y > 0) & (x < width - 1) & (y < height - 1)
    is_true_edge &= cv2.dilate(occluded, np.ones((5, 5), np.uint8))[y, x] == 0
    normals = normalize(torch.tensor(np.stack([right - left, below - above], 1) * is_true_edge[:, None]), dim=1)
    corner_px = torch.tensor([matte.left, matte.top], dtype=torch.float32)
    return Silhouette(
        corner_px,
        size_px=torch.tensor([width, height], dtype=torch.float32),
        signed_distances_px=torch.tensor(cv2.resize(distances, _GRID_SIZE)),
        contour_px=corner_px + torch.tensor(np.stack([x, y], 1)) + 0.5 + 0.5 * normals,
        normals=normals,
    )
