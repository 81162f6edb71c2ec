"""Draw a tracked skeleton over a video frame."""

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.body import JOINT, JOINT_NAMES, PARENTS

_SIDE_COLORS = {"left": (255, 140, 30), "right": (40, 170, 255)}
_CENTER_COLOR = (255, 255, 255)
_OUTLINE_COLOR = (20, 20, 20)
_OUTLINE_PX = 2
_SKELETON_SIZE_PER_LINE_WIDTH = 130
_MIN_LINE_WIDTH_PX = 2
_SUBPIXEL_BITS = 4  # OpenCV's `shift` parameter.


def draw_skeleton(image: Array, joints_px: Array) -> Array:
    """Return a copy of `image` with bones between (J, 2) `joints_px`. The left side is orange, the right blue."""
    result = image.copy()
    points = ((joints_px - 0.5).clip(-1e5, 1e5) * 2**_SUBPIXEL_BITS).astype(int).tolist()
    skeleton_size_px = float(np.ptp(joints_px, axis=0).max().clip(max=len(image)))
    line_width_px = max(round(skeleton_size_px / _SKELETON_SIZE_PER_LINE_WIDTH), _MIN_LINE_WIDTH_PX)
    for outline_px in (_OUTLINE_PX, 0):
        for joint, name in enumerate(JOINT_NAMES[1:], 1):
            color = _OUTLINE_COLOR if outline_px else _SIDE_COLORS.get(name.split("_")[0], _CENTER_COLOR)
            is_body_joint = joint < JOINT["jaw"]  # The face and finger joints come after these.
            thickness = outline_px + (line_width_px if is_body_joint else line_width_px // 3 + 1)
            cv2.line(result, points[PARENTS[joint]], points[joint], color, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    return result
