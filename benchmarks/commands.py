"""Time each command as a user runs it, including startup, on small and large inputs. Prints a Markdown table."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
import tyro

from splatkin import Avatar
from splatkin.avatar.interpolation import Interpolation
from splatkin.compute.devices import map_tensors
from splatkin_dev.timing import measure_yardstick_ms, run_splatkin

Condition = Literal["two threads", "one thread", "AVX2", "cold"]

SAMPLE_VIDEO = Path(__file__).parents[1] / "examples" / "turn.mp4"
COMMANDS = (
    "--help",
    "create videos/a.mp4 -o me.avatar --quality draft",
    "batch videos -o avatars --quality draft",
    "track videos/a.mp4 -o a.npz",
    "track videos/a.mp4 -o a.npz --online",
    "render me.avatar -o small.png --size 256",
    "render me.avatar -o a.png",
    "render me.avatar -o face.png --size 3840x2160 --view face",
    "render million.avatar -o large.png --size 3840x2160",
    "render me.avatar -o a.mp4",
    "render me.avatar -o a.gif --size 480",
    "export me.avatar -o a.ply",
    "export me.avatar -o a.html",
    "export me.avatar -o a.glb --mesh",
    "export million.avatar -o a.ply",
    "export million.avatar -o a.spz",
    "export million.avatar -o a.glb",
    "export million.avatar -o a.html",
    "evaluate me.avatar videos/a.mp4 --downscale 4",
    "compare small.png small.png",
    "compare face.png large.png",
    "inset refine 0 -o body.png",
    "inset bodies 0 -o body.png --count 1",
    "inset montage 0 1 -o body.png",
    "inset project body.png -o a.png --into body",
)
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def upsample_splats(avatar: Avatar, splat_count: int) -> Avatar:
    """Return `avatar` with `splat_count` splats: its own, repeated, shrunk and jittered to cover the same surface."""
    assert avatar.shading and avatar.correctives
    original_count = len(avatar.splats.means)
    indices = torch.arange(splat_count) % original_count
    scale_factor = (original_count / splat_count) ** 0.5
    splats, skin = map_tensors((avatar.splats, avatar.skin), lambda tensor: tensor[indices])
    noise = torch.randn(splat_count, 3, generator=torch.Generator().manual_seed(0))
    offsets = noise * splats.scales.mean(1, keepdim=True)
    shading = replace(
        avatar.shading,
        normals=avatar.shading.normals[indices],
        sh_coefficients=avatar.shading.sh_coefficients[:, indices],
        gains=avatar.shading.gains[indices],
    )
    interpolation = avatar.correctives.to_splats
    interpolation = Interpolation.from_weights(
        interpolation.nodes[indices], interpolation.weights[indices], len(interpolation.node_starts)
    )
    return replace(
        avatar,
        splats=replace(splats, means=splats.means + offsets, scales=splats.scales * scale_factor),
        skin=skin,
        shading=shading,
        correctives=replace(avatar.correctives, to_splats=interpolation),
    )


def measure_command(command: str, condition: Condition) -> tuple[float, float]:
    """Run `command` in the working directory. Return its duration in seconds and its peak memory in GB."""
    shutil.rmtree("avatars", ignore_errors=True)  # Otherwise `batch` would skip its videos.
    if "million" in command and not Path("million.avatar").exists():
        upsample_splats(Avatar.load("me.avatar"), 1_000_000).save("million.avatar")
    with tempfile.TemporaryDirectory() as empty_directory:
        environment = dict.fromkeys(_THREAD_COUNT_VARIABLES, "2" if condition == "two threads" else "1")
        if condition == "AVX2":
            environment |= _AVX2_ENVIRONMENT
        elif condition == "cold":
            environment["NUMBA_CACHE_DIR"] = empty_directory
        return run_splatkin(*command.split(), **environment)


def main(
    data_directory: Path,
    output_directory: Path,
    /,
    conditions: tuple[Condition, ...] = ("two threads",),
    only: str = "",
) -> None:
    """Time each command under each condition.

    Args:
        data_directory: The directory that contains bench/.
        output_directory: The working directory of the commands.
        conditions: cold starts with no compiled kernels, and the others need the kernels from an earlier run.
            AVX2 and cold use one thread.
        only: Time only the commands that contain this text. A full run must have created their inputs.
    """
    data_directory = data_directory.absolute()
    video_directory = output_directory / "videos"
    video_directory.mkdir(parents=True, exist_ok=True)
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(SAMPLE_VIDEO, video_directory / name)
    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    os.chdir(output_directory)
    headings = " | ".join(f"{condition}, s" for condition in conditions)
    print(f"| command | {headings} | GB |")
    for command in COMMANDS:
        if only not in command:
            continue
        durations_s, peaks_gb = zip(*(measure_command(command, condition) for condition in conditions), strict=True)
        cells = " | ".join(f"{duration_s:.3g}" for duration_s in durations_s)
        print(f"| `{command}` | {cells} | {peaks_gb[0]:.1f} |", flush=True)
    yardstick_ms = min(yardstick_ms, sum(measure_yardstick_ms(data_directory).values()))
    print(f"The yardstick took {yardstick_ms:.1f} ms.")


if __name__ == "__main__":
    tyro.cli(main)
