"""Train LPIPS on simulated judgments and score it on a held-out photograph: python benchmarks/bapps.py output_directory

The simulated observer is the published VGG LPIPS, so the `lin` regime should recover its weights.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from splatkin import LPIPS
from splatkin.pipeline.bapps import score_bapps
from splatkin_dev.simulated_judgments import PHOTOGRAPHS, sample_patches, write_simulated_set
from splatkin_dev.timing import run_splatkin

# Each regime's dataset and epoch count. On a CPU, `tune` and `scratch` are too slow for more.
RUNS = {"lin": ("large", 100), "tune": ("small", 2), "scratch": ("small", 2)}
# Each set's directory, triplet count, photographs and votes per triplet.
SETS = [
    ("large/2afc/train/simulated", 6000, PHOTOGRAPHS[1:], 2),
    ("small/2afc/train/simulated", 1000, PHOTOGRAPHS[1:], 2),
    ("large/2afc/val/simulated", 1500, PHOTOGRAPHS[:1], 5),
]


def main(output_directory: Path) -> None:
    observer = LPIPS()
    rng = np.random.default_rng(0)
    for directory_name, triplet_count, photograph_names, vote_count in SETS:
        references = sample_patches(triplet_count, rng, photograph_names)
        write_simulated_set(output_directory / directory_name, references, observer, vote_count, rng)
    validation_root = output_directory / "large"
    print(score_bapps(validation_root))
    print(score_bapps(validation_root, variant="uncalibrated"), flush=True)

    for regime, (dataset_name, epoch_count) in RUNS.items():
        weights_path = output_directory / f"{regime}.safetensors"
        options = ["-o", weights_path, "--regime", regime, "--epochs", epoch_count]
        seconds, memory_gb = run_splatkin("bapps", "train", output_directory / dataset_name, *options)
        trained = LPIPS(weights=weights_path)
        linear_weights = torch.stack([torch.cat(observer.weights.linear), torch.cat(trained.weights.linear)])
        correlation = linear_weights.corrcoef()[0, 1]
        print(score_bapps(validation_root, weights=weights_path))
        print(
            f"{seconds:.0f} s, {memory_gb:.1f} GB; correlation with the observer's weights {correlation:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
