"""The per-pixel log-likelihood ratio of foreground to background, from color.

Each likelihood mixes the clip's color histogram with a kernel density estimate from nearby pixels of the same frame.
The background's also includes the clean plate, both lit and in shadow.
"""

import numpy as np
from numba import njit

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_serial
from splatkin.perception.matting.background_model import BackgroundModel, PersonCrop, compute_color_bins

# Distances are in body sizes: pixels divided by `PersonCrop.size_px`.
UNKNOWN_BAND_RADIUS = 0.035  # Farther than this from its boundary, the network mask is accepted unchanged.
_SEARCH_RADIUS = 0.05  # Local color samples come from within this distance of a cell's center.
_FOREGROUND_MARGIN = 0.004  # Foreground samples lie this far inside the mask: small, to include fingers and soles.
_BACKGROUND_MARGIN = 0.015  # Background samples lie this far outside: large, to skip small holes in the mask.

_SEARCH_OFFSET_COUNT = 200
_MAX_BACKGROUND_SAMPLE_RATIO = 10.0  # A color with a higher foreground-to-background density ratio is not sampled.
_CELL_SIZE_PX = 8  # All pixels of a square cell use the same local samples.
_MAX_SAMPLE_COUNT = 24  # Per cell, for each of foreground and background.
_LOCAL_WEIGHT = 0.5  # The mixture weight of a full set of local samples; the clip's histogram has the rest.
_KERNEL_VARIANCE = 25.0  # Around each local sample. Variances are in squared 8-bit levels.
_PLATE_OUTLIER_PROBABILITY = 0.03  # That an observed background pixel does not match the plate.
_TINT_PROBABILITY = 0.15  # That a background pixel is tinted: video blurs the person's chroma across narrow gaps.
_TINT_VARIANCE = 200.0
_FLOOR_START = 0.82  # The feet are below this fraction of the crop's height.
_FLOOR_SHADOW_PROBABILITY = 0.5
_DEFAULT_SHADOW_PROBABILITY = 0.03
_SHADOW_VARIANCE = 9.0
_MIN_SHADOW_GAIN = 0.25  # The darkest shadow, relative to the lit plate.

_f32 = np.float32  # A bare literal would make Numba compute in float64, with half as many SIMD lanes.
_njit_inline_fastmath = njit(forceinline=True, fastmath=True, error_model="numpy", no_cpython_wrapper=True)

_Color = tuple[np.float32, np.float32, np.float32]


def compute_log_odds(crop: PersonCrop, model: BackgroundModel) -> Array:
    """Return log(foreground / background likelihood) as (h, w) float32; 0 beyond `UNKNOWN_BAND_RADIUS`."""
    plate = np.ascontiguousarray(model.plate[crop.window])
    variance = np.ascontiguousarray(model.variance[crop.window])
    bins = compute_color_bins(crop.image)
    densities = (model.foreground_density, model.background_density)
    offsets = _make_spiral_offsets(_SEARCH_OFFSET_COUNT, _SEARCH_RADIUS * crop.size_px)
    odds = np.ones_like(crop.signed_distance)
    _compute_odds(crop.image, crop.signed_distance, plate, variance, bins, densities, offsets, odds)
    return np.log(odds)


def _make_spiral_offsets(count: int, radius_px: float) -> Array:
    """Return (count, 2) integer (y, x) offsets that cover a disc, nearest first and denser near the center."""
    steps = np.arange(count) + 0.5
    points = radius_px * (steps / count) ** 0.75 * np.exp(1j * np.pi * (3 - np.sqrt(5)) * steps)
    return np.stack([points.imag, points.real], 1).round().astype(np.int64)


