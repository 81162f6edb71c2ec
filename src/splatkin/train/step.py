"""One training step: optimize the splats, the shape and one pose against one view."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import reduce
from statistics import median
from typing import Any

import torch
from torch import Tensor

from splatkin.arrays import sample_uniform_indices
from splatkin.avatar import Avatar, PosedSplats
from splatkin.avatar.correctives import encode_time
from splatkin.avatar.model import concatenate_posed
from splatkin.avatar.surface_sampling import sample_surface
from splatkin.body import Body, Pose
from splatkin.compute.devices import CPU, detach_tensors, to_device
from splatkin.metrics.lpips import LPIPS
from splatkin.motion import Motion
from splatkin.train.color_init import (
    compute_fill_features,
    compute_visibility,
    fill_unobserved_colors,
    gather_pixel_colors,
)
from splatkin.train.deferred_updates import FieldUpdater, SkinUpdater
from splatkin.train.exposures import Exposures
from splatkin.train.loss import compute_image_loss
from splatkin.train.maps import compute_map_loss
from splatkin.train.model import Parameters, initialize_model
from splatkin.train.pose_parameters import PoseParameters, sample_proxy_points
from splatkin.train.priors import apply_priors, clamp_parameters
from splatkin.train.schedule import StepPlan
from splatkin.train.settings import LearningRate, Settings
from splatkin.train.view_loss import compute_view_loss, get_background_color
from splatkin.train.views import TrainingView

_ADAM_EPSILON = 1e-8  # With 3DGS's 1e-15, barely visible splats would take full-size, noisy steps.
_PERCEPTUAL_PATCH_PX = 64
_MAX_COLOR_VIEW_COUNT = 24  # Colors are back-projected from at most this many views.
_MAX_UNCHECKED_LOSS_COUNT = 10_000


class AvatarOptimizer:
    """The model, poses and optimizer states of one person.

    After construction everything is on the device, and only a step with the LPIPS loss reads a value back from it.
    """

    def __init__(
        self,
        body: Body,
        shape: Tensor,
        poses: Pose,
        views: list[TrainingView],
        settings: Settings,
        device: torch.device,
    ) -> None:
        """`shape`, `poses` and `views` must be on the CPU, with one pose per view."""
        learning_rates = settings.learning_rates
        self._settings = settings
        self._body_name = body.name
        samples = sample_surface(body, shape, settings.splats, settings.by_region)
        cpu_model = initialize_model(body, shape, poses, _estimate_meters_per_px(poses, views), settings, samples)
        self._field = FieldUpdater(samples, settings.field, learning_rates, device) if settings.field else None
        self._skin = SkinUpdater(cpu_model, learning_rates.skin_weights, device) if settings.learn_skin else None
        camera_count = 1 + max(view.stream_index for view in views)
        self._exposures = Exposures(camera_count, learning_rates.exposures, device) if camera_count > 1 else None

        self._pose_indices, first_view_indices = _group_views_by_frame(views)
        self._poses = PoseParameters(
            to_device(poses[first_view_indices], device),
            to_device([views[index].camera for index in first_view_indices], device),
            to_device(cpu_model.build_skeleton(), device),
            to_device(sample_proxy_points(samples.positions, cpu_model.build_skin()), device),
            expression_count=samples.expression_basis.shape[2] if settings.expressions else 0,
            momentum=learning_rates.pose_momentum,
            weight_decay=learning_rates.poses.weight_decay,
        )

        self.model = to_device(cpu_model, device)
        parameters = self.model.parameters
        self._learning_rates = _select_optimized_parameters(parameters, settings)
        # The field needs the gradients of the colors and offsets even if those are not optimized directly.
        self._per_step_parameters = {*self._learning_rates, parameters.colors, parameters.offsets}
        for parameter in self._per_step_parameters:
            parameter.requires_grad_()
        parameters.skin_weights.requires_grad_(settings.learn_skin)
        groups = [
            {"params": parameter, "weight_decay": learning_rate.weight_decay}
            for parameter, learning_rate in self._learning_rates.items()
        ]
        self._optimizer = torch.optim.AdamW(groups, eps=_ADAM_EPSILON, fused=True)
        self._lpips = LPIPS() if settings.perceptual else None
        self._generator = torch.Generator().manual_seed(settings.seed)
        self._unchecked_losses: deque[tuple[str, Tensor]] = deque(maxlen=_MAX_UNCHECKED_LOSS_COUNT)

    def step(
        self, view_index: int, view: TrainingView, plan: StepPlan, occluders: Sequence[PosedSplats] = ()
    ) -> Tensor:
        """Do the work of `plan` on `view`, which is view `view_index` at either resolution, and return the loss.

        `occluders` are the other people in the view. They are rendered, but not optimized.
        """
        losses = self._compute_losses(self.pose_for_view(view_index, view), occluders, view, plan)
        self._unchecked_losses.extend((name, loss.detach()) for name, loss in losses.items())
        total_loss = reduce(torch.add, losses.values())
        total_loss.backward()

        for group, learning_rate in zip(self._optimizer.param_groups, self._learning_rates.values(), strict=True):
            group["lr"] = learning_rate.evaluate(plan.progress)
        self._optimizer.step()
        self._poses.step(self._pose_indices[view_index], self._settings.learning_rates.poses.evaluate(plan.progress))
        if self._exposures:
            self._exposures.step(plan.progress)
        if self._field:
            self._field.accumulate_gradients(self.model)
            if plan.update_field:
                self._field.step(self.model, plan.progress)
        for parameter in self._per_step_parameters:
            parameter.grad = None
        if self._skin and plan.update_skin:
            self._skin.step(self.model, plan.progress, plan.prior_strength)

        clamp_parameters(self.model)
        if plan.apply_priors:
            apply_priors(self.model, plan.prior_strength, set(self._learning_rates))
        return total_loss.detach()

    def pose_for_view(self, view_index: int, view: TrainingView) -> PosedSplats:
        """Return the splats in the pose of view `view_index`, with the time and the camera's exposure of `view`."""
        posed = self._pose_splats(view_index, view.normalized_time)
        return self._exposures.apply_gain(posed, view.stream_index) if self._exposures else posed

    def fill_colors(self, views: Mapping[int, TrainingView], *, keep_observed: bool) -> Tensor:
        """Give the splats that `views`, keyed by view index, do not show the colors of their neighbors.

        Unless `keep_observed`, the other splats first get their colors from the views. Returns each splat's
        visibility (N,), from 0 to 1.
        """
        parameters = detach_tensors(self.model.parameters)
        surface = self.model.surface
        view_indices = list(views)
        sampled_indices = [view_indices[index] for index in sample_uniform_indices(len(views), _MAX_COLOR_VIEW_COUNT)]
        posed_views = (
            (detach_tensors(self._pose_splats(index)), views[index].unoccluded_view or views[index])
            for index in sampled_indices
        )
        pixel_colors, pixel_counts = gather_pixel_colors(posed_views, parameters.normals)
        visibility = compute_visibility(pixel_counts, surface.spacings_m[:, 0])
        features = compute_fill_features(surface.positions, self.model.initial_joints)
        colors = parameters.colors if keep_observed else pixel_colors
        parameters.colors.copy_(fill_unobserved_colors(*to_device((colors, visibility, features), CPU)))
        parameters.sh_coefficients.mul_(visibility[:, None])
        return visibility

    @torch.no_grad()
    def build_avatar(self) -> Avatar:
        """Return the current avatar, which shares storage with the model. Its motion has one pose per view."""
        model = self.model
        poses = Pose.stack([self._poses.compute_pose(index) for index in self._pose_indices])
        is_valid = torch.ones(len(self._pose_indices), dtype=torch.bool, device=poses.pelvis.device)
        avatar = Avatar(
            splats=model.build_splats(),
            skin=model.build_skin(),
            skeleton=model.build_skeleton(),
            body=self._body_name,
            shape=model.compute_shape(),
            motion=Motion(poses, 1, is_valid, self._body_name),
            shading=model.build_shading(torch.ones_like(model.parameters.opacity_logits)),
            correctives=model.build_correctives(),
            expression_basis=model.surface.expression_basis,
        )
        return detach_tensors(avatar)

    def find_nonfinite(self) -> str | None:
        """Name the first non-finite loss since the previous call, or else a non-finite parameter, if any."""
        scalars = [(f"the {name} loss", loss) for name, loss in self._unchecked_losses]
        self._unchecked_losses.clear()
        for name, parameter in vars(self.model.parameters).items():
            scalars.append((f"the parameter {name}", parameter.detach().sum()))
        scalars.append(("a pose", self._poses.deltas.detach().sum()))
        descriptions, values = zip(*scalars, strict=True)
        is_finite = torch.stack(values).isfinite().tolist()
        return None if all(is_finite) else descriptions[is_finite.index(False)]

    def state_dict(self) -> dict[str, Any]:
        """Return everything that training changes. It is complete only directly after both deferred updates."""
        return {
            "generator": self._generator.get_state(),
            "parameters": {name: parameter.detach() for name, parameter in vars(self.model.parameters).items()},
            "tensors": [tensor.detach() for tensor in self._get_state_tensors()],
            "optimizers": [optimizer.state_dict() for optimizer in (self._optimizer, *self._get_extra_optimizers())],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` from `state_dict`."""
        self._generator.set_state(state["generator"])
        for name, parameter in vars(self.model.parameters).items():
            parameter.detach().copy_(state["parameters"][name])
        for tensor, saved_tensor in zip(self._get_state_tensors(), state["tensors"], strict=True):
            tensor.detach().copy_(saved_tensor)
        optimizers = (self._optimizer, *self._get_extra_optimizers())
        for optimizer, optimizer_state in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if self._field:
            self._field.update_outputs()

    def _pose_splats(self, view_index: int, normalized_time: Tensor | None = None) -> PosedSplats:
        time_code = None
        if self._settings.time_occlusion and normalized_time is not None:
            time_code = encode_time(normalized_time)
        pose = self._poses.compute_pose(self._pose_indices[view_index])
        return self.model.pose_splats(pose, view_index, time_code)

    def _compute_losses(
        self, posed: PosedSplats, occluders: Sequence[PosedSplats], view: TrainingView, plan: StepPlan
    ) -> dict[str, Tensor]:
        """Return the weighted loss terms, by the name that `find_nonfinite` reports."""
        weights = self._settings.loss_weights
        scene = concatenate_posed([posed, *occluders], view.camera)
        background = get_background_color(plan.background_index, view.rgba.device)
        rendered = scene.render(view.camera, background)
        losses = {"image": compute_image_loss(rendered, view.rgba, background)}
        if plan.use_close_up_loss and view.close_ups:
            close_up = view.close_ups[int(torch.randint(len(view.close_ups), (), generator=self._generator))]
            close_up_weight = weights.close_up * close_up.compute_area_fraction(view)
            losses["close-up"] = close_up_weight * compute_view_loss(scene, close_up, plan.background_index)
        if plan.use_map_loss and view.maps is not None:
            losses["normal and depth"] = compute_map_loss(posed, view, weights)
        if plan.use_perceptual_loss and self._lpips:
            window = view.sample_patch(_PERCEPTUAL_PATCH_PX, self._generator)
            # LPIPS rejects non-finite input, which is better reported through the image loss.
            rendered_patch = rendered.color[window].nan_to_num(0, 1, 0)
            target_patch = view.composite_over(background)[window]
            losses["perceptual"] = self._settings.perceptual * self._lpips(rendered_patch, target_patch)
        return losses

    def _get_extra_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers of the parameters that are outside the model and the poses."""
        return [part.optimizer for part in (self._field, self._skin, self._exposures) if part]

    def _get_state_tensors(self) -> list[Tensor]:
        """Return the tensors that training changes, other than `model.parameters`."""
        tensors = [self.model.displaced_positions, *self._poses.get_state_tensors()]
        for optimizer in self._get_extra_optimizers():
            for group in optimizer.param_groups:
                tensors += group["params"]
        return tensors


def _select_optimized_parameters(parameters: Parameters, settings: Settings) -> dict[Tensor, LearningRate]:
    """Return the learning rate of each of the `parameters` that is updated in every step under `settings`."""
    rates = settings.learning_rates
    candidates = (
        (parameters.shape_delta, rates.shape, True),
        (parameters.node_offsets_m, rates.node_offsets, True),
        (parameters.offsets, rates.offsets, settings.free_splats),
        (parameters.quats_wxyz, rates.quats, settings.free_splats),
        (parameters.log_scales, rates.log_scales, True),
        (parameters.opacity_logits, rates.opacity_logits, True),
        (parameters.colors, rates.colors, settings.free_splats),
        (parameters.normals, rates.normals, settings.shading or settings.maps),
        (parameters.sh_coefficients, rates.sh_coefficients, settings.sh_degree > 0),
        (parameters.light, rates.light, settings.shading),
        (parameters.pose_basis, rates.pose_basis, settings.cloth),
        (parameters.time_basis, rates.time_basis, bool(settings.time_occlusion)),
    )
    return {parameter: learning_rate for parameter, learning_rate, is_enabled in candidates if is_enabled}


def _estimate_meters_per_px(poses: Pose, views: Sequence[TrainingView]) -> float:
    """Return the median size of a pixel at the depth of the pelvis."""
    return median(
        float(view.camera.compute_depths(pelvis) / view.camera.intrinsic[0, 0])
        for view, pelvis in zip(views, poses.pelvis, strict=True)
    )


def _group_views_by_frame(views: Sequence[TrainingView]) -> tuple[list[int], list[int]]:
    """Return the pose index of each of `views`, and the first view index of each pose.

    Views of the same frame, from different cameras, share a pose. A view without a `frame_index` has its own.
    """
    pose_indices = []
    first_view_indices: list[int] = []
    pose_index_by_frame: dict[int, int] = {}
    for view_index, view in enumerate(views):
        pose_index = len(first_view_indices)
        if view.frame_index is not None:
            pose_index = pose_index_by_frame.setdefault(view.frame_index, pose_index)
        if pose_index == len(first_view_indices):
            first_view_indices.append(view_index)
        pose_indices.append(pose_index)
    return pose_indices, first_view_indices
