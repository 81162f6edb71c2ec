"""Pinhole cameras with OpenCV's axes (x right, y down, z forward) and pixel centers at +0.5."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array, check_shapes, check_values
from splatkin.io.read import read_npz, wrap_read_errors
from splatkin.limits import MAX_SIDE_PX
from splatkin.option_types import PathLike

CAMERA_KEYS = ("intrinsic", "extrinsic", "width", "height")
# OpenCV calibrations put pixel centers at integer coordinates.
_HALF_PIXEL = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])


@dataclass(frozen=True, eq=False)
class Camera:
    """The matrices may be given as tensors, arrays or lists. Gradients flow to tensors."""

    intrinsic: Tensor  # (3, 3), pixels
    camera_from_world: Tensor  # (4, 4), meters
    width: int
    height: int

    def __post_init__(self) -> None:
        for name in ("intrinsic", "camera_from_world"):
            matrix = torch.as_tensor(getattr(self, name))
            object.__setattr__(self, name, matrix if matrix.is_floating_point() else matrix.float())
        for name in ("width", "height"):
            object.__setattr__(self, name, int(getattr(self, name)))
        check_shapes(intrinsic=(self.intrinsic, "3 3"), camera_from_world=(self.camera_from_world, "4 4"))
        if not (0 < self.width <= MAX_SIDE_PX and 0 < self.height <= MAX_SIDE_PX):
            raise ValueError(f"the image is {self.width}x{self.height}; each side must be 1 to {MAX_SIDE_PX} pixels")

    @staticmethod
    def from_focal_length(focal_px: float, width: int, height: int) -> "Camera":
        """Create a camera at the world origin, with the principal point at the image center."""
        intrinsic = torch.tensor([[focal_px, 0, width / 2], [0, focal_px, height / 2], [0, 0, 1]], dtype=torch.float32)
        return Camera(intrinsic, torch.eye(4), width, height)

    @staticmethod
    def load(path: PathLike, like: "Camera | None" = None) -> "Camera":
        """Read an OpenCV calibration from an .npz file. `like` supplies a missing extrinsic matrix or image size."""
        with wrap_read_errors(Path(path), "a camera file (.npz)"):
            arrays = read_npz(Path(path), *CAMERA_KEYS)
            return Camera.from_arrays((like.to_arrays() if like else {}) | arrays | {"intrinsic": arrays["intrinsic"]})

    @staticmethod
    def from_arrays(arrays: dict[str, Array]) -> "Camera":
        """Validate and convert `arrays`, which has the keys in `CAMERA_KEYS` and OpenCV's pixel centers."""
        intrinsic = arrays["intrinsic"]
        extrinsic = arrays.get("extrinsic", np.eye(4))
        if extrinsic.shape == (3, 4):
            extrinsic = np.vstack([extrinsic, [0, 0, 0, 1]])
        check_shapes(intrinsic=(intrinsic, "3 3"), extrinsic=(extrinsic, "4 4"))
        check_values(intrinsic, extrinsic)
        if not (np.diag(intrinsic) > 0).all():
            raise ValueError(f"the camera must have positive focal lengths, got the diagonal {np.diag(intrinsic)}")
        for name, matrix in (("intrinsic", intrinsic), ("extrinsic", extrinsic)):
            determinant = np.linalg.det(matrix.astype(float))
            if abs(determinant) < 1e-9:
                raise ValueError(f"the {name} matrix has no inverse (determinant {determinant:.3g})")
        width, height = 2 * np.ceil(intrinsic[:2, 2].astype(float))
        if "width" in arrays and "height" in arrays:
            width, height = arrays["width"].item(), arrays["height"].item()
        return Camera(
            torch.tensor(intrinsic + _HALF_PIXEL, dtype=torch.float32),
            torch.tensor(extrinsic, dtype=torch.float32),
            width,
            height,
        )

    def to_arrays(self) -> dict[str, Array]:
        return {
            "intrinsic": self.intrinsic.numpy(force=True) - _HALF_PIXEL,
            "extrinsic": self.camera_from_world.numpy(force=True).copy(),
            "width": np.array(self.width),
            "height": np.array(self.height),
        }

    @property
    def pixel_from_world(self) -> Tensor:
        """The (3, 4) projection matrix, from a world point to (x * depth, y * depth, depth)."""
        return self.intrinsic @ self.camera_from_world[:3].to(self.intrinsic)

    @property
    def position_m(self) -> Tensor:
        """The (3,) optical center in world coordinates."""
        return self.camera_from_world.inverse()[:3, 3]

    def compute_depths(self, points_world: Tensor) -> Tensor:
        """Return the (...) depths in meters of (..., 3) `points_world`, negative behind the camera."""
        return points_world @ self.camera_from_world[2, :3] + self.camera_from_world[2, 3]

    def project(self, points_world: Tensor) -> Tensor:
        """Project (..., 3) `points_world` to (..., 2) pixel coordinates."""
        matrix = self.pixel_from_world.to(points_world)
        points = points_world @ matrix[:, :3].T + matrix[:, 3]
        return points[..., :2] / points[..., 2:].clamp_min(1e-3)

    def unproject(self, points_px: Tensor) -> Tensor:
        """Convert (..., 2) `points_px` to (..., 3) rays in camera coordinates, with z = 1."""
        return torch.nn.functional.pad(points_px, (0, 1), value=1) @ self.intrinsic.inverse().T.to(points_px)

    def crop(self, left: int, top: int, width: int, height: int) -> "Camera":
        shift = self.intrinsic.new_tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
        return replace(self, intrinsic=self.intrinsic - shift, width=width, height=height)

    def resize_to_fit(self, width: int, height: int) -> "Camera":
        """Return a camera whose `width` x `height` image contains this camera's whole image, centered."""
        scale = min(width / self.width, height / self.height)
        left, top = (width - scale * self.width) / 2, (height - scale * self.height) / 2
        resized_from_pixel = self.intrinsic.new_tensor([[scale, 0, left], [0, scale, top], [0, 0, 1]])
        return replace(self, intrinsic=resized_from_pixel @ self.intrinsic, width=width, height=height)

    def downscale(self, factor: int) -> "Camera":
        """Return a camera whose pixels each cover `factor`² of these. Remaining rows and columns are dropped."""
        scale = self.intrinsic.new_tensor([[1 / factor], [1 / factor], [1]])
        return replace(self, intrinsic=self.intrinsic * scale, width=self.width // factor, height=self.height // factor)


@dataclass(frozen=True, eq=False)
class CameraTrajectory:
    """One camera over a sequence of frames, with constant intrinsics. Index it for the `Camera` of a frame."""

    intrinsic: Tensor  # (3, 3), pixels
    camera_from_world: Tensor  # (F, 4, 4), or (1, 4, 4) for a static camera
    width: int
    height: int

    def __post_init__(self) -> None:
        check_shapes(intrinsic=(self.intrinsic, "3 3"), camera_from_world=(self.camera_from_world, "F 4 4"))

    @staticmethod
    def from_camera(camera: Camera, camera_from_world: Tensor | None = None) -> "CameraTrajectory":
        """Move `camera` along the (F, 4, 4) `camera_from_world`. Without it, the trajectory is static."""
        camera_from_world = camera.camera_from_world[None] if camera_from_world is None else camera_from_world
        return CameraTrajectory(camera.intrinsic, camera_from_world, camera.width, camera.height)

    @property
    def is_static(self) -> bool:
        return len(self.camera_from_world) == 1

    @property
    def position_m(self) -> Tensor:
        """The (F, 3) optical centers in world coordinates, or (1, 3) for a static camera."""
        return self.camera_from_world.inverse()[:, :3, 3]

    def __getitem__(self, frame_index: int) -> Camera:
        camera_from_world = self.camera_from_world[0 if self.is_static else frame_index]
        return Camera(self.intrinsic, camera_from_world, self.width, self.height)

    __iter__ = None  # A static trajectory accepts every index, so iteration would never end.

    def select_frames(self, frame_indices: Sequence[int]) -> "CameraTrajectory":
        return self if self.is_static else replace(self, camera_from_world=self.camera_from_world[list(frame_indices)])

    def downscale(self, factor: int) -> "CameraTrajectory":
        return CameraTrajectory.from_camera(self[0].downscale(factor), self.camera_from_world)

    def upscale(self, factor: int, width: int, height: int) -> "CameraTrajectory":
        """Invert `downscale(factor)` of a camera with `width` x `height` pixels."""
        scale = self.intrinsic.new_tensor([[factor], [factor], [1]])
        return replace(self, intrinsic=self.intrinsic * scale, width=width, height=height)

    def compute_depths(self, points_world: Tensor) -> Tensor:
        """Return the (F, P) depths in meters of (F, P, 3) `points_world`, each frame's in that frame's camera."""
        return self[0].compute_depths(self._transform_to_first_frame(points_world))

    def project(self, points_world: Tensor) -> Tensor:
        """Project (F, P, 3) `points_world` to (F, P, 2) pixel coordinates, each frame's with that frame's camera."""
        return self[0].project(self._transform_to_first_frame(points_world))

    def _transform_to_first_frame(self, points_world: Tensor) -> Tensor:
        """Move each frame's points so that the first frame's camera sees them as their own frame's camera does."""
        if self.is_static:
            return points_world
        transforms = self.camera_from_world[0].inverse() @ self.camera_from_world
        return points_world @ transforms[:, :3, :3].mT + transforms[:, None, :3, 3]
