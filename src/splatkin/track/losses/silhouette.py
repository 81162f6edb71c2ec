"""A loss that makes the body fill the person's silhouette and stay inside it."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import grid_sample

from splatkin.body import SkinnedPoints
from splatkin.camera import CameraTrajectory
from splatkin.perception.silhouette import Silhouette
from splatkin.track.losses.priors import compute_cauchy_loss

_ERROR_STD_M = 0.015
_MATCH_INTERVAL = 15  # Calls between nearest-neighbor searches.


class SilhouetteLoss:
    """For one stream's `silhouettes`, whose frames are among the tracked `frame_indices`."""

    def __init__(self, silhouettes: dict[int, Silhouette], frame_indices: list[int]) -> None:
        self._silhouettes = Silhouette.stack(list(silhouettes.values()))
        self._rows = np.searchsorted(frame_indices, list(silhouettes))
        self._call_count = 0
        self._nearest_indices = torch.empty(0)

    def __call__(
        self, surface: SkinnedPoints, shape: Tensor, transforms: Tensor, cameras: CameraTrajectory, px_per_m: Tensor
    ) -> Tensor:
        """The skinning `transforms`, `cameras` and `px_per_m` have one entry for each tracked frame."""
        points = surface.apply_skinning(surface.apply_shape(shape), transforms[self._rows])
        points_px = cameras.select_frames(self._rows.tolist()).project(points)
        if self._call_count % _MATCH_INTERVAL == 0:
            self._nearest_indices = self._match_contour(points_px)
        self._call_count += 1
        errors_px = torch.cat([self._measure_protrusion(points_px), self._measure_gaps(points_px)], 1)
        return compute_cauchy_loss((errors_px / (_ERROR_STD_M * px_per_m[self._rows, None])).square()).sum()

    def _match_contour(self, points_px: Tensor) -> Tensor:
        """Return the (F, P) index of the nearest of (F, V, 2) `points_px` to each contour point."""
        pairs = zip(points_px.numpy(force=True), self._silhouettes.contour_px.numpy(), strict=True)
        indices = [KDTree(points, balanced_tree=False).query(contour)[1] for points, contour in pairs]
        return torch.tensor(np.stack(indices))

    def _measure_protrusion(self, points_px: Tensor) -> Tensor:
        """Return the (F, V) distances in pixels by which `points_px` lie outside the silhouette."""
        silhouettes = self._silhouettes
        grid = (points_px - silhouettes.corner_px[:, None]) * (2 / silhouettes.size_px[:, None]) - 1
        distances_px = grid_sample(
            silhouettes.signed_distances_px[:, None], grid[:, None], padding_mode="border", align_corners=False
        )
        return distances_px[:, 0, 0].relu()

    def _measure_gaps(self, points_px: Tensor) -> Tensor:
        """Return the (F, P) distances in pixels, along the normals, from the matched `points_px` to the contour."""
        nearest_px = points_px.gather(1, self._nearest_indices[:, :, None].expand(-1, -1, 2))
        return ((self._silhouettes.contour_px - nearest_px) * self._silhouettes.normals).sum(-1)
