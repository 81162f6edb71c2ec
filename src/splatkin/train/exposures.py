"""Per-camera exposure and white balance, for captures with several cameras."""

from dataclasses import replace

import torch

from splatkin.avatar import PosedSplats
from splatkin.train.settings import LearningRate


class Exposures:
    """A learned RGB gain per camera, relative to their geometric mean, so the avatar has the mean exposure."""

    def __init__(self, camera_count: int, learning_rate: LearningRate, device: torch.device) -> None:
        self.log_gains = torch.zeros(camera_count, 3, device=device, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.log_gains], weight_decay=learning_rate.weight_decay, fused=True)
        self._learning_rate = learning_rate

    def apply_gain(self, posed: PosedSplats, stream_index: int) -> PosedSplats:
        """Multiply the colors of `posed` by the gain of the camera `stream_index`."""
        gains = (self.log_gains[stream_index] - self.log_gains.mean(0)).exp()
        return replace(posed, splats=replace(posed.splats, colors=posed.splats.colors * gains))

    def step(self, progress: float) -> None:
        """Take one optimizer step, at the learning rate for `progress`, and clear the gradient."""
        self.optimizer.param_groups[0]["lr"] = self._learning_rate.evaluate(progress)
        self.optimizer.step()
        self.optimizer.zero_grad()
