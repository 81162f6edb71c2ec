"""Plot where L2, SSIM and LPIPS disagree: python benchmarks/disagreement.py docs/disagreement.png"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from scipy.stats import rankdata

from splatkin import LPIPS
from splatkin.metrics import compute_ssim
from splatkin.metrics.bapps import DISTORTIONS, distort
from splatkin_dev.simulated_judgments import sample_patches

KINDS = [kind for family in DISTORTIONS.values() for kind in family]
PAIRS_PER_KIND = 100
EXAMPLE_COUNT = 5


def compute_percentiles(clean: np.ndarray, distorted: np.ndarray, metric: LPIPS) -> dict[str, np.ndarray]:
    """Return, by metric name, the percentile of each pair's distance among all pairs, as (kinds, pairs per kind)."""
    a = torch.from_numpy(clean)
    b = torch.from_numpy(distorted)
    distances_by_metric = {
        "L2": (a - b).square().mean((1, 2, 3)),
        "SSIM": -torch.stack(list(map(compute_ssim, a, b))),
        metric.label: metric(a, b),
    }
    return {
        name: (100 * rankdata(distances.numpy()) / len(distances)).reshape(len(KINDS), PAIRS_PER_KIND)
        for name, distances in distances_by_metric.items()
    }


def draw_mean_percentiles(axes: Axes, percentiles: dict[str, np.ndarray]) -> None:
    for (name, values), marker in zip(percentiles.items(), "s^o", strict=True):
        means = values.mean(1)
        axes.plot(means, KINDS, marker, label=name)
        print(name, {kind: round(mean) for kind, mean in zip(KINDS, means, strict=True)})
    axes.set(xlabel="Mean percentile of the distance, among all pairs", xlim=(0, 100), ylim=(len(KINDS) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.4, 1), frameon=False)


def draw_examples(axes: Axes, title: str, clean: np.ndarray, distorted: np.ndarray, disagreement: np.ndarray) -> None:
    """Show the kinds with the highest mean `disagreement` (kinds, pairs per kind), one pair of each."""
    kind_indices = np.argsort(-disagreement.mean(1))[:EXAMPLE_COUNT]
    columns = []
    for kind_index in kind_indices:
        # The pair at the upper quartile is a strong example without being an outlier.
        index = kind_index * PAIRS_PER_KIND + np.argsort(-disagreement[kind_index])[PAIRS_PER_KIND // 4]
        column = np.vstack([clean[index], np.ones((2, 64, 3)), distorted[index]])
        columns.append(np.pad(column, ((0, 0), (1, 1), (0, 0)), constant_values=1))
    axes.imshow(np.hstack(columns), interpolation="nearest")
    labels = [KINDS[kind_index].replace(" ", "\n") for kind_index in kind_indices]
    axes.set_xticks(33 + 66 * np.arange(EXAMPLE_COUNT), labels, size=8)
    axes.set_yticks([32, 98], ["clean", "distorted"], size=8)
    axes.set(title=title, frame_on=False)


def main(output_path: str) -> None:
    rng = np.random.default_rng(0)
    metric = LPIPS()
    clean = sample_patches(PAIRS_PER_KIND * len(KINDS), rng)
    distorted = np.array(
        [
            distort(patch, KINDS[index // PAIRS_PER_KIND], rng.uniform(0.3, 1), seed=rng)
            for index, patch in enumerate(clean)
        ]
    )
    percentiles = compute_percentiles(clean, distorted, metric)
    disagreement = percentiles[metric.label] - (percentiles["L2"] + percentiles["SSIM"]) / 2

    figure, axes = plt.subplot_mosaic("ab;ac", figsize=(11, 5), width_ratios=(4, 5), layout="constrained")
    draw_mean_percentiles(axes["a"], percentiles)
    draw_examples(axes["b"], "Farther for LPIPS than for L2 and SSIM", clean, distorted, disagreement)
    draw_examples(axes["c"], "Nearer for LPIPS", clean, distorted, -disagreement)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
