"""An appearance descriptor for re-identifying a person by the colors of their clothes."""

from collections.abc import Iterable

import numpy as np

from splatkin.arrays import Array
from splatkin.body.landmarks import LANDMARK

# Histogram bins are over the logarithm of color divided by the frame's mean, which cancels the exposure.
_BIN_CENTERS = np.linspace(-2, 1.2, 9)
_MID_GRAY = 128
_BIN_STD = 0.2
# A grid of samples around each bone, in fractions of its length and of the strip's half-width.
_ALONG, _ACROSS = (grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(0.1, 0.9, 16), np.linspace(-1, 1, 4)))
# For each body part: its bones, the half-width of their strips in bone lengths, and whether to move them inwards.
_PARTS = (
    ((("shoulder", "hip"),), 0.06, True),  # Shoulder and hip keypoints lie on the edge of the torso.
    ((("hip", "knee"), ("knee", "ankle")), 0.04, False),
)
_MIN_VISIBLE_FRACTION = 0.3


def compute_descriptor(image: Array, keypoints_px: Array, normalize: bool = True) -> Array:
    """Return (2, bins) square roots of the torso's and the legs' color histograms; zeros for a part out of view.

    With `normalize`, colors are relative to the mean of `image`, which cancels the exposure but not a new background.
    """
    height, width = image.shape[:2]
    mean_level = image[:: height // 32 + 1, :: width // 32 + 1].mean() + 10 if normalize else _MID_GRAY
    rows = []
    for bones, half_width, move_inwards in _PARTS:
        indices = [[LANDMARK[f"{side}_{end}"] for end in bone] for bone in bones for side in ("left", "right")]
        starts, ends = keypoints_px[np.array(indices).T][:, :, None]
        if move_inwards:
            starts, ends = (0.5 * (points + points.mean(0)) for points in (starts, ends))
        x, y = (starts + _ALONG * (ends - starts) + half_width * _ACROSS * (ends - starts)[..., ::-1] * (1, -1)).T
        is_inside = (x >= 0) & (y >= 0) & (x < width) & (y < height)
        log_colors = np.log((image[y[is_inside].astype(int), x[is_inside].astype(int)] + 10.0) / mean_level)
        log_colors = log_colors.T.clip(_BIN_CENTERS[0], _BIN_CENTERS[-1])
        red, green, blue = np.exp(-0.5 * ((log_colors[:, :, None] - _BIN_CENTERS) / _BIN_STD) ** 2)
        counts = np.einsum("ni,nj,nk->ijk", red, green, blue, optimize=True).flatten()
        counts *= is_inside.mean() > _MIN_VISIBLE_FRACTION
        rows.append(np.sqrt(counts / max(counts.sum(), 1e-9)))
    return np.stack(rows)


def compute_similarity(descriptor: Array, gallery: Iterable[Array], default: float) -> float:
    """Return the best similarity, from 0 to 1, of `descriptor` to any descriptor in `gallery`.

    A pair's similarity is the geometric mean of the Bhattacharyya coefficients of the parts that both show, or
    `default` if they have no part in common.
    """
    best = 0.0
    for other in gallery:
        coefficients = (descriptor * other).sum(1)[descriptor.any(1) & other.any(1)]
        best = max(best, float(coefficients.prod() ** (1 / len(coefficients))) if len(coefficients) else default)
    return best
