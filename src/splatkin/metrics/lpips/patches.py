"""An LPIPS loss that is cheap enough for training on a CPU: one small crop per step, with cached target features."""

import torch
from torch import Tensor

from splatkin.arrays import check_shapes
from splatkin.metrics.lpips.metric import LPIPS, Target


class PatchLoss:
    """LPIPS between an image and a fixed target, on one crop per call. Calls cycle through a fixed set of crops.

    Args:
        metric: The LPIPS to use.
        target: (H, W, 3), from 0 to 1.
        crop_size_px: The height and width of a crop. With VGG, each 64² crop caches 2 MB of features on first use.
        crop_count: The number of crops.
        center_weights: (H, W), each pixel's relative probability of being a crop's center, such as a mask. By default
            uniform.
        seed: Determines the crops.
    """

    def __init__(
        self,
        metric: LPIPS,
        target: Tensor,
        crop_size_px: int = 64,
        crop_count: int = 8,
        center_weights: Tensor | None = None,
        seed: int = 0,
    ) -> None:
        if center_weights is None:
            center_weights = torch.ones(target.shape[:2])
        check_shapes(target=(target, "H W 3"), center_weights=(center_weights, "H W"))
        self.windows = _sample_windows(center_weights, crop_size_px, crop_count, seed)
        self._metric = metric
        self._target = target.detach().clone()
        self._call_count = 0
        self._cached_targets: dict[int, Target] = {}

    def __call__(self, image: Tensor) -> Tensor:
        """Return the distance between `image` (H, W, 3) and the target in the next crop."""
        check_shapes(target=(self._target, "H W 3"), image=(image, "H W 3"))
        crop_index = self._call_count % len(self.windows)
        self._call_count += 1
        window = self.windows[crop_index]
        if crop_index not in self._cached_targets:
            self._cached_targets[crop_index] = self._metric.target(self._target[window])
        return self._metric(image[window], self._cached_targets[crop_index])


def _sample_windows(center_weights: Tensor, crop_size_px: int, crop_count: int, seed: int) -> list[tuple[slice, slice]]:
    """Return the rows and columns of `crop_count` crops, moved inside the image where they would cross its border."""
    if crop_count < 1:
        raise ValueError(f"crop_count must be at least 1, got {crop_count}")
    cumulative_weights = center_weights.flatten().cpu().double().cumsum(0)
    total_weight = cumulative_weights[-1]
    if not total_weight > 0:
        raise ValueError(f"center_weights must have a positive sum, got {total_weight.item():g}")
    # Stratified sampling spreads the crops more evenly than independent sampling.
    jitter = torch.rand(crop_count, generator=torch.Generator().manual_seed(seed))
    quantiles = (torch.arange(crop_count) + jitter) / crop_count
    flat_indices = torch.searchsorted(cumulative_weights, quantiles.double() * total_weight)
    center_rows, center_columns = torch.unravel_index(flat_indices, center_weights.shape)
    height, width = center_weights.shape
    tops = (center_rows - crop_size_px // 2).clamp(0, max(height - crop_size_px, 0)).tolist()
    lefts = (center_columns - crop_size_px // 2).clamp(0, max(width - crop_size_px, 0)).tolist()
    return [(slice(y, y + crop_size_px), slice(x, x + crop_size_px)) for y, x in zip(tops, lefts, strict=True)]
