"""Time `rasterize` against the yardstick and Mitsuba, on both cases of the workload."""

import json
from pathlib import Path

import numpy as np
import torch
import tyro

from splatkin import Camera, Rendering, rasterize
from splatkin_dev.timing import import_bench_module, measure_best_ms, measure_yardstick_ms


def measure_rasterize_ms(scene: dict[str, np.ndarray], run_count: int = 30) -> tuple[float, float]:
    """Return the best times on `scene` of the forward pass, and of the forward and backward passes together."""
    keys = ("means", "quats", "scales", "opacities", "colors")
    tensors = [torch.tensor(scene[key], requires_grad=True) for key in keys]
    camera = Camera(scene["K"], scene["viewmat"], scene["width"], scene["height"])
    d_color = torch.tensor(scene["target"]).sub(0.5).sign()

    def run_forward() -> Rendering:
        return rasterize(*tensors, camera)

    def run_with_backward() -> None:
        torch.autograd.grad(run_forward().color, tensors, d_color)

    return measure_best_ms(run_forward, run_count), measure_best_ms(run_with_backward, run_count)


def main(data_directory: Path, /, peer: bool = True) -> None:
    """Args:
    data_directory: The directory that contains bench/ and data/.
    peer: Also time Mitsuba.
    """
    workload = import_bench_module(data_directory, "workload")
    for case, size in workload.CASES.items():
        scene = workload.make(*size)
        stages_ms = measure_yardstick_ms(data_directory, case)
        yardstick_forward_ms = stages_ms["sort+bin"] + stages_ms["forward"]
        yardstick_total_ms = sum(stages_ms.values())
        times_ms = {"yardstick": (yardstick_forward_ms, yardstick_total_ms), "splatkin": measure_rasterize_ms(scene)}
        if peer:
            from splatkin_dev.mitsuba_peer import make_mitsuba_calls

            times_ms["mitsuba"] = tuple(measure_best_ms(call, run_count=3) for call in make_mitsuba_calls(scene))
        for program, (forward_ms, total_ms) in times_ms.items():
            row = {
                "case": case,
                "program": program,
                "forward_ms": round(forward_ms, 2),
                "forward_ratio": round(forward_ms / yardstick_forward_ms, 2),
                "with_backward_ms": round(total_ms, 2),
                "with_backward_ratio": round(total_ms / yardstick_total_ms, 2),
            }
            print(json.dumps(row))


if __name__ == "__main__":
    tyro.cli(main)
