"""The calibration of one camera, and undistortion of the frames of a calibrated stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatkin.arrays import Array, check_values
from splatkin.camera import Camera
from splatkin.capture.model import Frame, Stream
from splatkin.errors import SplatkinError
from splatkin.io.read import wrap_read_errors
from splatkin.limits import MAX_SIDE_PX

_DISTORTION_SIZES = (4, 5, 8, 12, 14)  # The coefficient counts of OpenCV's distortion models.
_ORTHONORMAL_TOLERANCE = 0.01
# Cameras pad frames to whole macroblocks and editors crop the padding, so a smaller size difference is not a resize.
_MACROBLOCK_SIZE_PX = 16
_ASPECT_RATIO_TOLERANCE = 0.01  # Relative difference between the horizontal and vertical scales of a resized video.
_MIN_DISTORTION_PX = 0.05  # Frames are not resampled unless undistortion moves some pixel further than this.


@dataclass(frozen=True, eq=False)
class Calibration:
    """The parameters of one camera, in OpenCV's conventions."""

    name: str
    intrinsic: Array  # (3, 3)
    distortion: Array  # (4, 5, 8, 12 or 14,)
    extrinsic: Array  # (3, 4), camera from world
    size_px: tuple[int, int] | None = None  # Width and height of the calibration images, if known.
    fisheye: bool = False
    # If the frames are cropped and not resized, the position of their top left corner in the calibration images.
    crop_offset_px: tuple[float, float] | None = None
    has_applied_offset: bool = False  # The calibration file gave a crop offset, which `intrinsic` includes.

    def __post_init__(self) -> None:
        if self.size_px and not 1 <= min(self.size_px) <= max(self.size_px) <= MAX_SIDE_PX:
            width, height = self.size_px
            raise ValueError(
                f"camera {self.name!r}: the size is {width}x{height}, but each side must be 1 to {MAX_SIDE_PX} pixels"
            )

    @staticmethod
    def from_parameters(name: str, intrinsic: Any, distortion: Any, rotation: Any, translation: Any) -> "Calibration":
        """Validate parameters given as lists or arrays of any shape. `rotation` is a rotation vector or a matrix."""
        intrinsic, distortion, rotation, translation = (
            np.array(values, float).flatten() for values in (intrinsic, distortion, rotation, translation)
        )
        for parameter, values, allowed_sizes in (
            ("intrinsic matrix", intrinsic, (9,)),
            ("distortion", distortion, _DISTORTION_SIZES),
            ("rotation", rotation, (3, 9)),
            ("translation", translation, (3,)),
        ):
            if len(values) not in allowed_sizes:
                expected = " or ".join(map(str, allowed_sizes))
                raise ValueError(f"camera {name!r}: the {parameter} must have {expected} values, got {len(values)}")
        check_values(intrinsic, distortion, rotation, translation)
        intrinsic = intrinsic.reshape(3, 3)
        if intrinsic.diagonal().min() <= 0:
            raise ValueError(
                f"camera {name!r}: the intrinsic matrix must have positive focal lengths, "
                f"got the diagonal {intrinsic.diagonal().tolist()}"
            )
        if intrinsic[2].tolist() != [0, 0, 1]:
            raise ValueError(
                f"camera {name!r}: the last row of the intrinsic matrix must be [0, 0, 1], got {intrinsic[2].tolist()}"
            )
        rotation = Rotation.from_rotvec(rotation).as_matrix() if len(rotation) == 3 else rotation.reshape(3, 3)
        gram_matrix = rotation @ rotation.T
        if not np.allclose(gram_matrix, np.eye(3), atol=_ORTHONORMAL_TOLERANCE):
            raise ValueError(
                f"camera {name!r}: the rotation is not orthonormal "
                f"(max error {np.abs(gram_matrix - np.eye(3)).max():.3g}, tolerance {_ORTHONORMAL_TOLERANCE})"
            )
        return Calibration(name, intrinsic, distortion, np.column_stack([rotation, translation]))

    @property
    def position(self) -> Array:
        """The (3,) optical center in world coordinates."""
        return -self.extrinsic[:, :3].T @ self.extrinsic[:, 3]

    def get_lens_model(self) -> tuple[Any, Array]:
        """Return the OpenCV module that implements the lens distortion, and the coefficients to pass to it."""
        return (cv2.fisheye, self.distortion[:4]) if self.fisheye else (cv2, self.distortion)

    def compute_ray_directions(self, points_px: Array) -> Array:
        """Return (..., 3) unit vectors in world axes for (..., 2) distorted `points_px`, with pixel centers at +0.5."""
        camera_model, distortion = self.get_lens_model()
        normalized = camera_model.undistortPoints(points_px.reshape(-1, 1, 2) - 0.5, self.intrinsic, distortion)
        directions = np.pad(normalized[:, 0], ((0, 0), (0, 1)), constant_values=1) @ self.extrinsic[:, :3]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return directions.reshape(*points_px.shape[:-1], 3)


