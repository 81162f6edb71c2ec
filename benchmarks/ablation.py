"""Train with one component changed at a time, at a fixed splat count and step count, and score held-out frames.

Each run has its own process and one core. Test poses are fitted, and scores are computed, at full resolution.
The last column is the PSNR that is lost to the file's quantization.
"""

import multiprocessing
import os
import resource
import time
from dataclasses import replace
from pathlib import Path

import torch
import tyro

from splatkin import LPIPS, Avatar
from splatkin.body import load_default_body
from splatkin.compute.devices import CPU
from splatkin.metrics.scores import Scores
from splatkin.train import PRESETS, TrainingView, fit_avatar, fit_pose
from splatkin_dev.tracked_views import build_tracked_views

BASELINE = replace(PRESETS["standard"], splats=30_000, steps=1500, maps=True)
VARIANTS = {
    "standard": BASELINE,
    "uniform seeding": replace(BASELINE, by_region=False),
    "no close-ups": replace(BASELINE, close_ups=False),
    "neither": replace(BASELINE, by_region=False, close_ups=False),
    "no hash field": replace(BASELINE, field=None),
    "no priors": replace(BASELINE, priors=False),
    "no supplied maps": replace(BASELINE, maps=False),
    "fixed skin weights": replace(BASELINE, learn_skin=False),
    "no SH": replace(BASELINE, sh_degree=0),
    "no shading": replace(BASELINE, shading=False),
    "no cloth": replace(BASELINE, cloth=False),
    "no expressions": replace(BASELINE, expressions=False),
    "time-varying occlusion": replace(BASELINE, time_occlusion=not BASELINE.time_occlusion),
    "LPIPS loss": replace(BASELINE, perceptual=0.1),
    "paper": replace(PRESETS["paper"], splats=BASELINE.splats, steps=BASELINE.steps),
}
TEST_FRAME_COUNT = 4
FINE_POSE_STEP_COUNT = 40
DATASETS_FILE = "datasets.pt"
WHITE = torch.ones(3)


def split_close_ups(view: TrainingView) -> tuple[tuple[TrainingView, ...], tuple[TrainingView, ...]]:
    """Return the close-ups of the face (at most one) and of the hands (at most two).

    `view.close_ups` lists the same face object twice, and then the hands. Any of the three crops may be missing.
    """
    close_ups = view.close_ups
    has_face = len(close_ups) >= 2 and close_ups[0] is close_ups[1]
    return (close_ups[:1], close_ups[2:]) if has_face else ((), close_ups)


def format_mean_scores(scores: list[Scores]) -> str:
    if not scores:
        return "n/a"
    mean = Scores.average(scores)
    return f"{mean.psnr:.2f} / {mean.ssim:.3f} / {mean.lpips:.3f}"


def run_variant(name: str, output_directory: Path) -> str:
    """Train and score `VARIANTS[name]` on the data sets in `output_directory`. Return its Markdown table row."""
    training_set, test_set = torch.load(output_directory / DATASETS_FILE, weights_only=False)
    body = load_default_body()
    avatar_path = output_directory / f"{name}.avatar"
    start_time = time.process_time()
    unquantized = fit_avatar(body, training_set.shape, training_set.poses, training_set.views, VARIANTS[name], CPU)
    unquantized.save(avatar_path)
    duration_s = time.process_time() - start_time
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    avatar = Avatar.load(avatar_path)
    metric = LPIPS()
    scores: dict[str, list[Scores]] = {"whole": [], "face": [], "hands": []}
    quantization_loss_db = 0.0
    for index, view in enumerate(test_set.views):
        pose = fit_pose(avatar, test_set.poses[index], [view.to_coarse()])
        pose = fit_pose(avatar, pose, [view], step_count=FINE_POSE_STEP_COUNT)
        face_views, hand_views = split_close_ups(view)
        for region, region_views in (("whole", (view,)), ("face", face_views), ("hands", hand_views)):
            for region_view in region_views:
                rendered = avatar.render(region_view.camera, pose).color
                scores[region].append(Scores.from_images(rendered, region_view.composite_over(WHITE), metric))
        rendered = unquantized.render(view.camera, pose).color
        unquantized_psnr = Scores.from_images(rendered, view.composite_over(WHITE), None).psnr
        quantization_loss_db += (unquantized_psnr - scores["whole"][-1].psnr) / len(test_set.views)
    cells = " | ".join(map(format_mean_scores, scores.values()))
    return f"| {name} | {cells} | {duration_s:.0f} | {peak_gb:.1f} | {quantization_loss_db:.3f} |"


def main(
    split_directory: Path, output_directory: Path, /, variants: tuple[str, ...] = tuple(VARIANTS), worker_count: int = 2
) -> None:
    """Print one table row for each variant.

    Args:
        split_directory: The directory that contains train/ and test/.
        output_directory: The directory for the avatars.
        variants: The names of the variants to run.
        worker_count: The number of concurrent runs.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    # All variants share one tracking result.
    splits = (("train", BASELINE.views), ("test", TEST_FRAME_COUNT))
    datasets = [build_tracked_views(split_directory / name, frame_count, BASELINE) for name, frame_count in splits]
    torch.save(datasets, output_directory / DATASETS_FILE)
    del datasets  # Each worker loads its own copy.
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    with multiprocessing.get_context("spawn").Pool(worker_count, maxtasksperchild=1) as pool:
        results = [pool.apply_async(run_variant, (name, output_directory)) for name in variants]
        for result in results:
            print(result.get(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
