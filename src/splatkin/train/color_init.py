"""Initialize splat colors by back-projecting the views, and fill unobserved splats from their neighbors."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar import PosedSplats
from splatkin.body import JOINT
from splatkin.train.views import TrainingView

_NEIGHBOR_COUNT = 16
_GRAZING_COSINE = 0.35  # Below this, a surface projects mostly to the silhouette's mixed and shaded pixels.
_MIN_ANGLE_WEIGHT = 1e-3
_FULL_VISIBILITY_FRACTION = 0.15  # A splat with this fraction of the mean pixel density counts as fully observed.
_SMOOTHING_STRIDES = (64, 16, 4, 1)
_VERTICAL_DISTANCE_SCALE = 3.0
# The bounds of the scalp relative to the head joint, as fractions of the height of the crown above it.
_HAIRLINE_HEIGHT = 0.8
_NAPE_HEIGHT = -0.1
_BEHIND_EARS_DEPTH = -0.15


def gather_pixel_colors(
    posed_views: Iterable[tuple[PosedSplats, TrainingView]], normals: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each splat's mean color (N, 3) over the foreground pixels it contributes to, and their count (N,).

    Pixels of all `posed_views` are weighted by the splat's blending weight, and by how directly its rest-pose normal
    in `normals` (N, 3) faces the camera.
    """
    view_sums = []
    for posed, view in posed_views:
        # The image is linear in the colors, so backpropagating the target image sums its pixels by blending weight.
        colors = torch.zeros(len(posed.splats.means), 4, device=view.rgba.device, requires_grad=True)
        unshaded = PosedSplats(replace(posed.splats, colors=colors), posed.skin, posed.world_from_rest)
        rendered = unshaded.render(view.camera, (0, 0, 0, 0))
        [rgba_sums] = torch.autograd.grad(rendered.color, colors, view.rgba / 255)
        _, camera_normals = posed.transform_to_camera(view.camera, normals)
        cosines = -normalize(camera_normals, dim=1)[:, 2:]
        view_sums.append(rgba_sums * (cosines - _GRAZING_COSINE).clamp_min(_MIN_ANGLE_WEIGHT))
    totals = torch.stack(view_sums).sum(0)
    return totals[:, :3] / totals[:, 3:].clamp_min(1e-12), totals[:, 3]


def compute_visibility(pixel_counts: Tensor, spacings_m: Tensor) -> Tensor:
    """Return (N,) from 0 for a splat with no pixels, to 1 if its `pixel_counts` is sufficient for its `spacings_m`."""
    densities = pixel_counts / spacings_m.square()
    return (densities / (_FULL_VISIBILITY_FRACTION * densities.mean().clamp_min(1e-9))).clamp(max=1).square()


def compute_fill_features(positions: Tensor, joints: Tensor) -> Tensor:
    """Map rest-pose `positions` (N, 3) to features (N, 4) in which nearby splats are likely to have the same color.

    Clothing forms horizontal bands, so vertical distance counts more. The back of the head resembles its top rather
    than the face or the neck, so the last feature marks the scalp, which is located from the rest-pose `joints`.
    """
    _, y, z = (positions - joints[JOINT["head"]]).T
    crown_height_m = y.max()
    is_top_of_head = y > _HAIRLINE_HEIGHT * crown_height_m
    is_back_of_head = (y > _NAPE_HEIGHT * crown_height_m) & (z < _BEHIND_EARS_DEPTH * crown_height_m)
    scaled_positions = positions * positions.new_tensor([1, _VERTICAL_DISTANCE_SCALE, 1])
    return torch.column_stack([scaled_positions, (is_top_of_head | is_back_of_head).float()])


def fill_unobserved_colors(colors: Tensor, visibility: Tensor, features: Tensor) -> Tensor:
    """Blend `colors` (N, 3), by 1 - `visibility` (N,), toward the fully observed splats nearest in `features` (N, C).

    The averaging radius grows with the distance from observed splats. Otherwise every speck on the boundary of an
    unobserved region would extend into a streak.
    """
    is_observed = visibility == 1
    is_unobserved = visibility < 1
    if is_observed.sum() < _NEIGHBOR_COUNT or not is_unobserved.any():
        return colors
    queries = features[is_unobserved]
    observed_distances, observed_indices = KDTree(features[is_observed]).query(queries, _NEIGHBOR_COUNT, workers=-1)
    filled = colors.clone()
    filled[is_unobserved] = colors[is_observed][observed_indices].mean(1)
    for stride in _SMOOTHING_STRIDES:
        subsampled_features = features[::stride]
        neighbor_ranks = list(range(1, min(_NEIGHBOR_COUNT, len(subsampled_features)) + 1))
        distances, indices = KDTree(subsampled_features).query(queries, neighbor_ranks, workers=-1)
        is_within_radius = torch.from_numpy(distances[:, -1:] < 2 * observed_distances[:, :1])
        filled[is_unobserved] = torch.where(is_within_radius, filled[::stride][indices].mean(1), filled[is_unobserved])
    return filled.lerp(colors, visibility[:, None])
