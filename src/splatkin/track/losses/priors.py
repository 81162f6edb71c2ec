"""Priors on joint rotations and their speed. Each term is a negative log likelihood."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatkin.body import JOINT_NAMES
from splatkin.body.skeleton import get_part_name

# Anatomical values for the left side, in radians about x, y and z of the T pose: mean, standard deviation and limits.
_FREE = (-3.2, 3.2)
_JOINT_STATISTICS = {
    "hip": ((0, 0, 0.03), (0.5, 0.2, 0.25), ((-2.4, 0.6), (-0.9, 1.0), (-0.5, 1.3))),
    "knee": ((0.1, 0, 0), (0.6, 0.08, 0.03), ((-0.12, 2.7), _FREE, _FREE)),
    "ankle": ((0, 0, 0), (0.25, 0.2, 0.1), ((-0.7, 1.0), _FREE, _FREE)),
    "foot": ((0, 0, 0), (0.05, 0.01, 0.01), (_FREE,) * 3),
    "spine": ((0, 0, 0), (0.1, 0.08, 0.06), (_FREE,) * 3),
    "neck": ((0, 0, 0), (0.15, 0.2, 0.1), (_FREE,) * 3),
    "head": ((0, 0, 0), (0.2, 0.25, 0.12), (_FREE,) * 3),
    "collar": ((0, 0, -0.2), (0.06, 0.12, 0.15), (_FREE,) * 3),
    "shoulder": ((0, -0.15, -0.8), (0.35, 0.6, 0.7), (_FREE, (-2.2, 1.0), (-1.7, 1.6))),
    "elbow": ((0, -0.3, 0), (0.3, 0.7, 0.08), (_FREE, (-2.7, 0.1), _FREE)),
    "wrist": ((0, 0, 0), (0.5, 0.2, 0.35), ((-1.6, 1.6), (-0.6, 0.6), (-1.3, 1.3))),
    "jaw": ((0, 0, 0), (0.02, 0.005, 0.005), ((0, 0.5), _FREE, _FREE)),
    "eye": ((0, 0, 0), (0.01, 0.01, 0.01), (_FREE,) * 3),
    "thumb": ((0, 0, 0), (0.15, 0.25, 0.2), (_FREE,) * 3),
    "knuckle": ((0, 0, -0.2), (0.03, 0.12, 0.35), (_FREE, _FREE, (-1.6, 0.4))),
    "finger": ((0, 0, -0.25), (0.02, 0.02, 0.3), (_FREE, _FREE, (-1.7, 0.1))),
    "pelvis": ((0, 0, 0), (1e6, 1e6, 1e6), ((-1e6, 1e6),) * 3),
}
_LIMIT_STD_RAD = 0.05
_MIN_RELATIVE_STD = 0.15  # Of a joint's rotation over the sequence, relative to its prior.


def _get_joint_statistics(joint_name: str) -> Tensor:
    """Return (4, 3): the mean, the standard deviation, and the lower and upper limit."""
    part = get_part_name(joint_name)
    kind = part.rstrip("123")
    if kind not in _JOINT_STATISTICS:
        kind = "knuckle" if part.endswith("1") else "finger"
    mean, std, limits = (torch.tensor(values, dtype=torch.float32) for values in _JOINT_STATISTICS[kind])
    mirror = torch.tensor([1, -1, -1] if joint_name.startswith("right") else [1, 1, 1])
    return torch.cat([(mean * mirror)[None], std[None], (limits.T * mirror).sort(0).values])


MEAN_ROTATIONS, ROTATION_STD, _LOWER_LIMITS, _UPPER_LIMITS = torch.stack(
    [_get_joint_statistics(name) for name in JOINT_NAMES], 1
)


@dataclass(frozen=True, eq=False)
class PoseMixture:
    """A Gaussian mixture over the body joints' rotation vectors, as in SMPLify, fitted to motion capture."""

    means: Tensor  # (K, 63)
    whiteners: Tensor  # (K, 63, 63): Cholesky factors of the precision matrices
    costs: Tensor  # (K,): the negative logarithm of each component's peak density

    def __call__(self, matrices: Tensor) -> Tensor:
        """Return the (B,) cost of (B, 22, 3, 3) `matrices` under the most likely component. The root is ignored."""
        entries = matrices[:, 1:].flatten(2)
        axes = entries[..., [7, 2, 3]] - entries[..., [5, 6, 1]]
        sines = (axes.square().sum(2, keepdim=True) + 1e-8).sqrt()
        rotvecs = axes * torch.atan2(sines, entries[..., ::4].sum(2, keepdim=True) - 1) / sines
        whitened = (rotvecs.flatten(1) - self.means[:, None]) @ self.whiteners
        return (0.5 * whitened.square().sum(2) + self.costs[:, None]).amin(0)


def compute_cauchy_loss(squared_errors: Tensor) -> Tensor:
    """Return about half of `squared_errors` near zero, growing logarithmically beyond a few standard deviations."""
    return 2 * torch.log1p(squared_errors / 4)


def clamp_to_joint_limits(rotations: Tensor) -> Tensor:
    return rotations.clamp(_LOWER_LIMITS, _UPPER_LIMITS)


def compute_pose_prior(rotations: Tensor) -> Tensor:
    """Penalize (F, J, 3) `rotations` for their distance from the mean pose and for exceeding the joint limits."""
    excess = rotations - clamp_to_joint_limits(rotations)
    return 0.5 * (
        ((rotations - MEAN_ROTATIONS) / ROTATION_STD).square().sum() + (excess / _LIMIT_STD_RAD).square().sum()
    )


def compute_variance_prior(rotations: Tensor) -> Tensor:
    """A Gaussian prior on (F, J, 3) `rotations` whose variance is fitted to each joint over the sequence.

    A nearly static joint is seen from every side as the person turns, which fixes its depth. A moving one stays free.
    """
    deviations = (rotations[:, 1:] - rotations[:, 1:].mean(0)) / ROTATION_STD[1:]
    return 0.5 * len(rotations) * torch.log(deviations.square().mean(0) + _MIN_RELATIVE_STD**2).sum()


def compute_smoothness_prior(rotations: Tensor, points_m: Tensor, times_s: Tensor) -> Tensor:
    """Penalize the angular velocity of (F, J, 3) `rotations` and the acceleration of (F, P, 3) `points_m`."""
    intervals_s = times_s.diff()[:, None, None]
    rotation_errors = (rotations[:, 1:].diff(dim=0) / (ROTATION_STD[1:] * (0.02 + 1.5 * intervals_s))).square().sum(-1)
    spans_s = (intervals_s[1:] + intervals_s[:-1]) / 2
    deviations_m = (points_m.diff(dim=0) / intervals_s).diff(dim=0) * spans_s
    rotation_loss = compute_cauchy_loss(rotation_errors).sum()
    return rotation_loss + compute_cauchy_loss((deviations_m / (0.004 + 1.5 * spans_s**2)).square().sum(-1)).sum()
