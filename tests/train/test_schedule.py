"""The schedule assigns each task to the steps that the settings describe."""

from dataclasses import fields, replace

import pytest

from splatkin import SplatkinError
from splatkin.train import Schedule, Settings
from splatkin.train.schedule import schedule_outlier_rejection, schedule_step

SETTINGS = Settings(tracked_frames=1, views=1, splats=1, steps=400, fine_share=0.125)


def find_steps(settings, task):
    return [index for index in range(settings.steps) if getattr(schedule_step(settings, index), task)]


@pytest.mark.parametrize("fine_share", [0, 0.125, 0.5, 0.75, 1])
def test_fine_share_is_fraction_of_full_resolution_steps(fine_share):
    assert len(find_steps(replace(SETTINGS, fine_share=fine_share), "use_full_resolution")) == 400 * fine_share


def test_resolutions_alternate_at_end_of_training():
    assert find_steps(SETTINGS, "use_full_resolution") == list(range(301, 400, 2))


def test_checks_coincide_with_both_deferred_updates_and_last_step():
    settings = replace(SETTINGS, field_every=7, schedule=Schedule(skin_interval=6))
    *periodic_checks, last_check = find_steps(settings, "check_finite")
    assert periodic_checks == [125, 251, 377]
    assert set(periodic_checks) <= set(find_steps(settings, "update_field")) & set(find_steps(settings, "update_skin"))
    assert last_check == 399


def test_perceptual_loss_needs_weight_and_starts_late():
    assert find_steps(SETTINGS, "use_perceptual_loss") == []
    assert find_steps(replace(SETTINGS, perceptual=0.1), "use_perceptual_loss") == list(range(243, 400, 4))


def test_outlier_rejection_waits_for_two_steps_per_view():
    assert schedule_outlier_rejection(SETTINGS, view_count=10) == 60
    assert schedule_outlier_rejection(SETTINGS, view_count=100) == 200


@pytest.mark.parametrize("name", [field.name for field in fields(Schedule) if field.name.endswith("_interval")])
def test_schedule_rejects_zero_interval(name):
    with pytest.raises(SplatkinError, match=f"{name} must be at least 1, got 0"):
        Schedule(**{name: 0})


def test_settings_reject_zero_field_interval():
    with pytest.raises(SplatkinError, match="field_every must be at least 1, got 0"):
        replace(SETTINGS, field_every=0)
