"""Normal maps and depth maps supplied with a directory of frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.errors import SplatkinError
from splatkin.io.images import decode_image
from splatkin.io.read import read_npy, wrap_read_errors

_FOREGROUND_THRESHOLD = 127  # On uint8 alpha.
_MAX_STANDARDIZED_DEPTH = 20  # In units of the range from the 10th to the 90th percentile.
_NORMAL_LENGTH_TOLERANCE = 0.3  # A normal whose length differs from 1 by this much is invalid.
_SILHOUETTE_BLUR_SIGMA_PX = 2
_MIN_AXIS_CORRELATION = 0.3  # Between each axis of the normals and the direction expected from the silhouette.


@dataclass(frozen=True, eq=False)
class GeometryMaps:
    """Paths of the map files. Each sequence has one path per frame, or is empty."""

    normals: Sequence[Path]
    depths: Sequence[Path]
    undistort: Callable[[Array], Array] = np.asarray  # Maps a file's pixels to the frame's, with 0 outside the file.

    def select_frames(self, frame_indices: Sequence[int]) -> "GeometryMaps":
        return replace(
            self,
            normals=[self.normals[index] for index in frame_indices if self.normals],
            depths=[self.depths[index] for index in frame_indices if self.depths],
        )

    @np.errstate(all="ignore")  # Values that overflow become NaN in the result.
    def read(self, index: int, alpha: Array) -> Array:
        """Return (H, W, 4) float32 for frame `index`: the camera-space normal and standardized depth, NaN if unknown.

        `alpha` (H, W) uint8 is the person's mask. Its silhouette determines the signs of the normals' axes.
        """
        maps = np.full((*alpha.shape, 4), np.nan, np.float32)
        if self.normals:
            path = self.normals[index]
            normals = self.undistort(_decode_normals(_read_map(path, (*alpha.shape, 3))))
            maps[:, :, :3] = _orient_normals(normals, alpha, path)
        if self.depths:
            depths = self.undistort(_read_map(self.depths[index], alpha.shape).astype(np.float32))
            is_valid = np.isfinite(depths) & (depths != 0) & (alpha > _FOREGROUND_THRESHOLD)
            if is_valid.any():
                # Renderers give the background a very large depth, and some background pixels fall inside the mask.
                low, median, high = np.percentile(depths[is_valid], [10, 50, 90])
                standardized = (depths - median) / max(high - low, 1e-9)
                is_inlier = np.abs(standardized) < _MAX_STANDARDIZED_DEPTH
                maps[:, :, 3] = np.where(is_valid & is_inlier, standardized, np.nan)
        return maps


def _read_map(path: Path, shape: tuple[int, ...]) -> Array:
    """Read an image or .npy file as an array of `shape`: (H, W, 3) for normals, or (H, W) for depths."""
    with wrap_read_errors(path, "a normal or depth map"):
        if path.suffix.lower() == ".npy":
            values = read_npy(path).squeeze()
        else:
            values = decode_image(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
            if values.ndim == 3:
                values = values[:, :, ::-1]  # BGR to RGB.
        if values.dtype.kind not in "biuf":
            raise ValueError(f"its dtype must be numeric, got {values.dtype}")
        if values.shape == (3, *shape[:2]):
            values = values.transpose(1, 2, 0)
        if values.shape == (*shape, 3):
            if not (values == values[:, :, :1]).all():
                raise ValueError("its 3 channels differ, and depths cannot be recovered from false colors")
            values = values[:, :, 0]
        if values.shape != shape:
            raise ValueError(f"its shape is {values.shape}, but the frames require {shape}")
    return values


def _decode_normals(encoded: Array) -> Array:
    """Convert `encoded` (H, W, 3), which is signed or spans the range of its dtype, to float32 in [-1, 1]."""
    values = np.nan_to_num(encoded / np.float32(np.iinfo(encoded.dtype).max if encoded.dtype.kind == "u" else 1))
    return (values if values.min() < 0 else 2 * values - 1).astype(np.float32)


def _orient_normals(normals: Array, alpha: Array, path: Path) -> Array:
    """Convert `normals` (H, W, 3) to unit normals in OpenCV's camera axes, with NaN where invalid.

    Programs differ in the sign of every axis. The signs are chosen so that the normals face the camera, and point
    outward at the silhouette of `alpha`. `path` is used in the error message.
    """
    lengths = np.linalg.norm(normals, axis=2, keepdims=True)
    is_valid = (np.abs(lengths[:, :, 0] - 1) < _NORMAL_LENGTH_TOLERANCE) & (alpha > _FOREGROUND_THRESHOLD)
    normals = np.where(is_valid[:, :, None], normals / lengths, 0).astype(np.float32)
    blurred_alpha = cv2.GaussianBlur(alpha.astype(np.float32), (0, 0), _SILHOUETTE_BLUR_SIGMA_PX)
    expected_components = (
        -cv2.Sobel(blurred_alpha, -1, 1, 0),
        -cv2.Sobel(blurred_alpha, -1, 0, 1),
        np.full_like(blurred_alpha, -1),
    )
    correlations = [
        (normals[:, :, axis] * expected).sum() / (np.abs(expected[is_valid]).sum() + 1e-9)
        for axis, expected in enumerate(expected_components)
    ]
    min_correlation = min(np.abs(correlations))
    if min_correlation < _MIN_AXIS_CORRELATION:
        raise SplatkinError(
            f"The normals in {path} do not match the view direction and the person's silhouette "
            f"(correlation {min_correlation:.2f}, minimum {_MIN_AXIS_CORRELATION}). "
            "Give normals in camera space, not world or tangent space, or remove the directory."
        )
    return np.where(is_valid[:, :, None], normals * np.sign(correlations), np.nan)
