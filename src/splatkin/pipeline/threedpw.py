"""Score online tracking on 3DPW.

The papers regress their 14 joints from meshes, with files that need a license. These are the skeleton's own joints, so
the scores are not strictly comparable with theirs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.body import JOINT
from splatkin.body.skeleton import SIDES
from splatkin.capture.datasets.threedpw import PersonSequence, read_person_sequences
from splatkin.errors import SplatkinError
from splatkin.metrics.joints import compute_mpjpe, compute_pa_mpjpe
from splatkin.option_types import Adaptation, PathLike
from splatkin.perception import KeypointDetector, RotatedBox
from splatkin.pipeline.models import load_models
from splatkin.progress import track_progress
from splatkin.track import Method, OnlineTracker, get_method

_LIMB_PARTS = ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
JOINTS = [*(JOINT[f"{side}_{part}"] for part in _LIMB_PARTS for side in SIDES), JOINT["neck"], JOINT["head"]]
_HIP_ROWS = [0, 1]
_NECK_ROW = -2


@dataclass(frozen=True)
class JointScores:
    frames: int
    missed: int  # The number of frames without a detection. The previous estimate is scored in them.
    mpjpe_mm: float
    pa_mpjpe_mm: float
    keypoints: str


def score_3dpw(
    root: PathLike,
    *,
    split: str = "test",
    keypoints: Literal["true", "detected"] = "true",
    adapt: Adaptation | Method = "boa",
) -> JointScores:
    """Return the means over all valid frames. The weights are never reset, and boxes come from the ground truth.

    Args:
        root: The directory that contains imageFiles and sequenceFiles.
        split: A subdirectory of sequenceFiles.
        keypoints: What to adapt to: the projected ground-truth joints, as in the papers, or the detected keypoints.
        adapt: "boa", "dynaboa", "none", or a `Method`.
    """
    models = load_models()
    use_ground_truth = keypoints == "true"
    tracker = OnlineTracker(models.regressor, get_method(adapt), JOINTS if use_ground_truth else None)
    predicted = []
    ground_truth = []
    missed_count = 0
    latest_joints = np.eye(len(JOINTS), 3)
    for sequence in track_progress(read_person_sequences(Path(root), split), "Tracking"):
        tracker.adapter.reset_history()
        for index, joints in _track_sequence(sequence, models.detector, tracker, use_ground_truth):
            if joints is None:
                missed_count += 1
            else:
                latest_joints = joints
            predicted.append(latest_joints)
            ground_truth.append(sequence.joints_camera[index, JOINTS])
    if not predicted:
        raise SplatkinError(f"The {split} sequences in {root} have no valid frames.")
    predicted_mm = 1000 * np.stack(predicted)
    ground_truth_mm = 1000 * np.stack(ground_truth)
    mpjpe_mm = float(compute_mpjpe(predicted_mm, ground_truth_mm, _HIP_ROWS).mean())
    pa_mpjpe_mm = float(compute_pa_mpjpe(predicted_mm, ground_truth_mm).mean())
    return JointScores(len(predicted), missed_count, mpjpe_mm, pa_mpjpe_mm, keypoints)


def _track_sequence(
    sequence: PersonSequence, detector: KeypointDetector, tracker: OnlineTracker, use_ground_truth: bool
) -> Iterator[tuple[int, Array | None]]:
    """Yield each valid frame's index and its estimated `JOINTS`, which are None without a detection."""
    camera = sequence.stream.camera
    assert camera
    for frame in sequence.stream.read(np.flatnonzero(sequence.valid).tolist()):
        joints_px = camera.project(torch.tensor(sequence.joints_camera[frame.index, JOINTS], dtype=torch.float32))
        hips_px = joints_px[_HIP_ROWS].mean(0)
        box = RotatedBox.from_keypoints(joints_px.numpy(), hips_px.numpy(), joints_px[_NECK_ROW].numpy())
        if detection := detector.detect_body(frame.image, box):
            estimate = tracker.step(detection, camera, frame.image, joints_px if use_ground_truth else None)
            yield frame.index, estimate.skeleton.posed_joints(estimate.pose)[JOINTS].numpy()
        else:
            yield frame.index, None
