"""Agreement of a distance with human judgments: two-alternative forced choice and just noticeable difference."""

import torch
from torch import Tensor


def compute_two_afc_score(distances_p0: Tensor, distances_p1: Tensor, p1_fractions: Tensor) -> float:
    """Return the mean fraction of votes for the patch with the smaller distance to the reference. A tie scores 0.5.

    All arguments are (N,). `p1_fractions` is the fraction of votes for p1 as the closer patch.
    """
    signs = (distances_p0 - distances_p1).sign()
    return float((0.5 + signs * (p1_fractions.double() - 0.5)).mean())


def compute_human_score(p1_fractions: Tensor) -> float:
    """Return the expected 2AFC score of an observer who chooses p1 with the probabilities `p1_fractions` (N,)."""
    return float((p1_fractions.double().square() + (1 - p1_fractions.double()).square()).mean())


def compute_jnd_score(distances: Tensor, same_fractions: Tensor) -> float:
    """Return the average precision of retrieving, by ascending `distances` (N,), the pairs judged identical.

    `same_fractions` (N,) is the fraction of votes for "same".
    """
    sorted_distances, order = distances.sort()
    # Equal distances form one threshold, so that the score does not depend on the order of the files.
    retrieved_counts = sorted_distances.unique_consecutive(return_counts=True)[1].cumsum(0)
    true_positives = same_fractions[order].double().cumsum(0)[retrieved_counts - 1]
    interpolated_precision = (true_positives / retrieved_counts).flip(0).cummax(0).values.flip(0)
    increments = true_positives.diff(prepend=torch.zeros(1))
    return float((interpolated_precision * increments).sum() / true_positives[-1].clamp_min(1e-300))
