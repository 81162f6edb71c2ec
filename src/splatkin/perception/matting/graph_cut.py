"""Binary segmentation by an approximate graph cut.

The unary term combines the network mask with the color likelihood. The pairwise term is contrast-sensitive, so the
boundary follows image edges. "Body sizes" are distances divided by `PersonCrop.size_px`.
"""

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_serial
from splatkin.perception.matting.background_model import BackgroundModel, PersonCrop
from splatkin.perception.matting.color_likelihood import UNKNOWN_BAND_RADIUS, compute_log_odds

_MASK_PRIOR_SCALE = 0.006  # The distance from the network mask's boundary, in body sizes, per unit of log odds.
_MAX_COLOR_LOG_ODDS = 10.0
_SMOOTHNESS_WEIGHT = 0.025  # The log-odds cost of one boundary pixel in a flat region, per pixel of `size_px`.
_EDGE_CONTRAST = 6.0  # The color difference, in 8-bit levels, that halves that cost.
_MIN_EDGE_COST = 0.1  # The fraction of that cost that remains at any contrast.
_HAND_RADIUS = 0.06  # From a hand's center to beyond its fingers, in body sizes.
_HAND_COST_SCALE = 0.2
_SWEEP_COUNT = 4
_MAX_ISLAND_AREA = 3e-4  # Smaller foreground components are removed. A fraction of the crop's area.
_MAX_HOLE_AREA = 3e-5  # Smaller holes are filled. A fraction of the crop's area.


def classify_foreground(crop: PersonCrop, model: BackgroundModel) -> Array:
    """Return the person's mask in `crop` as (h, w) bool."""
    color_log_odds = compute_log_odds(crop, model).clip(-_MAX_COLOR_LOG_ODDS, _MAX_COLOR_LOG_ODDS)
    log_odds = color_log_odds + crop.signed_distance / _MASK_PRIOR_SCALE
    is_unknown = np.abs(crop.signed_distance) < UNKNOWN_BAND_RADIUS
    height, width = log_odds.shape
    costs, messages = np.zeros((2, 2, height + 1, width + 1), np.float32)
    blurred = cv2.GaussianBlur(crop.image, (3, 3), 0)
    _compute_pairwise_costs(blurred, is_unknown, _SMOOTHNESS_WEIGHT * crop.size_px, costs)
    # Fingers have a long boundary for their area, so the pairwise cost is reduced around the hands.
    radius_px = _HAND_RADIUS * crop.size_px
    for x, y in crop.hands_px:
        bounds = (y - radius_px, y + radius_px, x - radius_px, x + radius_px)
        top, bottom, left, right = (max(round(bound), 0) for bound in bounds)
        costs[:, top:bottom, left:right] *= _HAND_COST_SCALE
    mask = crop.signed_distance > 0
    _propagate_messages(log_odds, is_unknown, costs, messages, mask)
    return _remove_small_regions(mask)


def compute_signed_distance_px(mask: Array) -> Array:
    """Return each pixel's distance to the nearest pixel of the other class, as (h, w) float32.

    It is positive inside the boolean `mask`, and never between -0.9 and 0.9.
    """
    inside_px = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    outside_px = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    # For a mask of one class, OpenCV returns a distance that would overflow later.
    return (inside_px - outside_px).clip(-1e4, 1e4)


@njit_serial
def _compute_pairwise_costs(image: Array, is_unknown: Array, weight: float, costs: Array) -> None:
    """Write to `costs` (2, h + 1, w + 1) the cost of cutting each unknown pixel from its upper and left neighbor."""
    for y in range(is_unknown.shape[0]):
        for x in range(is_unknown.shape[1]):
            for axis in range(2):
                neighbor_y = y - 1 + axis
                neighbor_x = x - axis
                if is_unknown[y, x] and min(neighbor_y, neighbor_x) >= 0 and is_unknown[neighbor_y, neighbor_x]:
                    squared_contrast = 0.0
                    for channel in range(3):
                        difference = float(image[y, x, channel]) - float(image[neighbor_y, neighbor_x, channel])
                        squared_contrast += difference**2
                    similarity = _EDGE_CONTRAST**2 / (_EDGE_CONTRAST**2 + squared_contrast)
                    costs[axis, y, x] = weight * (_MIN_EDGE_COST + similarity)


@njit_serial
def _propagate_messages(log_odds: Array, is_unknown: Array, costs: Array, messages: Array, mask: Array) -> None:
    """Update `mask` toward the minimum cut by sequential tree-reweighted message passing (Kolmogorov 2006).

    `messages` has the layout of `costs`: one message per graph edge, in the direction of the last sweep over it.
    """
    height, width = log_odds.shape
    for sweep in range(_SWEEP_COUNT):
        is_forward = 1 - sweep % 2
        for row in range(height):
            y = row if is_forward else height - 1 - row
            for column in range(width):
                x = column if is_forward else width - 1 - column
                if is_unknown[y, x]:
                    belief = log_odds[y, x] + messages[0, y, x] + messages[0, y + 1, x]
                    belief += messages[1, y, x] + messages[1, y, x + 1]
                    mask[y, x] = belief > 0
                    half_belief = np.float32(0.5) * belief
                    vertical = (0, y + is_forward, x)
                    horizontal = (1, y, x + is_forward)
                    messages[vertical] = min(max(half_belief - messages[vertical], -costs[vertical]), costs[vertical])
                    messages[horizontal] = min(
                        max(half_belief - messages[horizontal], -costs[horizontal]), costs[horizontal]
                    )


def _remove_small_regions(mask: Array) -> Array:
    """Return a copy of `mask` with small holes filled and small islands removed."""
    cleaned = mask.astype(np.uint8)
    contours, _ = cv2.findContours(cleaned, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    # The oriented area is positive for a hole and negative for an island.
    areas = [cv2.contourArea(contour, oriented=True) / cleaned.size for contour in contours]
    for fill_value, min_area, max_area in ((1, 0, _MAX_HOLE_AREA), (0, -_MAX_ISLAND_AREA, 0)):
        for contour, area in zip(contours, areas, strict=True):
            if min_area < area <= max_area:
                cv2.drawContours(cleaned, [contour], 0, fill_value, cv2.FILLED)
    return cleaned.view(bool)
