"""An image that shows where two images differ according to LPIPS."""

import cv2
import numpy as np
from torch import Tensor

from splatkin.arrays import Array
from splatkin.io.images import CompactImage
from splatkin.metrics.lpips.metric import sum_upsampled_taps

_MAX_DISTANCE = 0.8  # The top of the color scale. It is fixed so that different heat maps are comparable.
_STRIP_HEIGHT_PX = 128  # The panels are drawn in strips, which bounds the temporary memory.
_CAPTION_HEIGHT_PX = 24
_CAPTION_BASELINE_PX = 17
_CAPTION_MARGIN_PX = 4
_MAX_FONT_SCALE = 0.5
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_heat_map(image_a: CompactImage, image_b: CompactImage, tap_maps: list[Tensor], label: str) -> Array:
    """Return two images and their LPIPS map side by side above a caption with `label`, as uint8 RGB.

    `tap_maps` is the result of `LPIPS.compute_tap_maps`.
    """
    height, width = image_a.colors.shape[:2]
    levels = cv2.convertScaleAbs(
        sum_upsampled_taps(tap_maps, height, width)[0].numpy(force=True), alpha=255 / _MAX_DISTANCE
    )
    canvas = np.empty((height + _CAPTION_HEIGHT_PX, 3 * width, 3), np.uint8)
    for top in range(0, height, _STRIP_HEIGHT_PX):
        rows = slice(top, min(top + _STRIP_HEIGHT_PX, height))
        panels = [cv2.convertScaleAbs(image.to_float(rows), alpha=255) for image in (image_a, image_b)]
        canvas[rows] = np.hstack([*panels, cv2.applyColorMap(levels[rows], cv2.COLORMAP_INFERNO)[:, :, ::-1]])
    canvas[height:] = _draw_caption(f"{label}: black 0, yellow {_MAX_DISTANCE}", 3 * width)
    return canvas


def _draw_caption(text: str, width: int) -> Array:
    """Return `text` in black on a white strip of `width` pixels, with the font scaled down if it would not fit."""
    caption = np.full((_CAPTION_HEIGHT_PX, width, 3), 255, np.uint8)
    text_width = cv2.getTextSize(text, _FONT, _MAX_FONT_SCALE, 1)[0][0]
    font_scale = min(_MAX_FONT_SCALE, _MAX_FONT_SCALE * (width - 2 * _CAPTION_MARGIN_PX) / text_width)
    origin = (_CAPTION_MARGIN_PX, _CAPTION_BASELINE_PX)
    cv2.putText(caption, text, origin, _FONT, font_scale, (0, 0, 0), 1, cv2.LINE_AA)
    return caption
