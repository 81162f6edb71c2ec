"""LPIPS: the backbones, their weights, the distance, and a patch-based loss."""

from splatkin.metrics.lpips.backbones import BACKBONES
from splatkin.metrics.lpips.metric import LPIPS, Target
from splatkin.metrics.lpips.patches import PatchLoss
from splatkin.metrics.lpips.weights import Weights

__all__ = ["BACKBONES", "LPIPS", "PatchLoss", "Target", "Weights"]
