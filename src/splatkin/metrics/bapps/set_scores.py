"""The 2AFC and JND scores of LPIPS, L2 and SSIM on sets of judgments, and their means over groups of sets."""

import math
from statistics import fmean

import torch
from torch import Tensor

from splatkin.metrics.bapps.agreement import compute_human_score, compute_jnd_score, compute_two_afc_score
from splatkin.metrics.bapps.layout import Judgments
from splatkin.metrics.lpips import LPIPS
from splatkin.metrics.pixelwise import compute_ssim
from splatkin.progress import track_progress

type ScoreTable = dict[str, dict[str, float]]  # By set name, then by metric name.

_BATCH_SIZE = 25
# `bapps score --json` prints the following names as keys.
_METRIC_NAMES = ("lpips", "l2", "ssim")
_HUMAN_NAME = "people"
_ALL_SETS_NAME = "all"
# The groups of sets that the LPIPS paper reports.
_GROUPS = {"distortions": {"traditional", "cnn"}, "real algorithms": {"superres", "deblur", "color", "frameinterp"}}


def score_two_afc_sets(sets: dict[str, Judgments], metric: LPIPS, device: torch.device) -> ScoreTable:
    """Return the 2AFC scores of each metric and of a human on each of `sets`, followed by group means."""
    table = {}
    for set_name, judgments in sets.items():
        distances = _compute_set_distances(judgments, metric, device, f"2AFC: {set_name}")
        table[set_name] = {
            name: compute_two_afc_score(values[0], values[1], judgments.vote_fractions)
            for name, values in distances.items()
        }
        table[set_name][_HUMAN_NAME] = compute_human_score(judgments.vote_fractions)
    return table | _compute_group_means(table)


def score_jnd_sets(sets: dict[str, Judgments], metric: LPIPS, device: torch.device) -> ScoreTable:
    """Return the JND scores of each metric on each of `sets`, followed by group means."""
    table = {}
    for set_name, judgments in sets.items():
        distances = _compute_set_distances(judgments, metric, device, f"JND: {set_name}")
        table[set_name] = {
            name: compute_jnd_score(values[0], judgments.vote_fractions) for name, values in distances.items()
        }
    return table | _compute_group_means(table)


@torch.no_grad()
def _compute_set_distances(judgments: Judgments, metric: LPIPS, device: torch.device, label: str) -> dict[str, Tensor]:
    """Return, by metric name, the distances (1 or 2, N) from the first patch of each judgment to its other patches."""
    batch_distances = []
    batch_count = math.ceil(len(judgments) / _BATCH_SIZE)
    for batch in track_progress(judgments.iter_batches(_BATCH_SIZE), label, batch_count):
        references, *candidates = batch.to(device)
        target = metric.target(references)
        distances = [_stack_distances(patches, references, metric(patches, target)) for patches in candidates]
        batch_distances.append(torch.stack(distances, 1).cpu())
    return dict(zip(_METRIC_NAMES, torch.cat(batch_distances, 2), strict=True))


def _stack_distances(patches: Tensor, references: Tensor, lpips_distances: Tensor) -> Tensor:
    """Return the distances (3, B) between `patches` and `references` (B, H, W, 3), in the order of `_METRIC_NAMES`."""
    l2_distances = (patches - references).square().mean((1, 2, 3))
    ssim_distances = 1 - torch.stack(list(map(compute_ssim, patches, references)))
    return torch.stack([lpips_distances, l2_distances, ssim_distances])


def _compute_group_means(table: ScoreTable) -> ScoreTable:
    """Return a row "(GROUP)" for each group that is a proper subset of the sets, and "(all)" if there are several."""
    groups = {name: members for name, members in _GROUPS.items() if members < table.keys()}
    if len(table) > 1:
        groups[_ALL_SETS_NAME] = set(table)
    means = {}
    for group_name, members in groups.items():
        metric_names = table[min(members)]
        means[f"({group_name})"] = {name: fmean(table[member][name] for member in members) for name in metric_names}
    return means
