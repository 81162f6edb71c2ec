"""InsetGAN's tasks on the demonstration generators: border error, drift, diversity and Fréchet distance."""

import json
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.linalg import sqrtm
from torch import Tensor

from splatkin import LPIPS, InsetGAN
from splatkin.inset import Composite, compute_border_error
from splatkin.inset.losses import Term, compute_masked_loss
from splatkin.inset.regions import resize_image
from splatkin.inset.tasks import TaskInput, TaskResult
from splatkin.io.images import list_frames, read_image
from splatkin_dev.timing import measure_yardstick_ms

FACE_SEED_OFFSET = 1000  # The same seed gives the same person in both generators, which would make the task trivial.
BODIES_PER_FACE = 4
FEATURE_LAYER_INDEX = 1  # VGG's relu2_2.
REFERENCE_IMAGE_COUNT = 200
HEAD_WINDOW = (slice(0, 64), slice(32, 96))


def run_task(gan: InsetGAN, task: str, pair_index: int) -> TaskResult:
    body = gan.load_input("body", pair_index, is_preserved=task != "bodies")
    if task == "refine":
        face = TaskInput.from_mean_latent(gan.generators["face"], "face")
    else:
        face_index = pair_index // BODIES_PER_FACE if task == "bodies" else pair_index
        face = gan.load_input("face", FACE_SEED_OFFSET + face_index)
    return gan.fit_parts(body, {"face": face})


def measure_border_error(composite: Composite) -> float:
    return compute_border_error(composite.canvas.image, composite.insets[0].image, composite.regions[0])


def measure_drift(result: TaskResult, metric: LPIPS) -> dict[str, float]:
    """Return the L1 and LPIPS change of the body outside the box, and of the face inside its outline."""
    region = result.after.regions[0]
    face_before = region.resize_to_window(result.before.insets[0].image)
    face_after = region.resize_to_window(result.after.insets[0].image)
    comparisons = {
        "body": (result.before.canvas.image, result.after.canvas.image, ~region.mask),
        "face": (face_before, face_after, region.interior_mask),
    }
    return {
        f"{part}_{term_name}": float(compute_masked_loss(before, after, mask, term, metric))
        for part, (before, after, mask) in comparisons.items()
        for term_name, term in (("l1", Term(l1=1)), ("lpips", Term(lpips=1)))
    }


def summarize_results(results: list[TaskResult], metric: LPIPS) -> dict[str, float]:
    errors_before = np.array([measure_border_error(result.before) for result in results])
    errors_after = np.array([measure_border_error(result.after) for result in results])
    summary = {
        "pasted": errors_before.mean(),
        "optimised": errors_after.mean(),
        "ratio": errors_after.mean() / errors_before.mean(),
        "worst_ratio": (errors_after / errors_before).max(),
    }
    drifts = [measure_drift(result, metric) for result in results]
    return summary | {key: np.mean([drift[key] for drift in drifts]) for key in drifts[0]}


def measure_diversity(images: list[Tensor], metric: LPIPS) -> float:
    """Return the mean LPIPS between bodies for the same face, which are consecutive in `images`."""
    downscaled = [resize_image(image, 64, 128).clamp(0, 1) for image in images]
    groups = [downscaled[start : start + BODIES_PER_FACE] for start in range(0, len(images), BODIES_PER_FACE)]
    return np.mean([metric(*pair) for group in groups for pair in combinations(group, 2)])


def fit_feature_gaussian(images: list[Tensor], metric: LPIPS) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of the features at every position, as in single-image FID."""
    features = torch.cat(
        [metric.extract_features(image[None].clamp(0, 1))[FEATURE_LAYER_INDEX].flatten(0, 2) for image in images]
    )
    return features.mean(0).numpy(), features.T.cov().double().numpy()


def compute_frechet_distance(images_a: list[Tensor], images_b: list[Tensor], metric: LPIPS) -> float:
    """Few images suffice, because every position of an image is a sample."""
    mean_a, covariance_a = fit_feature_gaussian(images_a, metric)
    mean_b, covariance_b = fit_feature_gaussian(images_b, metric)
    covariance_term = np.trace(covariance_a + covariance_b - 2 * sqrtm(covariance_a @ covariance_b).real)
    return float(np.square(mean_a - mean_b).sum() + covariance_term)


def report_frechet_distances(
    images_by_stage: dict[str, list[Tensor]], portrait_directory: Path, pair_count: int, metric: LPIPS
) -> None:
    """Print the distance from each stage to the training images, and from other training images as a baseline."""
    paths = list_frames(portrait_directory / "body")[: REFERENCE_IMAGE_COUNT + pair_count]
    training_images = [torch.from_numpy(read_image(path)) for path in paths]
    reference_heads = [image[HEAD_WINDOW] for image in training_images[:REFERENCE_IMAGE_COUNT]]
    for stage, images in (images_by_stage | {"of other renders": training_images[REFERENCE_IMAGE_COUNT:]}).items():
        distances = {
            "whole": compute_frechet_distance(images, training_images[:pair_count], metric),
            "head": compute_frechet_distance([image[HEAD_WINDOW] for image in images], reference_heads, metric),
        }
        print_row(f"distance {stage}", distances)


def print_row(task: str, row: dict[str, float]) -> None:
    print(json.dumps({"task": task} | {key: round(float(value), 4) for key, value in row.items()}), flush=True)


@torch.no_grad()
def main(data_directory: Path, portrait_directory: Path, /, pair_count: int = 20) -> None:
    """Score each task on random pairs of a body and a face.

    Args:
        data_directory: The directory that contains bench/.
        portrait_directory: The output of recipes/portraits.py.
        pair_count: The number of pairs per task.
    """
    gan = InsetGAN(device="cpu")
    metric = LPIPS()
    yardstick_s = sum(measure_yardstick_ms(data_directory).values()) / 1e3
    for task in ("refine", "montage", "bodies"):
        start_time = time.perf_counter()
        results = [run_task(gan, task, pair_index) for pair_index in range(pair_count)]
        duration_s = (time.perf_counter() - start_time) / pair_count
        timing = {"seconds": duration_s, "yardsticks": duration_s / yardstick_s}
        print_row(task, summarize_results(results, metric) | timing)
        images_by_stage = {
            "before": [result.before.canvas.image for result in results],
            "after": [result.after.render_image() for result in results],
        }
        if task == "refine":
            report_frechet_distances(images_by_stage, portrait_directory, pair_count, metric)
        elif task == "bodies":
            for stage, images in images_by_stage.items():
                print_row(f"variety {stage}", {"lpips": measure_diversity(images, metric)})


if __name__ == "__main__":
    tyro.cli(main)
