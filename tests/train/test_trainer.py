"""Training is deterministic, resumes exactly, obeys its settings, and reports a non-finite loss by name."""

from dataclasses import replace

import pytest
import torch

from splatkin.compute.devices import CPU
from splatkin.io.stage_cache import StageCache
from splatkin.train import (
    DivergedError,
    LearningRate,
    LearningRates,
    Schedule,
    Settings,
    TrainingSet,
    fit_avatar,
    fit_avatars,
    step,
)
from splatkin.train.view_metrics import compute_view_metrics
from splatkin_dev.mannequin import build_mannequin
from splatkin_dev.synthetic_scene import make_turntable_scene

SETTINGS = Settings(tracked_frames=1, views=1, splats=300, steps=140, fine_share=0)


@pytest.fixture(scope="module")
def scene():
    scene = make_turntable_scene(build_mannequin(), 300, 32)
    return replace(scene, views=[replace(view, close_ups=(view,)) for view in scene.views])


def train_on_scene(scene, **overrides):
    settings = replace(SETTINGS, **overrides)
    return fit_avatar(scene.body, scene.body.get_mean_shape(), scene.poses, scene.views, settings, CPU)


@pytest.mark.parametrize(
    ("person_count", "time_occlusion", "expected"), [(1, None, False), (2, None, True), (2, False, False)]
)
def test_time_occlusion_defaults_to_on_for_several_people(scene, person_count, time_occlusion, expected):
    views = [replace(view, normalized_time=torch.tensor(0.5)) for view in scene.views]
    people = [TrainingSet(scene.body.get_mean_shape(), scene.poses, views)] * person_count
    result, *_ = fit_avatars(scene.body, people, replace(SETTINGS, steps=2, time_occlusion=time_occlusion), CPU)
    assert bool(result.avatar.correctives.time_basis.any()) == expected


def test_supplied_maps_are_ignored_by_default(scene):
    maps = torch.ones(*scene.views[0].rgba.shape[:2], 4, dtype=torch.float16)
    with_maps = replace(scene, views=[replace(view, maps=maps) for view in scene.views])
    expected = train_on_scene(scene, steps=6).shading.normals
    assert train_on_scene(with_maps, steps=6).shading.normals.equal(expected)
    assert not train_on_scene(with_maps, steps=6, maps=True).shading.normals.equal(expected)


def test_view_metrics_find_wrong_colors_in_a_dark_view(scene):
    """Black is within 0.2 of every color of the darkened view."""
    view = scene.views[0]
    dark_view = replace(view, rgba=(view.rgba * torch.tensor([0.15, 0.15, 0.15, 1])).round().byte())
    posed = scene.avatar.pose(scene.poses[0])
    dark, black = (
        replace(posed, splats=replace(posed.splats, colors=gain * posed.splats.colors)) for gain in (0.15, 0)
    )
    assert compute_view_metrics(dark, dark_view).outlier_fraction == 0
    assert compute_view_metrics(black, dark_view).outlier_fraction > 0.5


def test_seed_determines_avatar(scene):
    colors = train_on_scene(scene, steps=30, seed=3).splats.colors
    assert colors.equal(train_on_scene(scene, steps=30, seed=3).splats.colors)
    assert not colors.equal(train_on_scene(scene, steps=30, seed=4).splats.colors)


def test_training_resumes_from_checkpoint_to_identical_avatar(scene, monkeypatch):
    settings = replace(SETTINGS, steps=60, schedule=Schedule(min_check_interval=40, checkpoint_interval_s=0))
    people = [TrainingSet(scene.body.get_mean_shape(), scene.poses, scene.views)]
    cache = StageCache.from_inputs([], settings)
    [expected] = fit_avatars(scene.body, people, settings, CPU)
    original_step = step.AvatarOptimizer.step
    step_count = 0

    def interrupt_at_step_50(*args):
        nonlocal step_count
        step_count += 1
        if step_count == 50:
            raise KeyboardInterrupt
        return original_step(*args)

    monkeypatch.setattr(step.AvatarOptimizer, "step", interrupt_at_step_50)
    with pytest.raises(KeyboardInterrupt):
        fit_avatars(scene.body, people, settings, CPU, cache)
    [actual] = fit_avatars(scene.body, people, settings, CPU, cache)
    cache.clear()
    assert step_count == 50 + 20
    assert actual.avatar.splats.means.equal(expected.avatar.splats.means)
    assert actual.avatar.motion.poses.rotations.equal(expected.avatar.motion.poses.rotations)


def test_zero_learning_rate_freezes_only_its_parameters(scene):
    zero_rate = LearningRate(0, final_fraction=1)
    avatar = train_on_scene(scene, steps=12, learning_rates=LearningRates(opacity_logits=zero_rate, poses=zero_rate))
    assert avatar.motion.poses.rotations.equal(scene.poses.rotations)
    assert avatar.splats.opacities.std() < 1e-6
    assert avatar.shading.sh_coefficients.any()


def test_nonfinite_loss_raises_with_its_name_and_last_good_avatar(scene, monkeypatch):
    compute_view_loss = step.compute_view_loss

    def compute_diverging_loss(posed, view, background_index):
        # The background index is the step number. The last successful check is after step 120.
        return compute_view_loss(posed, view, background_index) * (torch.nan if background_index > 125 else 1)

    monkeypatch.setattr(step, "compute_view_loss", compute_diverging_loss)
    with pytest.raises(DivergedError, match="the close-up loss is not finite") as error:
        train_on_scene(scene)
    [avatar] = error.value.last_good
    assert all(tensor.isfinite().all() for tensor in vars(avatar.splats).values())
    assert avatar.splats.opacities.std() > 0.005  # All opacities are initially equal.
