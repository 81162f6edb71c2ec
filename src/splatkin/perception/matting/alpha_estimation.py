"""Estimate alpha and foreground color near a mask's boundary, and remove the background's color spill."""

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_serial
from splatkin.perception.matting.background_model import BackgroundModel, PersonCrop

_MIXED_BAND_RADIUS_PX = 3.0  # Blur and chroma subsampling mix foreground and background this far from the boundary.
_WINDOW_RADIUS_PX = 6  # Of the window for local color statistics.
_CHROMA_WEIGHT = 0.7  # Relative to luma, which video stores at a higher resolution.
_MIN_CONTRAST = 10.0  # In 8-bit levels. Below it, color cannot locate the boundary.
_ALPHA_GAIN = 1.5  # Around 0.5: saturates alpha that is within noise of 0 or 1, without moving the boundary.
_SPILL_RADIUS = 0.02  # How far inside the boundary spill is removed, as a fraction of the person's size.
_HUE_COUNT = 36
_CHROMA_QUANTILE = 0.99  # Chroma up to this quantile of the person's interior pixels is not spill.

_RGB_TO_YCC = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]], np.float32)
_YCC_TO_RGB = np.linalg.inv(_RGB_TO_YCC)

_PixelIndices = tuple[Array, Array]  # Rows and columns.


def estimate_foreground(crop: PersonCrop, model: BackgroundModel, signed_distance_px: Array) -> tuple[Array, Array]:
    """Return the foreground color (h, w, 3) and alpha (h, w) of `crop`, both uint8.

    `signed_distance_px` (h, w) is the distance to the mask's boundary, positive inside. A pixel near the boundary is
    modeled as a blend of the local mean foreground color and the local mean background color.
    """
    band = _find_nonzero(np.abs(signed_distance_px) < _MIXED_BAND_RADIUS_PX)
    alpha = (signed_distance_px > 0) * np.uint8(255)
    distance_px = signed_distance_px[band]
    colors = _gather_pixels(crop.image, band) @ _RGB_TO_YCC
    foreground, foreground_variance = _compute_local_statistics(crop.image, signed_distance_px, band)
    background, background_variance = _compute_local_statistics(crop.image, -signed_distance_px, band)

    # On a textured background the plate is more accurate than the local mean, unless it is an outlier to it.
    plate = model.plate[crop.window][band] @ _RGB_TO_YCC
    plate_variance = model.variance[crop.window][band]
    plate_error = np.maximum(_compute_dots(plate - background, plate - background) - 4 * background_variance, 0)
    plate_weight = (plate_variance > 0) * background_variance / (background_variance + plate_variance + plate_error)
    background += plate_weight[:, None] * (plate - background)

    contrast = foreground - background
    weighted_contrast = contrast * np.array([1, _CHROMA_WEIGHT, _CHROMA_WEIGHT], np.float32)
    # The blurred mask is a prior on coverage. It dominates where the contrast is low or the variance is high.
    prior = cv2.GaussianBlur(alpha, (5, 5), 1)[band] / np.float32(255)
    prior_weight = _MIN_CONTRAST**2 + 4 * (foreground_variance + (1 - plate_weight) * background_variance)
    numerator = _compute_dots(colors - background, weighted_contrast) + prior_weight * prior
    coverage = (numerator / (_compute_dots(contrast, weighted_contrast) + prior_weight)).clip(0, 1)
    min_opacity = (distance_px - 1.9).clip(0, 1)
    max_opacity = (distance_px + 2.9).clip(0, 1)
    opacity = (0.5 + _ALPHA_GAIN * (coverage - 0.5)).clip(min_opacity, max_opacity)

    # Chroma is the local mean's. Luma is the pixel's where it can be unmixed, which preserves hair and knuckles.
    luma_weight = (distance_px / 1.5).clip(0, 1) * opacity**2
    unmixed_luma = colors[:, 0] + (1 - coverage) * contrast[:, 0]
    foreground[:, 0] += luma_weight * (unmixed_luma - foreground[:, 0])
    image = crop.image.copy()
    image[band] = (foreground @ _YCC_TO_RGB).round().clip(0, 255)
    alpha[band] = (255 * opacity).round()
    return image, alpha


