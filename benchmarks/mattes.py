"""Compare the mattes estimated from the unannotated PeopleSnapshot videos with the protocol's chroma-keyed masks."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from people_snapshot import SUBJECTS, print_mean_row, print_row

from splatkin.arrays import Array, sample_uniform_indices
from splatkin.capture import Capture, open_capture
from splatkin.perception import Selection, detect_people
from splatkin.pipeline.models import load_models
from splatkin_dev.timing import import_bench_module


def compute_iou(mask_a: Array, mask_b: Array) -> float:
    return float((mask_a & mask_b).sum() / (mask_a | mask_b).sum())


def measure_subject(data_directory: Path, subject: str, frame_count: int) -> dict[str, float]:
    """Return the mean IoU of the mattes and of the detector's masks, and the CPU time of matting."""
    protocol = import_bench_module(data_directory, "snapshot")
    models = load_models()
    video = open_capture(data_directory / f"data/people-snapshot/{subject}/{subject}.mp4").primary
    sampled = video.select_frames(sample_uniform_indices(len(video), frame_count))
    frames = {frame.index: frame for frame in sampled.read(range(len(sampled)))}
    stream = replace(sampled, read=lambda indices: (frames[index] for index in indices))  # Decoding is not timed.
    [[detections]] = detect_people(Capture((stream,)), Selection(keep_all_masks=True), models.detector).people
    list(models.matting.estimate_mattes(stream, detections, list(detections)[:1]))  # Compiles the kernels.
    start_time = time.process_time()
    results = list(models.matting.estimate_mattes(stream, detections, list(frames)))
    frame_ms = 1e3 * (time.process_time() - start_time) / len(results)

    matte_ious = []
    detector_ious = []
    for frame, matte in results:
        reference_mask = protocol.key_green_screen(frame.image) > 0
        matte_mask = np.zeros_like(reference_mask)
        matte_mask[matte.window] = matte.rgba[:, :, 3] > 127
        detector_mask = detections[frame.index].warp_mask(stream.width, stream.height) > 127
        matte_ious.append(compute_iou(matte_mask, reference_mask))
        detector_ious.append(compute_iou(detector_mask, reference_mask))
    return {"iou": float(np.mean(matte_ious)), "network_iou": float(np.mean(detector_ious)), "ms_per_frame": frame_ms}


def main(data_directory: Path, /, frame_count: int = 40, subjects: tuple[str, ...] = SUBJECTS) -> None:
    """Print one JSON object for each subject, and one of the means.

    Args:
        data_directory: The directory that contains bench/ and data/.
        frame_count: The number of evenly spaced frames per video. Their time includes fitting the background model.
        subjects: The subjects to run.
    """
    rows = []
    for subject in subjects:
        rows.append(measure_subject(data_directory, subject, frame_count))
        print_row(subject, rows[-1])
    print_mean_row(rows)


if __name__ == "__main__":
    tyro.cli(main)
