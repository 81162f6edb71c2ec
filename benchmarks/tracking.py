"""Time `splatkin track` on the real walk and score it with bench/joints.py. Also write overlays of other clips."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tyro

from splatkin import LiveTracker
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.option_types import Adaptation
from splatkin_dev.timing import measure_yardstick_ms, run_splatkin

LIVE_ADAPTATIONS: tuple[Adaptation, ...] = ("none", "boa", "dynaboa")
TRACK_OPTIONS = ("--online --adapt none", "--online", "--online --adapt dynaboa", "--adapt none", "")
CLIP_NAMES = ("tennis", "dress", "taichi-portrait", "two-people-handheld")
MAX_STATIONARY_MM_PER_S = 100


def measure_live_frame_ms(video_path: Path, adaptation: Adaptation) -> float:
    """Return the mean time per frame of `LiveTracker`, including decoding and detection but not its construction."""
    stream = open_capture(video_path).primary
    tracker = LiveTracker(adapt=adaptation)
    start_time = time.perf_counter()
    for frame in stream.read(range(len(stream))):
        tracker.step(frame.image, stream.times_s[frame.index])
    return 1e3 * (time.perf_counter() - start_time) / len(stream)


def measure_foot_sliding_mm_per_s(motion_path: Path, ground_truth_path: Path) -> float:
    """Return the median speed of the tracked ankles while the ground-truth ankles are stationary."""
    motion = np.load(motion_path)
    ground_truth = np.load(ground_truth_path)

    def compute_speeds(positions_mm: np.ndarray) -> np.ndarray:
        return float(motion["mocap_frame_rate"]) * np.linalg.norm(np.diff(positions_mm, axis=0), axis=2)

    tracked_speeds = compute_speeds(1000 * motion["joints_camera"][:, [JOINT["left_ankle"], JOINT["right_ankle"]]])
    ankle_columns = [list(ground_truth["joint_names"]).index(name) for name in ("l_ankle", "r_ankle")]
    ground_truth_speeds = compute_speeds(ground_truth["joints_camera_mm"][:, ankle_columns])
    return float(np.median(tracked_speeds[ground_truth_speeds < MAX_STATIONARY_MM_PER_S]))


def main(data_directory: Path, output_directory: Path, /, clip_names: tuple[str, ...] = CLIP_NAMES) -> None:
    """Run the tracking benchmark.

    Args:
        data_directory: The directory that contains bench/ and data/.
        output_directory: The directory for the motions and overlays.
        clip_names: The videos in data/clips to write overlays of.
    """
    walk_path = data_directory / "data/walk-3d/walk.mp4"
    ground_truth_path = data_directory / "data/walk-3d/truth.npz"
    camera_path = output_directory / "camera.npz"
    motion_path = output_directory / "walk.npz"
    output_directory.mkdir(parents=True, exist_ok=True)
    np.savez(camera_path, intrinsic=np.load(ground_truth_path)["intrinsic"])

    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    for adaptation in LIVE_ADAPTATIONS:
        frame_ms = measure_live_frame_ms(walk_path, adaptation)
        relative_time = f"{frame_ms / yardstick_ms:.1f} yardsticks of {yardstick_ms:.1f} ms"
        print(f"{adaptation}: {frame_ms:.1f} ms per frame, {relative_time}", flush=True)

    for options in TRACK_OPTIONS:
        duration_s, peak_gb = run_splatkin(
            "track", walk_path, "-o", motion_path, "--camera", camera_path, *options.split()
        )
        row = {"options": options, "seconds": round(duration_s), "peak_gb": round(peak_gb, 1)}
        script_path = data_directory / "bench/joints.py"
        row |= json.loads(subprocess.check_output([sys.executable, script_path, motion_path, ground_truth_path]))
        row["sliding_mm_per_s"] = round(measure_foot_sliding_mm_per_s(motion_path, ground_truth_path))
        print(json.dumps(row), flush=True)

    for name in clip_names:
        video_path = data_directory / f"data/clips/{name}.mp4"
        overlay_path = output_directory / f"{name}.mp4"
        run_splatkin("track", video_path, "-o", output_directory / f"{name}.npz", "--overlay", overlay_path)


if __name__ == "__main__":
    tyro.cli(main)
