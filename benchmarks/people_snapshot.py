"""Train on each PeopleSnapshot subject, and score the held-out frames with the protocol's own script."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import tyro

from splatkin import LPIPS, Avatar
from splatkin.body import JOINT, Skeleton
from splatkin.capture import open_capture
from splatkin.io.images import read_image
from splatkin_dev.lpips_peer import make_alexnet_available
from splatkin_dev.timing import import_bench_module, measure_yardstick_ms, run_splatkin

SUBJECTS = ("male-3-casual", "male-4-casual", "female-3-casual", "female-4-casual")
LIMB_JOINTS = [JOINT[f"{side}_{part}"] for side in ("left", "right") for part in ("elbow", "wrist", "knee", "ankle")]
EVALUATE_OPTIONS = ("--downscale", "2", "--net", "alex", "--variant", "unscaled")


def run_protocol(data_directory: Path, *arguments: str | Path) -> str:
    """Run the protocol's script with `arguments`, and return its standard output."""
    return subprocess.check_output([sys.executable, data_directory / "bench/snapshot.py", *arguments], text=True)


def measure_limbs_in_mask(split_directory: Path, skeleton: Skeleton) -> float:
    """Return the fraction of limb joints inside the mask, with the given SMPL poses applied to `skeleton` unchanged."""
    stream = open_capture(split_directory).primary
    assert stream.motion and stream.camera
    joints = skeleton.posed_joints(stream.motion.poses)[:, LIMB_JOINTS]
    joints_px = stream.camera.project(joints).long().clamp(max=torch.tensor([stream.width, stream.height]) - 1)
    is_inside = []
    for frame in stream.read(range(len(stream))):
        assert frame.mask is not None
        columns, rows = joints_px[frame.index].T.numpy()
        is_inside.append(frame.mask[rows, columns] > 0)
    return float(np.mean(is_inside))


def measure_paper_lpips(data_directory: Path, split_directory: Path, render_directory: Path) -> float:
    """Return the mean LPIPS as in the papers, with AlexNet on unscaled input, against the protocol's targets."""
    protocol = import_bench_module(data_directory, "snapshot")
    metric = LPIPS("alex", "unscaled")
    distances = []
    for path in sorted((split_directory / "images").iterdir()):
        rendered = read_image(render_directory / path.name)
        target = protocol.target(path)[:, :, ::-1].astype(np.float32)
        distances.append(metric(torch.from_numpy(rendered), torch.from_numpy(target)))
    return float(np.mean(distances))


def measure_subject(
    data_directory: Path, output_directory: Path, subject: str, quality: str, bare: bool
) -> dict[str, float]:
    """Create the avatar of `subject`, and score it with fitted poses and, unless `bare`, with the given poses."""
    subject_directory = output_directory / subject
    test_directory = subject_directory / "test"
    run_name = f"{quality}-bare" if bare else quality
    input_subdirectory = "images" if bare else ""
    yardstick_s = sum(measure_yardstick_ms(data_directory).values()) / 1e3
    if not test_directory.exists():
        run_protocol(data_directory, "prepare", data_directory / "data/people-snapshot" / subject, subject_directory)

    avatar_path = subject_directory / f"{run_name}.avatar"
    training_input = subject_directory / "train" / input_subdirectory
    duration_s, peak_gb = run_splatkin("create", training_input, "-o", avatar_path, "--quality", quality)
    row = {
        "seconds": duration_s,
        "yardsticks": duration_s / yardstick_s,
        "peak_gb": peak_gb,
        "mb": avatar_path.stat().st_size / 1e6,
    }
    options_by_pose_source = {"fitted": ["--fit-poses"]}
    if not bare:
        row["limbs_on_person"] = measure_limbs_in_mask(test_directory, Avatar.load(avatar_path).skeleton)
        options_by_pose_source["given"] = []
    for pose_source, pose_options in options_by_pose_source.items():
        render_directory = subject_directory / f"{run_name}-{pose_source}"
        options = [*pose_options, *EVALUATE_OPTIONS, "--renders", render_directory]
        run_splatkin("evaluate", avatar_path, test_directory / input_subdirectory, *options)
        scores = json.loads(run_protocol(data_directory, "score", test_directory, render_directory))
        scores["lpips"] = measure_paper_lpips(data_directory, test_directory, render_directory)
        row |= {f"{key}_{pose_source}": scores[key] for key in ("psnr", "ssim", "lpips")}
    return row


def print_row(subject: str, row: dict[str, float]) -> None:
    print(json.dumps({"subject": subject} | {key: round(value, 4) for key, value in row.items()}), flush=True)


def print_mean_row(rows: list[dict[str, float]]) -> None:
    print_row("mean", {key: float(np.mean([row[key] for row in rows])) for key in rows[0]})


def main(
    data_directory: Path,
    output_directory: Path,
    /,
    quality: str = "standard",
    bare: bool = False,
    subjects: tuple[str, ...] = SUBJECTS,
) -> None:
    """Print one JSON object for each subject, and one of the means.

    Args:
        data_directory: The directory that contains bench/ and data/.
        output_directory: The directory for the splits, avatars and renders.
        quality: The preset for create.
        bare: Give create and evaluate only the frames, with no camera, masks or poses.
        subjects: The subjects to run.
    """
    make_alexnet_available()
    rows = []
    for subject in subjects:
        rows.append(measure_subject(data_directory, output_directory, subject, quality, bare))
        print_row(subject, rows[-1])
    print_mean_row(rows)


if __name__ == "__main__":
    tyro.cli(main)
