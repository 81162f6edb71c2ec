"""Fit poses, or a retarget, to images while the avatar stays fixed."""

from collections.abc import Sequence

import torch
from torch.nn.functional import mse_loss

from splatkin.avatar import Avatar, Retarget
from splatkin.body import Pose
from splatkin.body.skeleton import compute_pose_delta
from splatkin.train.pose_parameters import PoseParameters, sample_proxy_points
from splatkin.train.settings import RetargetConfig
from splatkin.train.view_loss import compute_view_loss
from splatkin.train.views import TrainingView

_FIT_STEP_COUNT = 130
_FIT_LEARNING_RATE = 0.03
_FIT_DECAY_POWER = 1.5  # Of the polynomial decay of the learning rate.
_FIT_MOMENTUM = 0.8
_FIT_WEIGHT_DECAY = 5e-4
_FIT_ROBUST_STEP_FRACTION = 0.3
_FIT_MSE_WEIGHT = 8
_RETARGET_ADAM_EPSILON = 1e-4
_DEFAULT_RETARGET_CONFIG = RetargetConfig()


def fit_pose(
    avatar: Avatar, initial_pose: Pose, views: Sequence[TrainingView], step_count: int = _FIT_STEP_COUNT
) -> Pose:
    """Refine `initial_pose` so that `avatar` matches the `views` of one frame.

    Only the joint rotations, the pelvis position and the expression change. The first steps use training's robust
    image loss for coarse alignment, and the rest minimize the squared error over a white background.
    """
    parameters = PoseParameters(
        Pose.stack([initial_pose]),
        [views[0].camera],
        avatar.skeleton,
        sample_proxy_points(avatar.splats.means, avatar.skin),
        expression_count=0 if avatar.expression_basis is None else avatar.expression_basis.shape[2],
        momentum=_FIT_MOMENTUM,
        weight_decay=_FIT_WEIGHT_DECAY,
    )
    white = torch.ones(3, device=initial_pose.pelvis.device)
    targets = [view.composite_over(white) for view in views]
    for step_index in range(step_count):
        posed = avatar.pose(parameters.compute_pose(0))
        if step_index < _FIT_ROBUST_STEP_FRACTION * step_count:
            losses = [compute_view_loss(posed, view, step_index) for view in views]
        else:
            losses = [
                _FIT_MSE_WEIGHT * mse_loss(posed.render(view.camera, white).color, target)
                for view, target in zip(views, targets, strict=True)
            ]
        torch.stack(losses).mean().backward()
        parameters.step(0, _FIT_LEARNING_RATE * (1 - step_index / step_count) ** _FIT_DECAY_POWER)
    with torch.no_grad():
        return parameters.compute_pose(0)


def fit_retarget(
    avatar: Avatar,
    source: str,
    source_poses: Pose,
    refined_poses: Pose,
    views: list[TrainingView],
    config: RetargetConfig = _DEFAULT_RETARGET_CONFIG,
) -> Retarget:
    """Return the constant correction with which `source_poses`, of the body model `source`, best match `views`.

    It starts from the median difference to `refined_poses`, the result of training. Both have one pose per view.
    """
    deltas = compute_pose_delta(source_poses, refined_poses)
    rotations = deltas.rotations.median(0).values
    world_translation = deltas.pelvis.median(0).values
    pelvis_m = torch.stack([world_translation, 0 * world_translation])
    retarget = Retarget(source, rotations.requires_grad_(), pelvis_m.requires_grad_())
    optimizer = torch.optim.Adam([rotations, pelvis_m], eps=_RETARGET_ADAM_EPSILON, fused=True)
    generator = torch.Generator().manual_seed(0)
    view_indices = torch.randint(len(views), (config.step_count,), generator=generator).tolist()
    for step_index, view_index in enumerate(view_indices):
        optimizer.param_groups[0]["lr"] = config.learning_rate * (1 - step_index / config.step_count)
        optimizer.zero_grad()
        posed = avatar.pose(retarget.apply(source_poses[view_index]))
        compute_view_loss(posed, views[view_index], step_index).backward()
        optimizer.step()
    return Retarget(source, rotations.detach(), pelvis_m.detach())
