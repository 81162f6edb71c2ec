"""Measure how well an avatar matches each view, and find the views that it matches far worse than the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

import cv2
import numpy as np
import torch

from splatkin.avatar import PosedSplats
from splatkin.train.views import TrainingView

_OUTLIER_PIXEL_THRESHOLD = 0.2  # A difference in color or alpha that blur or shading cannot explain.
_OUTLIER_PEAK_FRACTION = 0.35  # The same for color, relative to the view's brightest value, if that is smaller.
_MIN_REGION_FRACTION = 0.025  # Of the view's longer side. A small pose error gives lines that are thinner than this.
_MIN_VIEW_COUNT = 8  # With fewer views, none is an outlier.
# A view is an outlier if its `outlier_region_fraction` exceeds the factor times the median, plus the margin.
_OUTLIER_MEDIAN_FACTOR = 3.0
_OUTLIER_MARGIN = 0.04
_INCONSISTENT_REGION_FRACTION = 0.12  # About the area of a garment, and more than tracking errors cover.


@dataclass(frozen=True)
class ViewMetrics:
    """The agreement between a render and a training view."""

    mask_iou: float
    """The intersection over union of the two alpha masks."""
    outlier_fraction: float
    """The area whose color or alpha differs by over 0.2, or less in a dark view, as a fraction of that union."""
    outlier_region_fraction: float
    """The same after a morphological opening, which removes thin lines."""


def compute_view_metrics(posed: PosedSplats, view: TrainingView) -> ViewMetrics:
    """Render `posed` from the camera of `view`, and compare the two."""
    rendered = posed.render(view.camera, (0.0, 0.0, 0.0))
    target = view.rgba / 255
    # In a dark view, an absolute threshold would accept any color.
    color_threshold = (_OUTLIER_PEAK_FRACTION * target[:, :, :3].max()).clamp(max=_OUTLIER_PIXEL_THRESHOLD)
    has_wrong_color = (rendered.color - target[:, :, :3]).abs().amax(2) > color_threshold
    has_wrong_alpha = (rendered.alpha - target[:, :, 3]).abs() > _OUTLIER_PIXEL_THRESHOLD
    outlier_mask = (has_wrong_color | has_wrong_alpha).byte().numpy(force=True)
    kernel_size = max(round(_MIN_REGION_FRACTION * max(outlier_mask.shape)), 1)
    region_mask = cv2.morphologyEx(outlier_mask, cv2.MORPH_OPEN, np.ones((kernel_size, kernel_size), np.uint8))
    intersection = float(torch.minimum(rendered.alpha, target[:, :, 3]).sum())
    union = max(float(torch.maximum(rendered.alpha, target[:, :, 3]).sum()), 1)
    return ViewMetrics(
        mask_iou=intersection / union,
        outlier_fraction=float(outlier_mask.sum()) / union,
        outlier_region_fraction=float(region_mask.sum()) / union,
    )


def find_outlier_views(metrics: Mapping[int, ViewMetrics]) -> set[int]:
    """Return the keys of `metrics` whose views fit badly, due to an occlusion, a wrong matte or a tracking error."""
    if len(metrics) < _MIN_VIEW_COUNT:
        return set()
    fractions = {index: view_metrics.outlier_region_fraction for index, view_metrics in metrics.items()}
    threshold = _OUTLIER_MEDIAN_FACTOR * median(fractions.values()) + _OUTLIER_MARGIN
    return {index for index, fraction in fractions.items() if fraction > threshold}


def compute_inconsistent_fraction(metrics: Mapping[int, ViewMetrics]) -> float:
    """Return the fraction of the views in `metrics` in which a large region differs from the avatar."""
    count = sum(view.outlier_region_fraction > _INCONSISTENT_REGION_FRACTION for view in metrics.values())
    return count / max(len(metrics), 1)