def apply_calibration(stream: Stream, calibration: Calibration) -> Stream:
    """Return `stream` with the pinhole camera of `calibration`, and undistorted frames, masks and geometry maps."""
    width = stream.width
    height = stream.height
    calibration = scale_calibration(calibration, stream)

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        # The remap tables are rebuilt on each call, because keeping them for 20 cameras takes hundreds of megabytes.
        tables = _build_remap_tables(calibration, width, height)
        for frame in stream.read(indices):
            if tables:
                image = cv2.remap(frame.image, *tables, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
                mask = None if frame.mask is None else cv2.remap(frame.mask, *tables, cv2.INTER_LINEAR)
                frame = replace(frame, image=image, mask=mask)
            yield frame

    def undistort_map(values: Array) -> Array:
        # Nearest-neighbor sampling, because interpolation would mix the person's values with the background's.
        tables = _build_remap_tables(calibration, width, height)
        return cv2.remap(values, *tables, cv2.INTER_NEAREST) if tables else values

    maps = stream.maps and replace(stream.maps, undistort=undistort_map)
    camera_arrays = {
        "intrinsic": calibration.intrinsic,
        "extrinsic": calibration.extrinsic,
        "width": np.array(width),
        "height": np.array(height),
    }
    with wrap_read_errors(stream.path, f"the frames of camera {calibration.name}"):
        return replace(stream, camera=Camera.from_arrays(camera_arrays), read=read_frames, maps=maps)


def crop_calibration(calibration: Calibration, stream: Stream) -> Calibration:
    """Return `calibration`, which has a `crop_offset_px`, for the cropped frames of `stream`."""
    assert calibration.crop_offset_px
    x, y = calibration.crop_offset_px
    if calibration.size_px:
        width, height = calibration.size_px
        if max(x + stream.width - width, y + stream.height - height) >= _MACROBLOCK_SIZE_PX:
            raise SplatkinError(
                f"{stream.path} is {stream.width}x{stream.height}, so at the crop offset [{x:g}, {y:g}] it exceeds the "
                f"{width}x{height} images that camera {calibration.name} was calibrated with. Correct the offset in "
                "config.toml, or remove it if the calibration has the same crop as the video."
            )
    intrinsic = calibration.intrinsic.copy()
    intrinsic[:2, 2] -= (x, y)
    return replace(calibration, intrinsic=intrinsic, size_px=(stream.width, stream.height), crop_offset_px=None)


def scale_calibration(calibration: Calibration, stream: Stream) -> Calibration:
    """Return `calibration`, scaled to the resolution of `stream` if the frames were resized."""
    stream_size = (stream.width, stream.height)
    calibration_size = calibration.size_px or stream_size
    if np.abs(np.subtract(stream_size, calibration_size)).max() < _MACROBLOCK_SIZE_PX:
        return calibration
    scales = np.divide(stream_size, calibration_size)
    if np.ptp(scales) > _ASPECT_RATIO_TOLERANCE * scales.max():
        raise SplatkinError(
            f"Camera {calibration.name} was calibrated at {calibration_size[0]}x{calibration_size[1]}, but "
            f"{stream.path} is {stream.width}x{stream.height}. Calibrate with the same rotation and crop as the video."
        )
    intrinsic = calibration.intrinsic.copy()
    # OpenCV puts pixel centers at integers, so the image corner, which scaling leaves fixed, is at -0.5.
    intrinsic[:2, 2] += 0.5
    intrinsic[:2] *= scales[:, None]
    intrinsic[:2, 2] -= 0.5
    return replace(calibration, intrinsic=intrinsic, size_px=stream_size)


def _build_remap_tables(calibration: Calibration, width: int, height: int) -> tuple[Array, Array] | None:
    """Return the (H, W) source x and y of each undistorted pixel, or None if the distortion is negligible."""
    camera_model, distortion = calibration.get_lens_model()
    map_x, map_y = camera_model.initUndistortRectifyMap(
        calibration.intrinsic, distortion, np.eye(3), calibration.intrinsic, (width, height), cv2.CV_32FC1
    )
    max_displacement_px = max(np.abs(map_x - np.arange(width)).max(), np.abs(map_y.T - np.arange(height)).max())
    return (map_x, map_y) if max_displacement_px > _MIN_DISTORTION_PX else None
