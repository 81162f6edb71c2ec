"""Timing helpers for the benchmarks.

The yardstick is a fixed reference rasterizer in the benchmark data. Ratios to it are comparable between machines.
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from types import ModuleType

import psutil

_YARDSTICK_RUN_COUNT = 4
_MEMORY_POLL_INTERVAL_S = 0.1


def import_bench_module(data_directory: Path, name: str) -> ModuleType:
    """Import the script `name` from `data_directory`/bench."""
    sys.path.insert(0, str(data_directory / "bench"))
    return importlib.import_module(name)


def measure_yardstick_ms(data_directory: Path, case: str = "small") -> dict[str, float]:
    """Return the times of the yardstick's three stages on `case`. Their sum on "small" is the unit of one yardstick."""
    workload = import_bench_module(data_directory, "workload")
    yardstick = import_bench_module(data_directory, "yardstick")
    # Take the minimum, so that a transient slowdown of the yardstick does not improve the reported ratios.
    runs = [yardstick.measure(workload.make(*workload.CASES[case]))[0] for _ in range(_YARDSTICK_RUN_COUNT)]
    return {stage: min(run[stage] for run in runs) for stage in runs[0]}


def measure_best_ms(call: Callable[[], object], run_count: int = 30) -> float:
    """Return the minimum time of `run_count` calls after one warm-up call, which is also the yardstick's method."""
    call()
    durations_s = []
    for _ in range(run_count):
        start = time.perf_counter()
        call()
        durations_s.append(time.perf_counter() - start)
    return min(durations_s) * 1e3


def run_splatkin(*arguments: object, **environment: str) -> tuple[float, float]:
    """Run the CLI in a subprocess. Return its wall time in seconds, and its peak memory in GB, children included."""
    command = [sys.executable, "-m", "splatkin", *map(str, arguments)]
    peak_bytes = 0

    def track_peak_memory() -> None:
        nonlocal peak_bytes
        while process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(_MEMORY_POLL_INTERVAL_S)

    start = time.perf_counter()
    process = psutil.Popen(command, stdout=sys.stderr, env=os.environ | environment)
    Thread(target=track_peak_memory, daemon=True).start()
    process.communicate()
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed with exit status {process.returncode}")
    return time.perf_counter() - start, peak_bytes / 1e9