def remove_color_spill(image: Array, signed_distance_px: Array, size_px: float) -> Array:
    """Return the uint8 `image` without the background's hue near the boundary of a person of size `size_px`.

    A pixel's chroma along that hue is limited to that of the person's interior, or to zero if that is negative. Only
    chroma is removed, so a gray background changes nothing, nor does one of a hue that the person wears.
    """
    radius_px = _SPILL_RADIUS * size_px
    stride = max(1, round(0.4 * _SPILL_RADIUS * size_px))
    cell_chromas = image[::stride, ::stride] @ _RGB_TO_YCC[:, 1:]
    cell_distances_px = signed_distance_px[::stride, ::stride]
    interior_chromas = cell_chromas[cell_distances_px > 0.4 * radius_px]
    if not len(interior_chromas):
        return image

    # The mean chroma of the background around each cell.
    is_background = (cell_distances_px < -_MIXED_BAND_RADIUS_PX)[:, :, None].astype(np.float32)
    blurred = cv2.blur(np.dstack([cell_chromas * is_background, is_background]), (9, 9))
    tints = (blurred[:, :, :2] / np.maximum(blurred[:, :, 2:], 1e-3)).reshape(-1, 2)
    tint_magnitudes = np.hypot(*tints.T)
    tint_angles = np.arctan2(tints[:, 1], tints[:, 0])
    tint_directions = tints / np.maximum(tint_magnitudes, 1e-3)[:, None]

    hue_angles = np.linspace(-np.pi, np.pi, _HUE_COUNT + 1)
    hue_directions = np.stack([np.cos(hue_angles), np.sin(hue_angles)], 1)
    max_chroma_by_hue = np.quantile(hue_directions @ interior_chromas.T, _CHROMA_QUANTILE, axis=1).clip(0)
    max_chroma_by_cell = np.interp(tint_angles, hue_angles, max_chroma_by_hue)

    band = _find_nonzero((signed_distance_px > -_MIXED_BAND_RADIUS_PX) & (signed_distance_px < radius_px))
    rows, columns = band
    cells = rows // stride * cell_distances_px.shape[1] + columns // stride
    colors = _gather_pixels(image, band)
    directions = tint_directions.take(cells, 0)
    excess = _compute_dots(colors @ _RGB_TO_YCC[:, 1:], directions) - max_chroma_by_cell[cells]
    excess = excess.clip(0, tint_magnitudes[cells])
    excess *= (3 - 3 * signed_distance_px[band] / radius_px).clip(0, 1)

    has_spill = excess > 0.5
    spill = (excess[has_spill, None] * directions[has_spill]) @ _YCC_TO_RGB[1:]
    corrected = image.copy()
    corrected[rows[has_spill], columns[has_spill]] = (colors[has_spill] - spill).round().clip(0, 255)
    return corrected


def _find_nonzero(mask: Array) -> _PixelIndices:
    """Return `np.nonzero(mask)` for a 2D `mask`, several times faster."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _gather_pixels(image: Array, indices: _PixelIndices) -> Array:
    """Return `image[indices]`, several times faster."""
    rows, columns = indices
    return image.reshape(-1, 3).take(rows * image.shape[1] + columns, 0)


def _compute_dots(a: Array, b: Array) -> Array:
    """Return the dot product (N,) of each row of `a` with the same row of `b`."""
    return np.einsum("ij,ij->i", a, b)


def _compute_local_statistics(image: Array, signed_distance_px: Array, indices: _PixelIndices) -> tuple[Array, Array]:
    """Return the mean YCC color (N, 3) and variance (N,) around `indices`, where `signed_distance_px` is positive."""
    sums = np.empty((len(indices[0]), 5), np.float32)
    _accumulate_moments(image, signed_distance_px, *indices, sums)
    mean = sums[:, :3] / sums[:, 4:]
    mean_square = sums[:, 3] / sums[:, 4]
    return mean @ _RGB_TO_YCC, np.maximum(mean_square - _compute_dots(mean, mean), 0) / 3 + 1


@njit_serial
def _accumulate_moments(image: Array, signed_distance_px: Array, rows: Array, columns: Array, sums: Array) -> None:
    """Write to `sums` (N, 5) the weighted sums of R, G, B, R² + G² + B² and 1, over each window at stride 2."""
    height, width = signed_distance_px.shape
    for index in range(len(rows)):
        red_sum = green_sum = blue_sum = square_sum = weight_sum = np.float32(0)
        for dy in range(-_WINDOW_RADIUS_PX, _WINDOW_RADIUS_PX + 1, 2):
            y = min(max(rows[index] + dy, 0), height - 1)
            for dx in range(-_WINDOW_RADIUS_PX, _WINDOW_RADIUS_PX + 1, 2):
                x = min(max(columns[index] + dx, 0), width - 1)
                # The weight grows with the distance from the boundary, so a finger gets the color of its center line.
                distance_px = min(max(signed_distance_px[y, x], np.float32(0.05)), np.float32(4))
                weight = distance_px * distance_px / np.float32(4 + dy * dy + dx * dx)
                weight *= weight
                red, green, blue = np.float32(image[y, x, 0]), np.float32(image[y, x, 1]), np.float32(image[y, x, 2])
                red_sum += weight * red
                green_sum += weight * green
                blue_sum += weight * blue
                square_sum += weight * (red * red + green * green + blue * blue)
                weight_sum += weight
        sums[index, 0] = red_sum
        sums[index, 1] = green_sum
        sums[index, 2] = blue_sum
        sums[index, 3] = square_sum
        sums[index, 4] = weight_sum
