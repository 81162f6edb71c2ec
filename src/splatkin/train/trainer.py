"""The training loop, for one person or for several who occlude each other."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.avatar import Avatar, PosedSplats
from splatkin.avatar.model import concatenate_posed
from splatkin.body import Body, Pose
from splatkin.compute.devices import CPU, detach_tensors, map_tensors, to_device
from splatkin.errors import SplatkinError
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.progress import track_progress
from splatkin.render import to_uint8
from splatkin.train.dataset import TrainingSet
from splatkin.train.schedule import StepPlan, schedule_outlier_rejection, schedule_step
from splatkin.train.settings import Settings
from splatkin.train.step import AvatarOptimizer
from splatkin.train.view_metrics import (
    ViewMetrics,
    compute_inconsistent_fraction,
    compute_view_metrics,
    find_outlier_views,
)
from splatkin.train.view_sampler import ViewSampler
from splatkin.train.views import TrainingView

_CHECKPOINT_STAGE = "training"


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The trained avatar of one person, on the CPU."""

    avatar: Avatar
    view_poses: Pose  # The refined pose of each view.
    view_metrics: dict[int, ViewMetrics]  # By view index. Views that were rejected as outliers are absent.
    visibility: Tensor  # (N,): from 0 for a splat that no view shows, to 1
    inconsistent_fraction: float  # Of the views, at the consistency check. 0 if training was too short for it.


class DivergedError(SplatkinError):
    """A loss or a parameter is not finite. `last_good` has each person's avatar at the last successful check."""

    def __init__(self, message: str, last_good: Sequence[Avatar] = ()) -> None:
        super().__init__(message)
        self.last_good = last_good


def fit_avatar(
    body: Body, shape: Tensor, poses: Pose, views: list[TrainingView], settings: Settings, device: torch.device
) -> Avatar:
    """Train one avatar on `device`. Inputs and result are on the CPU, and its motion has each view's refined pose."""
    return fit_avatars(body, [TrainingSet(shape, poses, views)], settings, device)[0].avatar


def fit_avatars(
    body: Body, people: Sequence[TrainingSet], settings: Settings, device: torch.device, cache: StageCache = NO_CACHE
) -> list[TrainingResult]:
    """Train one avatar per entry of `people` on `device`, resuming from the checkpoint in `cache` if it has one.

    The people's steps are interleaved. Each step renders only the people who appear in one person's crop. An avatar's
    motion has the refined pose of each view.
    """
    if settings.time_occlusion is None:  # People cast shadows on each other, which only the time can explain.
        settings = replace(settings, time_occlusion=len(people) > 1)
    trainers = [
        _PersonTrainer(body, training_set, settings, device)
        for training_set in track_progress(people, "Initializing splats")
    ]
    first_step_index = _load_checkpoint(cache, trainers)
    last_good = _copy_avatars(trainers)
    last_checkpoint_time_s = time.monotonic()
    for step_index in track_progress(
        range(first_step_index, settings.steps), "Training", preview=trainers[0].render_preview
    ):
        plan = schedule_step(settings, step_index)
        for trainer in trainers:
            trainer.step(step_index, plan, trainers)
        if plan.check_finite:
            _check_finite(trainers, step_index + 1, last_good)
            last_good = _copy_avatars(trainers)
            if plan.is_last or time.monotonic() - last_checkpoint_time_s > settings.schedule.checkpoint_interval_s:
                _save_checkpoint(cache, trainers, step_index + 1)
                last_checkpoint_time_s = time.monotonic()

    # Everyone's colors are final before any metrics are computed, because the metrics render the occluders too.
    visibilities = [trainer.fill_colors(keep_observed=True) for trainer in trainers]
    results = []
    for trainer, visibility in zip(trainers, visibilities, strict=True):
        avatar = trainer.optimizer.build_avatar()
        metrics = trainer.compute_metrics(trainer.sampler.active_indices, trainers)
        results.append(TrainingResult(avatar, avatar.motion.poses, metrics, visibility, trainer.inconsistent_fraction))
    return to_device(results, CPU)


