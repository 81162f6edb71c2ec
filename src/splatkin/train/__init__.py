"""Fit avatars and poses to images."""

from splatkin.train.poses import fit_pose, fit_retarget
from splatkin.train.settings import (
    PRESETS,
    LearningRate,
    LearningRates,
    LossWeights,
    Quality,
    RetargetConfig,
    Schedule,
    Settings,
)
from splatkin.train.trainer import DivergedError, TrainingResult, TrainingSet, fit_avatar, fit_avatars
from splatkin.train.views import TrainingView, choose_views

__all__ = [
    "PRESETS",
    "DivergedError",
    "LearningRate",
    "LearningRates",
    "LossWeights",
    "Quality",
    "RetargetConfig",
    "Schedule",
    "Settings",
    "TrainingResult",
    "TrainingSet",
    "TrainingView",
    "choose_views",
    "fit_avatar",
    "fit_avatars",
    "fit_pose",
    "fit_retarget",
]
