"""A person's colors and alpha in one frame."""

from dataclasses import dataclass

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.camera import Camera


@dataclass(frozen=True, eq=False)
class Matte:
    """Cropped to the person, with a margin."""

    left: int
    top: int
    rgba: Array  # (h, w, 4) uint8, not premultiplied

    @property
    def window(self) -> tuple[slice, slice]:
        """The matte's rows and columns in the frame."""
        height, width = self.rgba.shape[:2]
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def is_overlapping(self, other: "Matte") -> bool:
        """Return whether the windows of this matte and `other` intersect."""
        return all(a.start < b.stop and b.start < a.stop for a, b in zip(self.window, other.window, strict=True))

    def to_window_of(self, other: "Matte") -> Array:
        """Return `rgba` shifted into the window of `other`, with zeros where the windows do not intersect."""
        shift = np.array([[1.0, 0, self.left - other.left], [0, 1, self.top - other.top]])
        return cv2.warpAffine(self.rgba, shift, other.rgba.shape[1::-1], flags=cv2.INTER_NEAREST)

    def crop_camera(self, frame_camera: Camera) -> Camera:
        """Crop the camera of the whole frame to the matte's window."""
        return frame_camera.crop(self.left, self.top, self.rgba.shape[1], self.rgba.shape[0])

    def upscale(self, factor: int) -> "Matte":
        return Matte(factor * self.left, factor * self.top, cv2.resize(self.rgba, None, fx=factor, fy=factor))
