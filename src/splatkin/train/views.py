"""Training images with their cameras, and the selection of frames to train on."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import Pose
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.camera import Camera, CameraTrajectory
from splatkin.capture import Matte
from splatkin.io.images import downscale_image

_AZIMUTH_BIN_COUNT = 12
_MIN_SIZE_TO_HALVE_PX = 500
_PATCH_CENTER_STRIDE_PX = 4
_MIN_OPAQUE_ALPHA = 250
_SHARPNESS_EROSION_PX = 5


@dataclass(frozen=True, eq=False)
class TrainingView:
    """A matted image of one person, usually cropped to them, with its camera."""

    rgba: Tensor  # (H, W, 4) uint8, premultiplied
    camera: Camera  # For an image of that size.
    maps: Tensor | None = None  # (H, W, 4) float16: the supplied normals and depths, NaN where unknown
    normalized_time: Tensor | None = None  # (): from 0 at the start of the capture to 1 at its end
    close_ups: tuple["TrainingView", ...] = ()  # Crops at the capture's original resolution.
    stream_index: int = 0  # Identifies the camera, if there are several.
    frame_index: int | None = None  # In the capture.
    # The other people in the image: each one's person index, and the index of their view of this frame.
    occluders: tuple[tuple[int, int], ...] = ()
    unoccluded_view: "TrainingView | None" = None  # If there are occluders: this view without their pixels.

    @staticmethod
    def from_matte(matte: Matte, frame_camera: Camera) -> "TrainingView":
        """Return the view of `matte`, which is a crop of an image from `frame_camera`."""
        rgba = torch.from_numpy(cv2.cvtColor(matte.rgba, cv2.COLOR_RGBA2mRGBA))
        return TrainingView(rgba, matte.crop_camera(frame_camera))

    def composite_over(self, background: Tensor) -> Tensor:
        """Return the image (H, W, 3), from 0 to 1, over the color `background`."""
        rgba = self.rgba / 255
        return torch.addcmul(rgba[:, :, :3], 1 - rgba[:, :, 3:], background)

    def compute_area_fraction(self, other: "TrainingView") -> Tensor:
        """Return the fraction of the field of view of `other` that this view covers."""
        focal_ratio = other.camera.intrinsic[0, 0] / self.camera.intrinsic[0, 0]
        return focal_ratio * focal_ratio * (self.rgba.numel() / other.rgba.numel())

    def sample_patch(self, size_px: int, generator: torch.Generator) -> tuple[slice, slice]:
        """Return the rows and columns of a square with the side `size_px` around a random foreground pixel."""
        stride = _PATCH_CENTER_STRIDE_PX
        weights = self.rgba[::stride, ::stride, 3].cpu() + 1e-6
        row, column = divmod(int(torch.multinomial(weights.flatten(), 1, generator=generator)), weights.shape[1])
        height, width = self.rgba.shape[:2]
        top = max(min(stride * row - size_px // 2, height - size_px), 0)
        left = max(min(stride * column - size_px // 2, width - size_px), 0)
        return slice(top, top + size_px), slice(left, left + size_px)

    def downscale(self, factor: int) -> "TrainingView":
        """Downscale the image, the maps and the camera by `factor`. The view must be on the CPU."""
        rgba = torch.from_numpy(downscale_image(self.rgba.numpy(), factor))
        maps = None
        if self.maps is not None:
            maps = torch.from_numpy(downscale_image(self.maps.float().numpy(), factor)).half()
        return replace(self, rgba=rgba, camera=self.camera.downscale(factor), maps=maps)

    def to_coarse(self) -> "TrainingView":
        """Return this view at half resolution, or unchanged if it is already small."""
        return self.downscale(2) if max(self.rgba.shape) >= _MIN_SIZE_TO_HALVE_PX else self


def choose_views(mattes: list[Matte], poses: Pose, camera: Camera | CameraTrajectory, max_count: int) -> list[int]:
    """Return the sorted indices of at most `max_count` of `mattes`, which correspond to `poses`.

    The sharpest remaining frame is taken from each azimuth bin in round-robin order, so that every side is covered.
    """
    bins = compute_azimuth_bins(poses, camera)
    sharpness = np.array([_measure_sharpness(matte.rgba) for matte in mattes])
    ranks_in_bin = [
        np.sum((bins == frame_bin) & (sharpness > frame_sharpness))
        for frame_bin, frame_sharpness in zip(bins, sharpness, strict=True)
    ]
    return sorted(np.argsort(ranks_in_bin, kind="stable")[:max_count].tolist())


def compute_azimuth_bins(poses: Pose, camera: Camera | CameraTrajectory, bin_count: int = _AZIMUTH_BIN_COUNT) -> Array:
    """Return the azimuth of `camera` around each of `poses` (F,), as an index into `bin_count` equal sectors.

    Bin 0 is in front of the person, and the index increases toward their left.
    """
    world_directions = camera.position_m - poses.pelvis
    directions = (world_directions[:, None] @ rotvec_to_rotmat(poses.rotations[:, 0]))[:, 0].numpy()
    azimuths = np.arctan2(directions[:, 0], directions[:, 2])
    return np.round(azimuths / (2 * np.pi) * bin_count).astype(int) % bin_count


def _measure_sharpness(rgba: Array) -> float:
    """Return the standard deviation of the Laplacian over the opaque interior of `rgba`."""
    opaque_mask = cv2.inRange(rgba[:, :, 3], np.array(_MIN_OPAQUE_ALPHA), np.array(255))
    interior_mask = cv2.erode(opaque_mask, np.ones((_SHARPNESS_EROSION_PX, _SHARPNESS_EROSION_PX), np.uint8))
    laplacian = cv2.Laplacian(cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY), cv2.CV_16S, ksize=3)
    _, std = cv2.meanStdDev(laplacian, mask=interior_mask)
    return std.item()
