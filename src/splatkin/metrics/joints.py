"""Mean per-joint position error (MPJPE), with root alignment or Procrustes alignment."""

import numpy as np
import roma
import torch

from splatkin.arrays import Array


def compute_mpjpe(predicted: Array, ground_truth: Array, root_joints: list[int]) -> Array:
    """Return the error (F,) between joints (F, J, 3), after aligning the mean of `root_joints` in each frame."""
    errors = predicted - ground_truth
    return np.linalg.norm(errors - errors[:, root_joints].mean(1, keepdims=True), axis=2).mean(1)


def compute_pa_mpjpe(predicted: Array, ground_truth: Array) -> Array:
    """Return the error (F,) between joints (F, J, 3), after aligning each frame of `predicted` to `ground_truth`.

    The alignment is the least-squares similarity transform: scale, rotation and translation, without reflection.
    """
    source = torch.tensor(predicted, dtype=torch.float64)
    target = torch.tensor(ground_truth, dtype=torch.float64)
    rotations, translations, scales = roma.rigid_points_registration(source, target, compute_scaling=True)
    aligned = scales[:, None, None] * source @ rotations.mT + translations[:, None]
    return (aligned - target).norm(dim=2).mean(1).numpy()
