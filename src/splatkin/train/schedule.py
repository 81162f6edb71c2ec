"""Map a step index to the work of that step. No other training code depends on the index."""

import math
from dataclasses import dataclass

from splatkin.train.settings import Settings

_MIN_STEPS_PER_VIEW_BEFORE_REJECTION = 2


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """The work of one training step. A task whose data or model part is absent is skipped."""

    progress: float  # The fraction of training that is complete. It determines the learning rates.
    prior_strength: float  # Decays from 1.
    background_index: int  # Selects the random background color.
    use_full_resolution: bool
    use_close_up_loss: bool
    use_map_loss: bool
    use_perceptual_loss: bool
    update_field: bool
    update_skin: bool
    apply_priors: bool
    fill_colors: bool
    check_consistency: bool
    check_finite: bool
    is_last: bool


def schedule_step(settings: Settings, step_index: int) -> StepPlan:
    """Return the plan of the step with the zero-based `step_index`."""
    schedule = settings.schedule
    progress = step_index / settings.steps
    step_number = step_index + 1
    is_last = step_number == settings.steps

    def is_due(interval: int) -> bool:
        return step_number % interval == 0

    # Odd steps switch to full resolution first, and even steps only if `fine_share` is over 0.5. The resolutions then
    # alternate until the end, because a silhouette trained at one resolution alone is misplaced at the other.
    full_resolution_start = (1 if step_index % 2 else 2) - 2 * settings.fine_share
    is_perceptual_due = progress > schedule.perceptual_start_progress and is_due(schedule.perceptual_interval)
    return StepPlan(
        progress=progress,
        prior_strength=schedule.final_prior_strength**progress,
        background_index=step_number,
        use_full_resolution=progress >= full_resolution_start,
        use_close_up_loss=settings.close_ups and is_due(schedule.close_up_interval),
        use_map_loss=settings.maps and is_due(schedule.map_interval),
        use_perceptual_loss=bool(settings.perceptual) and is_perceptual_due,
        update_field=is_due(settings.field_every),
        update_skin=is_due(schedule.skin_interval),
        apply_priors=settings.priors and is_due(schedule.prior_interval),
        fill_colors=step_index == int(schedule.color_fill_progress * settings.steps),
        check_consistency=step_index == schedule.consistency_check_step,
        check_finite=is_last or is_due(_compute_check_interval(settings)),
        is_last=is_last,
    )


def schedule_outlier_rejection(settings: Settings, view_count: int) -> int:
    """Return the index of the step after which a person with `view_count` views has their outlier views dropped."""
    scheduled_index = int(settings.schedule.outlier_rejection_progress * settings.steps)
    return max(scheduled_index, _MIN_STEPS_PER_VIEW_BEFORE_REJECTION * view_count)


def _compute_check_interval(settings: Settings) -> int:
    """Return a multiple of both deferred update intervals.

    Checkpoints follow checks, and at any other step a checkpoint would lose the accumulated gradients.
    """
    update_period = math.lcm(settings.schedule.skin_interval, settings.field_every)
    return update_period * math.ceil(settings.schedule.min_check_interval / update_period)
