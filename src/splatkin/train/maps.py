"""The loss on normal and depth maps that are supplied with a capture."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.avatar import PosedSplats
from splatkin.train.settings import LossWeights
from splatkin.train.views import TrainingView

_MIN_OPAQUE_ALPHA = 0.9
_MIN_ALPHA_DIVISOR = 0.5
_DEPTH_ROBUST_SCALE_M = 0.03  # The loss is linear in smaller depth errors, and logarithmic in larger ones.


def compute_map_loss(posed: PosedSplats, view: TrainingView, weights: LossWeights) -> Tensor:
    """Return the weighted sum of the normal and depth losses of `posed` against `view.maps`, as a mean over pixels.

    Depths are compared up to a scale and a shift, so their unit and sign do not matter.
    """
    assert posed.shading and view.maps is not None
    centers, normals = posed.transform_to_camera(view.camera, posed.shading.normals)
    depths = centers[:, 2:]
    channels = torch.cat([normals, depths - depths.detach().mean()], 1)
    geometry_splats = PosedSplats(replace(posed.splats, colors=channels), posed.skin, posed.world_from_rest)
    rendered = geometry_splats.render(view.camera, torch.zeros_like(channels[0]))
    is_opaque = (view.rgba[:, :, 3] == 255) & (rendered.alpha > _MIN_OPAQUE_ALPHA)

    target_normals = view.maps[:, :, :3].float()
    cosines = (normalize(rendered.color[:, :, :3], dim=2) * target_normals.nan_to_num()).sum(2)
    normal_loss = weights.normal * ((1 - cosines) * (is_opaque & target_normals[:, :, 0].isfinite())).mean()

    target_depths = view.maps[:, :, 3].float()
    mask = (is_opaque & target_depths.isfinite()).float()
    rendered_depths = rendered.color[:, :, 3] / rendered.alpha.clamp_min(_MIN_ALPHA_DIVISOR)
    target_depths = _subtract_masked_mean(target_depths.nan_to_num(), mask)
    rendered_depths = _subtract_masked_mean(rendered_depths, mask)
    covariance = (mask * target_depths * rendered_depths.detach()).sum()
    scale = covariance / (mask * target_depths.square()).sum().clamp_min(1e-12)
    robust_errors = torch.log1p((rendered_depths - scale * target_depths).abs() / _DEPTH_ROBUST_SCALE_M)
    return normal_loss + weights.depth * _DEPTH_ROBUST_SCALE_M * (mask * robust_errors).mean()


def _subtract_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return values - (values * mask).sum() / mask.sum().clamp_min(1)
