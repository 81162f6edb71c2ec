"""The BOA paper's ablation: the effect of each component when the footage differs from the training distribution."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure

from splatkin.body import landmarks
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.capture import Capture
from splatkin.metrics.joints import compute_mpjpe, compute_pa_mpjpe
from splatkin.perception import Detections, KeypointDetector, Selection, detect_people
from splatkin.pipeline.models import load_models
from splatkin.track import METHODS, BodyRegressor, Method, OnlineTracker
from splatkin.track.sparse_body import BODY_JOINT_COUNT
from splatkin_dev.detections import TEST_CLIPS
from splatkin_dev.tracking_scenes import DOMAINS, SCORED_JOINTS, Clip, load_real_walk, render_clips

type KeypointSource = Literal["true", "detected"]
type ResultKey = tuple[str, KeypointSource, str, int]  # Domain, keypoint source, variant and steps per frame.

BOA = METHODS["boa"]
VARIANTS = {
    "none": METHODS["none"],
    "B1": replace(BOA, probe_rate=0, teacher=0, motion=0),
    "B2": replace(BOA, probe_rate=0),
    "BOA": BOA,
    "DynaBOA": METHODS["dynaboa"],
    "BOA, published weights": replace(BOA, rate=5e-5, source=0.1, teacher_keeps=0.1),
}
KEYPOINT_SOURCES: tuple[KeypointSource, ...] = ("true", "detected")
PLOTTED_DOMAINS = ("all three", "real walk")
PLOTTED_VARIANTS = ("B1", "B2", "BOA")
PLOTTED_STEP_COUNTS = (1, 2, 4)


@dataclass(frozen=True, eq=False)
class FrameErrors:
    """Each array has one value per frame."""

    mpjpe_mm: np.ndarray
    pa_mpjpe_mm: np.ndarray
    loss_2d: np.ndarray  # Against the adaptation's target keypoints, normalized by the person's size in the image.

    def __str__(self) -> str:
        return f"{self.mpjpe_mm.mean():.1f} / {self.pa_mpjpe_mm.mean():.1f}"

    def compute_correlation(self) -> float:
        """Return the Pearson correlation of `loss_2d` and `mpjpe_mm`."""
        return float(np.corrcoef(self.loss_2d, self.mpjpe_mm)[0, 1])


def detect_in_clip(clip: Clip, detector: KeypointDetector) -> Detections:
    [[detections]] = detect_people(Capture((clip.stream,)), Selection(), detector).people
    return detections


def evaluate_method(
    clips: list[tuple[Clip, Detections]], regressor: BodyRegressor, method: Method, keypoint_source: KeypointSource
) -> FrameErrors:
    """Track `clips` in order with `method`. As in the paper, the adapted weights carry over between clips."""
    uses_ground_truth = keypoint_source == "true"
    tracker = OnlineTracker(regressor, method, SCORED_JOINTS if uses_ground_truth else None)
    predicted_joints = []
    ground_truth_joints = []
    losses_2d = []
    for clip, detections in clips:
        camera = clip.stream.camera
        assert camera
        tracker.adapter.reset_history()
        for index, detection in detections.items():
            estimate = tracker.step(detection, camera, joints_px=clip.joints_px[index] if uses_ground_truth else None)
            joints = estimate.skeleton.posed_joints(estimate.pose)[SCORED_JOINTS]
            predicted_joints.append(joints)
            ground_truth_joints.append(clip.joints_m[index])
            if uses_ground_truth:
                points = joints
                target_px = clip.joints_px[index]
                weights = torch.ones(len(SCORED_JOINTS))
            else:
                rotations = rotvec_to_rotmat(estimate.pose.rotations[None, :BODY_JOINT_COUNT])
                points = regressor.body.pose_landmarks(rotations, estimate.shape[None])[0] + estimate.pose.pelvis
                target_px = torch.tensor(detection.keypoints_px[landmarks.BODY])
                weights = torch.tensor(detection.confidence[landmarks.BODY])
            squared_errors = (camera.project(points) - target_px).square().sum(1)
            losses_2d.append(float((weights * squared_errors).mean()) / detection.size_px**2)
    predicted_mm = 1000 * torch.stack(predicted_joints).numpy()
    ground_truth_mm = 1000 * np.stack(ground_truth_joints)
    return FrameErrors(
        compute_mpjpe(predicted_mm, ground_truth_mm, list(range(len(SCORED_JOINTS)))),
        compute_pa_mpjpe(predicted_mm, ground_truth_mm),
        np.array(losses_2d),
    )


def write_plot(results: dict[ResultKey, FrameErrors], path: Path) -> None:
    """Plot MPJPE against the steps per frame in the top row, and against the 2D loss in the bottom row."""
    figure = Figure((12, 6), dpi=90, layout="constrained")
    columns = [(domain, source) for domain in PLOTTED_DOMAINS for source in KEYPOINT_SOURCES]
    step_counts = (0, *PLOTTED_STEP_COUNTS)
    for (domain, source), (step_axes, loss_axes) in zip(columns, figure.subplots(2, len(columns)).T, strict=True):
        for variant in PLOTTED_VARIANTS:
            series = [results[domain, source, "none", 1]]
            series += [results[domain, source, variant, step_count] for step_count in PLOTTED_STEP_COUNTS]
            step_axes.plot(step_counts, [errors.mpjpe_mm.mean() for errors in series], "o-", label=variant)
            one_step = results[domain, source, variant, 1]
            label = f"{variant}: r = {one_step.compute_correlation():.2f}"
            loss_axes.scatter(one_step.loss_2d, one_step.mpjpe_mm, 5, alpha=0.5, label=label)
        step_axes.set(title=f"{domain}: {source}", xlabel="steps per frame", ylabel="MPJPE, mm", xticks=step_counts)
        step_axes.legend()
        loss_axes.set(xlabel="2D loss of a frame after one step", ylabel="MPJPE of the frame, mm", xscale="log")
        loss_axes.tick_params(which="minor", labelbottom=False)
        loss_axes.legend(fontsize=8)
    figure.savefig(path)


def main(data_directory: Path, plot_path: Path, /) -> None:
    """Print a table of MPJPE / PA-MPJPE for each domain and variant, and write a plot.

    Args:
        data_directory: The directory that contains data/.
        plot_path: The .png file to write.
    """
    models = load_models()
    results: dict[ResultKey, FrameErrors] = {}
    print(f"| target | keypoints | {' | '.join(VARIANTS)} |")
    for domain in (*DOMAINS, "real walk"):
        if domain in DOMAINS:
            clips = render_clips(data_directory, TEST_CLIPS, DOMAINS[domain])
        else:
            clips = [load_real_walk(data_directory)]
        detected_clips = [(clip, detect_in_clip(clip, models.detector)) for clip in clips]
        for source in KEYPOINT_SOURCES:
            for variant, method in VARIANTS.items():
                is_plotted = domain in PLOTTED_DOMAINS and variant in PLOTTED_VARIANTS
                for step_count in PLOTTED_STEP_COUNTS if is_plotted else (1,):
                    scaled_method = replace(method, steps=method.steps * step_count)
                    errors = evaluate_method(detected_clips, models.regressor, scaled_method, source)
                    results[domain, source, variant, step_count] = errors
            cells = " | ".join(str(results[domain, source, variant, 1]) for variant in VARIANTS)
            print(f"| {domain} | {source} | {cells} |", flush=True)
        tracked_count = sum(len(detections) for _, detections in detected_clips)
        print(f"{tracked_count} of {sum(len(clip.stream) for clip in clips)} frames tracked")
    write_plot(results, plot_path)


if __name__ == "__main__":
    tyro.cli(main)
