"""Triangulate body keypoints from several cameras."""

from collections.abc import Sequence

import numpy as np

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.camera import Camera
from splatkin.perception.detection import Detection

_REGULARIZATION = 1e-6  # Keeps the equations of parallel rays solvable.


def triangulate_keypoints(views: Sequence[tuple[Camera, Detection]]) -> Array:
    """Return the (body landmarks, 3) world points nearest to the rays of `views`, weighted by confidence."""
    equations = [
        build_ray_equations(
            *compute_rays(camera, detection.keypoints_px[landmarks.BODY]), detection.confidence[landmarks.BODY] + 0.01
        )
        for camera, detection in views
    ]
    return solve_ray_equations(*(np.sum(terms, 0) for terms in zip(*equations, strict=True)))


def compute_rays(camera: Camera, points_px: Array) -> tuple[Array, Array]:
    """Return the (3,) optical center of `camera` and the (..., 3) unit world directions of (..., 2) `points_px`."""
    projection = camera.pixel_from_world.double().numpy()
    inverse = np.linalg.inv(projection[:, :3])
    directions = points_px @ inverse[:, :2].T + inverse[:, 2]
    return -inverse @ projection[:, 3], directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def build_ray_equations(origins: Array, directions: Array, weights: Array) -> tuple[Array, Array]:
    """Return the (..., 3, 3) and (..., 3) terms that each ray adds to the normal equations of its nearest point."""
    # Each matrix projects onto the plane that is perpendicular to the unit vector in `directions`.
    matrices = weights[..., None, None] * (np.eye(3) - directions[..., :, None] * directions[..., None, :])
    return matrices, (matrices @ origins[..., None])[..., 0]


def solve_ray_equations(matrices: Array, vectors: Array) -> Array:
    """Return the (..., 3) nearest points, given the results of `build_ray_equations` summed over each point's rays."""
    return np.linalg.solve(matrices + _REGULARIZATION * np.eye(3), vectors[..., None])[..., 0]


def compute_reprojection_error(points_world: Array, camera: Camera, detection: Detection) -> float:
    """Return the median distance of `points_world` from the keypoints of `detection`, as a fraction of its height."""
    x, y, depths = camera.pixel_from_world.numpy() @ np.pad(points_world, ((0, 0), (0, 1)), constant_values=1).T
    residuals_px = np.stack([x, y], 1) / depths.clip(1e-3)[:, None] - detection.keypoints_px[landmarks.BODY]
    return float(np.median(np.linalg.norm(residuals_px, axis=1)) / detection.size_px)