@njit_serial
def _compute_odds(
    image: Array,
    signed_distance: Array,
    plate: Array,
    variance: Array,
    bins: Array,
    densities: tuple[Array, Array],
    offsets: Array,
    odds: Array,
) -> None:
    """Write the likelihood ratio to `odds` (h, w), in each cell whose center is in the unknown band."""
    height, width = signed_distance.shape
    foreground_density, background_density = densities
    cell_colors = np.empty((3, _CELL_SIZE_PX**2), _f32)
    kernel_sums = np.empty((2, _CELL_SIZE_PX**2), _f32)  # Foreground, then background.
    for top in range(0, height, _CELL_SIZE_PX):
        shadow_prior = _FLOOR_SHADOW_PROBABILITY if top > _FLOOR_START * height else _DEFAULT_SHADOW_PROBABILITY
        for left in range(0, width, _CELL_SIZE_PX):
            center_y = min(top + _CELL_SIZE_PX // 2, height - 1)
            center_x = min(left + _CELL_SIZE_PX // 2, width - 1)
            if abs(signed_distance[center_y, center_x]) > UNKNOWN_BAND_RADIUS:
                continue
            for pixel in range(_CELL_SIZE_PX**2):
                y = min(top + pixel // _CELL_SIZE_PX, height - 1)
                x = min(left + pixel % _CELL_SIZE_PX, width - 1)
                cell_colors[0, pixel], cell_colors[1, pixel], cell_colors[2, pixel] = _get_color(image, y, x)
                kernel_sums[0, pixel] = kernel_sums[1, pixel] = 0

            foreground_count = 0
            background_count = 0
            plate_observed_count = 1
            plate_match_count = 1
            for sample in range(len(offsets)):
                y = center_y + offsets[sample, 0]
                x = center_x + offsets[sample, 1]
                if not (0 <= y < height and 0 <= x < width):
                    continue
                if signed_distance[y, x] > _FOREGROUND_MARGIN and foreground_count < _MAX_SAMPLE_COUNT:
                    color = _get_color(image, y, x)
                    plate_color = _get_color(plate, y, x)
                    # The network mask includes narrow gaps and shadows, which must not become foreground samples.
                    altered_plate_density = shadow_prior * _compute_shadow_density(color, plate_color)
                    altered_plate_density += _compute_tint_density(color, plate_color)
                    if foreground_density[bins[y, x]] > background_density[bins[y, x]] + altered_plate_density:
                        _accumulate_kernel(cell_colors, color, kernel_sums, 0)
                        foreground_count += 1
                elif signed_distance[y, x] < -_BACKGROUND_MARGIN and background_count < _MAX_SAMPLE_COUNT:
                    color = _get_color(image, y, x)
                    # A body part that the mask misses must not become a background sample.
                    if foreground_density[bins[y, x]] < _MAX_BACKGROUND_SAMPLE_RATIO * background_density[bins[y, x]]:
                        _accumulate_kernel(cell_colors, color, kernel_sums, 1)
                        background_count += 1
                    plate_observed_count += variance[y, x] > 0
                    plate_error = _compute_squared_distance(color, _get_color(plate, y, x), _f32(1))
                    plate_match_count += plate_error < 12 * variance[y, x]
            # A camera that is static for most of the clip may have moved in this frame, so the plate is weighted by
            # how well it matches the visible background.
            plate_weight = (1 - _PLATE_OUTLIER_PROBABILITY) * (plate_match_count / plate_observed_count) ** 2

            sample_weight = _LOCAL_WEIGHT / _MAX_SAMPLE_COUNT
            for pixel in range(_CELL_SIZE_PX**2):
                y = top + pixel // _CELL_SIZE_PX
                x = left + pixel % _CELL_SIZE_PX
                if y >= height or x >= width:
                    continue
                color = _get_color(image, y, x)
                plate_color = _get_color(plate, y, x)
                # Each p_* is the likelihood of `color` under one hypothesis. "Lit" is background without shadow.
                p_foreground = foreground_density[bins[y, x]]
                p_lit = background_density[bins[y, x]]
                p_foreground += sample_weight * (kernel_sums[0, pixel] - foreground_count * p_foreground)
                p_lit += sample_weight * (kernel_sums[1, pixel] - background_count * p_lit)
                if variance[y, x] > 0:
                    plate_error = _compute_squared_distance(color, plate_color, _f32(1))
                    p_plate = _compute_student_density(plate_error, variance[y, x])
                    p_plate += _TINT_PROBABILITY * (_compute_tint_density(color, plate_color) - p_plate)
                    # A plate pixel of high variance averages many surfaces, so the local samples get more weight.
                    p_lit += plate_weight / (1 + variance[y, x] / 20**2) * (p_plate - p_lit)
                p_background = (1 - shadow_prior) * p_lit + shadow_prior * _compute_shadow_density(color, plate_color)
                odds[y, x] = p_foreground / p_background


@_njit_inline_fastmath
def _get_color(image: Array, y: int, x: int) -> _Color:
    return _f32(image[y, x, 0]), _f32(image[y, x, 1]), _f32(image[y, x, 2])


@_njit_inline_fastmath
def _compute_squared_distance(a: _Color, b: _Color, gain: np.float32) -> np.float32:
    """Return |a - gain * b|²."""
    red = a[0] - gain * b[0]
    green = a[1] - gain * b[1]
    blue = a[2] - gain * b[2]
    return red * red + green * green + blue * blue


@_njit_inline_fastmath
def _compute_student_density(squared_distance: np.float32, variance: np.float32) -> np.float32:
    """Evaluate Student's t with 3 degrees of freedom in RGB. Its tails cover compression noise and flicker."""
    base = _f32(1) + squared_distance / (_f32(3) * variance)
    return _f32(0.078) / (variance * np.sqrt(variance) * base * base * base)


@_njit_inline_fastmath
def _accumulate_kernel(cell_colors: Array, sample_color: _Color, kernel_sums: Array, class_index: int) -> None:
    """Add the kernel around `sample_color`, evaluated at each of `cell_colors`, to `kernel_sums[class_index]`."""
    for pixel in range(_CELL_SIZE_PX**2):
        color = (cell_colors[0, pixel], cell_colors[1, pixel], cell_colors[2, pixel])
        kernel_sums[class_index, pixel] += _compute_student_density(
            _compute_squared_distance(color, sample_color, _f32(1)), _f32(_KERNEL_VARIANCE)
        )


@_njit_inline_fastmath
def _compute_tint_density(color: _Color, plate_color: _Color) -> np.float32:
    """Return the likelihood of `color` as a tinted `plate_color`."""
    return _compute_student_density(_compute_squared_distance(color, plate_color, _f32(1)), _f32(_TINT_VARIANCE))


@_njit_inline_fastmath
def _compute_shadow_density(color: _Color, plate_color: _Color) -> np.float32:
    """Return the likelihood of `color` as `plate_color` in shadow: uniform in the gain, Student's t orthogonally."""
    squared_norm = _compute_squared_distance(plate_color, plate_color, _f32(0)) + _f32(1)
    gain = (color[0] * plate_color[0] + color[1] * plate_color[1] + color[2] * plate_color[2]) / squared_norm
    clamped_gain = min(max(gain, _f32(_MIN_SHADOW_GAIN)), _f32(1))
    base = _f32(1) + _compute_squared_distance(color, plate_color, clamped_gain) / _f32(4 * _SHADOW_VARIANCE)
    orthogonal_density = _f32(1 / (2 * np.pi * _SHADOW_VARIANCE)) / (base * base * base)
    return orthogonal_density / (_f32(1 - _MIN_SHADOW_GAIN) * np.sqrt(squared_norm + _f32(20**2)))