class _PersonTrainer:
    """One person's optimizer, view sampler and views on the device.

    Methods that render occluders take `trainers`, the trainers of all people, which `TrainingView.occluders` indexes.
    """

    def __init__(self, body: Body, training_set: TrainingSet, settings: Settings, device: torch.device) -> None:
        views = training_set.views
        self.optimizer = AvatarOptimizer(body, training_set.shape, training_set.poses, views, settings, device)
        self.sampler = ViewSampler(training_set.poses, views, settings.steps, settings.seed)
        self.full_views = to_device(views, device)
        self._coarse_views = to_device([view.to_coarse() for view in views], device)
        self._outlier_rejection_index = schedule_outlier_rejection(settings, len(views))
        self.inconsistent_fraction = 0.0
        self.fill_colors(keep_observed=False)

    def step(self, step_index: int, plan: StepPlan, trainers: Sequence["_PersonTrainer"]) -> None:
        view_index = self.sampler.get_view_index(step_index)
        view = self.full_views[view_index] if plan.use_full_resolution else self._coarse_views[view_index]
        self.optimizer.step(view_index, view, plan, _pose_occluders(view, trainers))
        if plan.check_consistency:
            metrics = self._compute_unoccluded_metrics(range(len(self.full_views)), trainers)
            self.inconsistent_fraction = compute_inconsistent_fraction(metrics)
        if step_index == self._outlier_rejection_index:
            outlier_indices = find_outlier_views(
                self._compute_unoccluded_metrics(self.sampler.active_indices, trainers)
            )
            self.sampler.set_active_views(sorted(set(self.sampler.active_indices) - outlier_indices))
        if plan.fill_colors:
            self.fill_colors(keep_observed=True)

    def fill_colors(self, *, keep_observed: bool) -> Tensor:
        views = {index: self._coarse_views[index] for index in self.sampler.active_indices}
        return self.optimizer.fill_colors(views, keep_observed=keep_observed)

    @torch.no_grad()
    def compute_metrics(
        self, view_indices: Iterable[int], trainers: Sequence["_PersonTrainer"]
    ) -> dict[int, ViewMetrics]:
        """Return the metrics of each of `view_indices` at coarse resolution."""
        metrics = {}
        for index in view_indices:
            view = self._coarse_views[index]
            people = [self.optimizer.pose_for_view(index, view), *_pose_occluders(view, trainers)]
            metrics[index] = compute_view_metrics(concatenate_posed(people, view.camera), view)
        return metrics

    @torch.no_grad()
    def render_preview(self) -> Array:
        """Render the current avatar in its first view, as (H, W, 3) uint8 on white."""
        view = self._coarse_views[0]
        return to_uint8(self.optimizer.pose_for_view(0, view).render(view.camera).color)

    def _compute_unoccluded_metrics(
        self, view_indices: Iterable[int], trainers: Sequence["_PersonTrainer"]
    ) -> dict[int, ViewMetrics]:
        """Skip the views that contain other people, whose errors may be theirs."""
        return self.compute_metrics((index for index in view_indices if not self.full_views[index].occluders), trainers)


@torch.no_grad()
def _pose_occluders(view: TrainingView, trainers: Sequence[_PersonTrainer]) -> list[PosedSplats]:
    """Return the other people in `view`, posed, shaded for its camera, and detached."""
    occluders = []
    for person_index, view_index in view.occluders:
        trainer = trainers[person_index]
        posed = trainer.optimizer.pose_for_view(view_index, trainer.full_views[view_index])
        occluders.append(posed.apply_shading(view.camera))
    return detach_tensors(occluders)


def _copy_avatars(trainers: Sequence[_PersonTrainer]) -> list[Avatar]:
    return [map_tensors(trainer.optimizer.build_avatar(), Tensor.clone) for trainer in trainers]


def _check_finite(trainers: Sequence[_PersonTrainer], completed_step_count: int, last_good: list[Avatar]) -> None:
    for trainer in trainers:
        description = trainer.optimizer.find_nonfinite()
        if description:
            message = f"Training stopped before step {completed_step_count + 1}: {description} is not finite."
            raise DivergedError(message, to_device(last_good, CPU))


def _save_checkpoint(cache: StageCache, trainers: Sequence[_PersonTrainer], completed_step_count: int) -> None:
    people = [
        {
            "active_views": trainer.sampler.active_indices,
            "inconsistent_fraction": trainer.inconsistent_fraction,
            "optimizer": trainer.optimizer.state_dict(),
        }
        for trainer in trainers
    ]
    cache.save(_CHECKPOINT_STAGE, {"completed_step_count": completed_step_count, "people": people})


def _load_checkpoint(cache: StageCache, trainers: Sequence[_PersonTrainer]) -> int:
    """Restore `trainers` from the checkpoint in `cache`, if any, and return the number of completed steps."""
    checkpoint = cache.load(_CHECKPOINT_STAGE)
    if checkpoint is None:
        return 0
    for trainer, state in zip(trainers, checkpoint["people"], strict=True):
        trainer.sampler.set_active_views(state["active_views"])
        trainer.inconsistent_fraction = state["inconsistent_fraction"]
        trainer.optimizer.load_state_dict(state["optimizer"])
    return checkpoint["completed_step_count"]
