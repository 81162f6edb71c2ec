"""Constraints and priors on the splats.

Each prior moves the parameters directly, by a small fraction of the distance to its target. As a loss term it would
need a backward pass, and its weight would depend on the image size.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from splatkin.train.model import AvatarModel

_MIN_OPACITY_LOGIT = -3
_MAX_OPACITY_LOGIT = 5
_MAX_PENETRATION_M = 0.015  # The person's surface may lie this far inside the fitted body model.

# The fraction of the distance to its target that each prior moves a parameter, at full strength.
_COLOR_SMOOTHING = 0.15
_OFFSET_SMOOTHING = 0.2
_OPACITY_SMOOTHING = 0.1
_NORMAL_SMOOTHING = 0.2
_SH_SMOOTHING = 0.3
_NODE_SMOOTHING = 0.1
_BODY_NORMAL_ALIGNMENT = 0.01
_TANGENT_ALIGNMENT = 0.02
_PENETRATION_CORRECTION = 0.05


@torch.no_grad()
def clamp_parameters(model: AvatarModel) -> None:
    """Clamp scales, opacities and colors. Large or faint splats fit the views, but are spikes or holes in new poses."""
    model.parameters.log_scales.clamp_(*model.surface.log_scale_limits)
    model.parameters.opacity_logits.clamp_(_MIN_OPACITY_LOGIT, _MAX_OPACITY_LOGIT)
    model.parameters.colors.clamp_(0, 1)


@torch.no_grad()
def apply_priors(model: AvatarModel, strength: float, optimized: set[Tensor]) -> None:
    """Apply every prior once, scaled by `strength`. Only the parameter tensors in `optimized` are smoothed.

    Every view restores real detail, but not noise that only averages to the right pixel values.
    """
    parameters = model.parameters
    surface = model.surface
    for values, neighbors, fraction in (
        (parameters.colors, surface.neighbors, _COLOR_SMOOTHING),
        (parameters.offsets, surface.neighbors, _OFFSET_SMOOTHING),
        (parameters.opacity_logits, surface.neighbors, _OPACITY_SMOOTHING),
        (parameters.normals, surface.neighbors, _NORMAL_SMOOTHING),
        (parameters.node_offsets_m, surface.node_neighbors, _NODE_SMOOTHING),
        (parameters.pose_basis, surface.node_neighbors, _NODE_SMOOTHING),
        (parameters.time_basis, surface.node_neighbors, _NODE_SMOOTHING),
    ):
        if values in optimized:
            smooth_values(values, neighbors, strength * fraction)
    if parameters.sh_coefficients in optimized:
        for coefficients in parameters.sh_coefficients:
            smooth_values(coefficients, surface.neighbors, strength * _SH_SMOOTHING)

    normals = parameters.normals.lerp(surface.normals, strength * _BODY_NORMAL_ALIGNMENT)
    parameters.normals.copy_(normalize(normals, dim=1))
    _align_to_normals(parameters.quats_wxyz, parameters.normals, strength * _TANGENT_ALIGNMENT)

    # Only inward offsets are corrected: hair, shoes and loose clothing may lie at any distance outside the body.
    node_normals = model.initial_correctives.nodes.normals
    heights_m = (parameters.node_offsets_m * node_normals).sum(1, keepdim=True)
    excess_penetration_m = (-_MAX_PENETRATION_M - heights_m).relu()
    parameters.node_offsets_m.addcmul_(node_normals, excess_penetration_m, value=_PENETRATION_CORRECTION)


def smooth_values(values: Tensor, neighbors: Tensor, fraction: float) -> None:
    """Move each point's `values` by `fraction` toward the mean over its `neighbors` (N, K), in place."""
    rows = values.view(len(neighbors), -1)
    rows.lerp_(embedding_bag(neighbors, rows, mode="mean"), fraction)


def _align_to_normals(quats_wxyz: Tensor, normals: Tensor, fraction: float) -> None:
    """Rotate each splat's thin (z) axis by `fraction` toward its normal, in place, without rotating about that axis."""
    # Transposed, because arithmetic over a last axis of length 3 or 4 is slow.
    w, x, y, z = quats_wxyz.T.contiguous()
    nx, ny, nz = normals.T.contiguous()
    ww, xx, yy, zz = w * w, x * x, y * y, z * z
    # The normal in the splat's frame, times the squared norm of the quaternion.
    local_x = nx * (ww + xx - yy - zz) + 2 * (ny * (x * y + w * z) + nz * (x * z - w * y))
    local_y = ny * (ww - xx + yy - zz) + 2 * (nx * (x * y - w * z) + nz * (y * z + w * x))
    local_z = nz * (ww - xx - yy + zz) + 2 * (nx * (x * z + w * y) + ny * (y * z - w * x))
    # Multiply by the small rotation (1, u, v, 0).
    half_angle_scale = local_z.sign() * (fraction / 2) / (ww + xx + yy + zz)
    u = -local_y * half_angle_scale
    v = local_x * half_angle_scale
    quats_wxyz.add_(torch.stack([-x * u - y * v, w * u - z * v, w * v + z * u, x * v - y * u], 1))
