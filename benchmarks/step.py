"""Time a full training step, and posing and rendering one frame, with 50,000 splats at 540² as in the workload."""

import itertools
import json
import time
from dataclasses import replace
from pathlib import Path

import torch
import tyro

from splatkin.body import load_default_body
from splatkin.compute.devices import CPU
from splatkin.train import PRESETS
from splatkin.train.schedule import schedule_step
from splatkin.train.step import AvatarOptimizer
from splatkin_dev.synthetic_scene import make_turntable_scene
from splatkin_dev.timing import measure_best_ms, measure_yardstick_ms

SPLAT_COUNT = 50_000
SIDE_PX = 540
MEAN_RUN_COUNT = 300


def main(data_directory: Path, /) -> None:
    """Args:
    data_directory: The directory that contains bench/ and data/.
    """
    scene = make_turntable_scene(load_default_body(), SPLAT_COUNT, SIDE_PX)
    settings = replace(PRESETS["standard"], splats=SPLAT_COUNT)
    optimizer = AvatarOptimizer(scene.body, scene.body.get_mean_shape(), scene.poses, scene.views, settings, CPU)
    view_indices = itertools.cycle(range(len(scene.views)))
    # Every periodic task runs at its normal interval, with the learning rates of the middle of training.
    plans = (replace(schedule_step(settings, index), progress=0.5) for index in itertools.count())

    def run_training_step() -> None:
        index = next(view_indices)
        optimizer.step(index, scene.views[index], next(plans))

    avatar = optimizer.build_avatar()

    def render_frame() -> None:
        with torch.no_grad():
            avatar.render(scene.camera, scene.poses[0])

    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    for job, call in (("training step", run_training_step), ("pose and draw", render_frame)):
        best_ms = measure_best_ms(call)
        start = time.perf_counter()
        for _ in range(MEAN_RUN_COUNT):
            call()
        mean_ms = (time.perf_counter() - start) * 1e3 / MEAN_RUN_COUNT
        row = {
            "job": job,
            "best_ms": round(best_ms, 2),
            "mean_ms": round(mean_ms, 2),
            "yardstick_ms": round(yardstick_ms, 2),
            "best_in_yardsticks": round(best_ms / yardstick_ms, 2),
        }
        print(json.dumps(row))


if __name__ == "__main__":
    tyro.cli(main)
