"""Conversion of decoded video frames to 8-bit BT.709 RGB and alpha, with the display matrix applied."""

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from splatkin.arrays import Array
from splatkin.io.cicp import Cicp


def convert_to_display_rgb(frame: av.VideoFrame, width: int, height: int) -> Array:
    """Return `frame` as (H, W, 3) uint8 RGB. It is resized to `width` x `height` before any rotation."""
    cicp = Cicp(frame.color_primaries, frame.color_trc)
    if cicp.needs_conversion:
        image = cicp.convert_to_bt709(frame.to_ndarray(format="rgb48le", width=width, height=height))
    else:
        image = frame.to_ndarray(format="rgb24", width=width, height=height)
    return np.ascontiguousarray(_apply_display_matrix(image, frame))


def has_alpha(frame: av.VideoFrame) -> bool:
    """Return whether the pixel format of `frame` can store transparency."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def extract_display_alpha(frame: av.VideoFrame, width: int, height: int) -> Array:
    """Return the alpha of `frame` as (H, W) uint8, aligned with the result of `convert_to_display_rgb`."""
    alpha = cv2.extractChannel(frame.to_ndarray(format="rgba", width=width, height=height), 3)
    return _apply_display_matrix(alpha, frame)


def _apply_display_matrix(image: Array, frame: av.VideoFrame) -> Array:
    """Rotate `image` by a multiple of 90 degrees and flip it, as the display matrix of `frame` specifies."""
    # `frame.side_data` creates a reference cycle, which keeps the pixels alive until the next garbage collection.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return image
    m00, m01, _, m10, m11 = np.frombuffer(bytes(side_data), np.int32, 5).tolist()  # The matrix is 3x3, row-major.
    scale_x, scale_y = m00, m11
    if abs(m00) < abs(m01):
        image = cv2.transpose(image)
        scale_x, scale_y = m10, m01
    if scale_x < 0 and scale_y < 0:
        return cv2.flip(image, -1)
    if scale_x < 0:
        return cv2.flip(image, 1)
    if scale_y < 0:
        return cv2.flip(image, 0)
    return image
