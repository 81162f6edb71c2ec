"""The order in which a person's views are trained on."""

from collections.abc import Sequence

import numpy as np
import torch

from splatkin.body import Pose
from splatkin.train.views import TrainingView, compute_azimuth_bins

_MAX_REPEAT_COUNT = 3


class ViewSampler:
    """Assigns a view to each step, in shuffled epochs.

    Views from a rare azimuth are repeated within an epoch. Otherwise a side of the person that is visible only briefly
    would be undertrained.
    """

    def __init__(self, poses: Pose, views: Sequence[TrainingView], step_count: int, seed: int) -> None:
        """`poses` and `views` must be on the CPU, with one pose per view."""
        self._step_count = step_count
        self._seed = seed
        bins = np.concatenate([compute_azimuth_bins(poses[[index]], view.camera) for index, view in enumerate(views)])
        bin_sizes = np.bincount(bins)
        self._repeat_counts = np.sqrt(bin_sizes.max() / bin_sizes[bins]).round().clip(max=_MAX_REPEAT_COUNT).astype(int)
        self.set_active_views(list(range(len(views))))

    def set_active_views(self, view_indices: list[int]) -> None:
        """Sample only from `view_indices`. The order depends on nothing else but the seed, so training can resume."""
        generator = torch.Generator().manual_seed(self._seed)
        epoch = torch.from_numpy(np.repeat(view_indices, self._repeat_counts[view_indices]))
        epoch_count = self._step_count // len(epoch) + 1
        shuffled_epochs = [epoch[torch.randperm(len(epoch), generator=generator)] for _ in range(epoch_count)]
        self.active_indices = view_indices
        self._order: list[int] = torch.cat(shuffled_epochs).tolist()

    def get_view_index(self, step_index: int) -> int:
        return self._order[step_index]
