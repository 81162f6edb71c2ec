"""Color models of the person and the background, fitted over a clip from pixels far from the network mask's boundary.

"Body sizes" are distances divided by `PersonCrop.size_px`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

from splatkin.arrays import Array

_BINS_PER_CHANNEL = 32
_BIN_WIDTH = 256 // _BINS_PER_CHANNEL
_BINS_PER_BAND = _BINS_PER_CHANNEL**3
# Each horizontal band of a crop has its own histogram, so that dark trousers do not affect the pixels near the hair.
_BAND_COUNT = 8
_MASK_TOLERANCE = 0.015  # The maximum error of the network mask's boundary, in body sizes.
_BACKGROUND_RADIUS = 0.06  # The background histogram counts pixels within this many body sizes of the boundary.
_MIN_NOISE_STD = 3.0  # Of a static background, in 8-bit levels.
_MIN_OBSERVATION_COUNT = 3  # A plate pixel that was unoccluded in fewer frames is inpainted.


@dataclass(frozen=True, eq=False)
class PersonCrop:
    """The region of one frame around the person."""

    window: tuple[slice, slice]  # Rows and columns of the frame.
    image: Array  # (h, w, 3) uint8
    signed_distance: Array  # (h, w) float32: to the network mask's boundary in body sizes, positive inside.
    size_px: float  # The person's size.
    hands_px: Array  # (hands, 2): x and y of each hand's center in the crop.


@dataclass(frozen=True, eq=False)
class BackgroundModel:
    """A clean plate and two color histograms.

    A static camera is not assumed: with a moving one, `variance` is large and `plate` gets little weight.
    """

    plate: Array  # (H, W, 3): each pixel's mean color over the frames in which the person does not occlude it.
    variance: Array  # (H, W): 0 where the person always occludes the pixel and `plate` is inpainted.
    foreground_density: Array  # Of the person's colors, indexed by `compute_color_bins`.
    background_density: Array  # Of the background's colors near the person, indexed likewise.


def fit_background_model(crops: Iterable[PersonCrop], width: int, height: int) -> BackgroundModel:
    """Fit the model to `crops` from frames of `width` x `height` pixels."""
    sums, square_sums = np.zeros((2, height, width, 3), np.float32)
    counts = np.zeros((height, width), np.float32)
    bin_count = _BAND_COUNT * _BINS_PER_BAND
    foreground_histogram, background_histogram = np.zeros((2, bin_count))
    for crop in crops:
        is_background = crop.signed_distance < -_MASK_TOLERANCE
        cv2.accumulate(crop.image, sums[crop.window], is_background.view(np.uint8))
        cv2.accumulateSquare(crop.image, square_sums[crop.window], is_background.view(np.uint8))
        counts[crop.window] += is_background

        bins = compute_color_bins(crop.image[::2, ::2])
        distance = crop.signed_distance[::2, ::2]
        # Hands and forearms are thin, so foreground colors are sampled closer to the boundary.
        foreground_histogram += np.bincount(bins[distance > _MASK_TOLERANCE / 2], minlength=bin_count)
        is_near_background = (distance < -_MASK_TOLERANCE) & (distance > -_BACKGROUND_RADIUS)
        background_histogram += np.bincount(bins[is_near_background], minlength=bin_count)

    divisors = np.maximum(counts, 1)[:, :, None]
    mean = sums / divisors
    mean_square = square_sums / divisors
    variance = cv2.transform(mean_square - mean**2, np.full((1, 3), 1 / 3, np.float32)) + _MIN_NOISE_STD**2
    is_observed = counts >= _MIN_OBSERVATION_COUNT
    return BackgroundModel(
        plate=_inpaint(mean, is_observed),
        variance=variance * is_observed,
        foreground_density=_estimate_density(foreground_histogram),
        background_density=_estimate_density(background_histogram),
    )


def compute_color_bins(image: Array) -> Array:
    """Return each pixel's index (h, w) into the densities, from its color and its row in the uint8 `image`."""
    strides = np.array([[_BINS_PER_CHANNEL**2, _BINS_PER_CHANNEL, 1]], np.float32)
    bins = cv2.transform((image // _BIN_WIDTH).astype(np.uint16), strides)
    bands = np.arange(len(image))[:, None] * _BAND_COUNT // len(image)
    return bins + bands * _BINS_PER_BAND


def _inpaint(image: Array, is_valid: Array) -> Array:
    """Fill `image` where `is_valid` is false by push-pull interpolation, which weights near valid pixels most."""
    pyramid: list[Array] = [np.dstack([image * is_valid[:, :, None], is_valid])]
    while max(pyramid[-1].shape[:2]) > 1:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    sums = pyramid.pop()
    for level in reversed(pyramid):
        sums = level + 0.2 * cv2.resize(sums, level.shape[1::-1])
    return np.where(is_valid[:, :, None], image, sums[:, :, :3] / np.maximum(sums[:, :, 3:], 1e-30))


def _estimate_density(histogram: Array) -> Array:
    """Smooth `histogram` and normalize each band to a probability density per unit of 8-bit RGB volume."""
    histogram = histogram.reshape(_BAND_COUNT, _BINS_PER_CHANNEL, _BINS_PER_CHANNEL, _BINS_PER_CHANNEL)
    histogram = gaussian_filter(histogram, 0.5).reshape(_BAND_COUNT, -1)
    probabilities = histogram / np.maximum(histogram.sum(1, keepdims=True), 1)
    # Mix in the mean of all bands and a uniform distribution, because any color can occur in any band.
    probabilities = 0.9 * probabilities + 0.09 * probabilities.mean(0) + 0.01 / _BINS_PER_BAND
    return (probabilities / _BIN_WIDTH**3).astype(np.float32).ravel()
