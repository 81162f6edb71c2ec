"""Time `rasterize` on scenes that it was not tuned for: extreme splat counts, image sizes and splat shapes."""

import json
from pathlib import Path

import numpy as np
import tyro
from rasterize import measure_rasterize_ms

from splatkin_dev.timing import import_bench_module, measure_yardstick_ms


def main(data_directory: Path, /, runs: int = 5) -> None:
    """Args:
    data_directory: The directory that contains bench/.
    runs: Each time is the minimum over this many runs.
    """
    workload = import_bench_module(data_directory, "workload")
    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    baseline = workload.make(50_000, 1080)
    zoomed_intrinsic = baseline["K"].copy()
    zoomed_intrinsic[:2, :2] *= 8
    elongated_scales = baseline["scales"].max(1, keepdims=True) * np.float32([20, 0.05, 0.05])
    cases = {
        "10,000 at 256²": workload.make(10_000, 256),
        "50,000 at 1080²": baseline,
        "10,000 at 2880² (4K)": workload.make(10_000, 2880),
        "1,000,000 at 256²": workload.make(1_000_000, 256),
        "1,000,000 at 2880²": workload.make(1_000_000, 2880),
        "close-up, 8 times": baseline | {"K": zoomed_intrinsic},
        "splats 10 times larger": baseline | {"scales": 10 * baseline["scales"]},
        "needles, 400 to 1": baseline | {"scales": elongated_scales},
    }
    for case, scene in cases.items():
        forward_ms, total_ms = measure_rasterize_ms(scene, runs)
        row = {
            "case": case,
            "forward_ms": round(forward_ms, 1),
            "with_backward_ms": round(total_ms, 1),
            "yardsticks": round(total_ms / yardstick_ms, 1),
        }
        print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
