"""Measure how well a capture covered the person and how well the avatar fits it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Literal

import numpy as np
import torch

from splatkin.body import JOINT, JOINT_NAMES
from splatkin.body.skeleton import SIDES, get_part_name
from splatkin.capture import Stream
from splatkin.perception.shots import describe_shots, list_excluded_frames
from splatkin.report.issues import Issue, IssueCode
from splatkin.track import PersonTrack, SceneTrack
from splatkin.train import Settings, TrainingResult, TrainingSet
from splatkin.train.views import compute_azimuth_bins

ExclusionReason = Literal["other_shot", "not_found", "outlier", "validation", "redundant"]

_AZIMUTH_NAMES = ("front", "front left", "left", "back left", "back", "back right", "right", "front right")
_PART_JOINTS = {
    "head": ("neck", "head", "jaw", "eye"),
    "torso": ("pelvis", "spine", "collar"),
    "arms": ("shoulder", "elbow"),
    "legs": ("hip", "knee"),
    "feet": ("ankle", "foot"),
    "hands": ("wrist", "thumb", "index", "middle", "ring", "pinky"),
}
_MAX_CAMERA_MOTION = 0.02  # As a fraction of the image's longer side.
_MIN_HEIGHT_PX = 500
_MIN_RELATIVE_VISIBILITY = 0.25  # Of a body part, relative to the most visible one.
_MAX_LISTED_RANGES = 12


@dataclass(frozen=True, eq=False)
class Diagnostics:
    issues: list[Issue]
    failure: Issue | None  # If set, the avatar must not be used.
    frame_count: int
    sampled_frames: list[int]
    excluded_frames: dict[ExclusionReason, set[int]]  # Among the sampled frames; excluded in every stream.
    view_counts: dict[str, int]  # By the side of the person that a view shows.
    visible_fractions: dict[str, float]  # Of each body part's splats.
    mask_iou: float  # The median over the training views.
    outlier_fraction: float  # Likewise.


def diagnose_avatar(
    result: TrainingResult, dataset: TrainingSet, track: PersonTrack, scene: SceneTrack, settings: Settings
) -> Diagnostics:
    bins = Counter(
        int(compute_azimuth_bins(result.view_poses[[index]], dataset.views[index].camera, len(_AZIMUTH_NAMES))[0])
        for index in result.view_metrics
    )
    view_counts = {name: bins[index] for index, name in enumerate(_AZIMUTH_NAMES)}
    visible_fractions = _compute_visible_fractions(result)
    excluded_frames = _list_excluded_frames(result, dataset, track)

    issues = []
    primary = dataset.examples[0]
    if primary.shots:
        description = describe_shots(primary.shots, primary.stream)
        issues.append(Issue(IssueCode.EXCLUDED_SHOTS, {"shots": tuple(primary.shots), "description": description}))
    if (gain := max(stream.gain for stream in dataset.examples)) > 1:
        issues.append(Issue(IssueCode.UNDEREXPOSED, {"gain": gain}))
    reasons: dict[ExclusionReason, IssueCode] = {
        "not_found": IssueCode.PERSON_NOT_FOUND,
        "outlier": IssueCode.OUTLIER_FRAMES,
    }
    for reason, code in reasons.items():
        if frames := excluded_frames[reason]:
            issues.append(Issue(code, {"ranges": format_ranges(frames, track.sampled_frames, primary.stream)}))
    if (exposure_range := max(stream.exposure_range for stream in dataset.examples)) > 0:
        issues.append(Issue(IssueCode.EXPOSURE_DRIFT, {"exposure_range": exposure_range}))
    if (camera_motion := max(stream.camera_motion for stream in dataset.examples)) > _MAX_CAMERA_MOTION:
        issues.append(Issue(IssueCode.CAMERA_MOTION, {"camera_motion": camera_motion}))
    issues.extend(_check_coverage(view_counts, visible_fractions))
    if (height_px := _measure_height_px(result, dataset, scene)) < _MIN_HEIGHT_PX:
        issues.append(Issue(IssueCode.LOW_RESOLUTION, {"height_px": height_px}))
    if _is_hand_near_hip(result):
        issues.append(Issue(IssueCode.HANDS_NEAR_BODY))

    mask_iou = median(metrics.mask_iou for metrics in result.view_metrics.values())
    outlier_fraction = median(metrics.outlier_fraction for metrics in result.view_metrics.values())
    failure = None
    if mask_iou < settings.min_mask_iou or outlier_fraction > settings.max_outlier_fraction:
        failure = Issue(IssueCode.FIT_FAILED, {"mask_iou": mask_iou, "outlier_fraction": outlier_fraction})
    elif result.inconsistent_fraction > settings.max_inconsistent_fraction:
        failure = Issue(IssueCode.INCONSISTENT_VIEWS, {"inconsistent_fraction": result.inconsistent_fraction})
    return Diagnostics(
        issues,
        failure,
        len(scene.times_s),
        track.sampled_frames,
        excluded_frames,
        view_counts,
        visible_fractions,
        mask_iou,
        outlier_fraction,
    )


def format_ranges(frames: set[int], sampled_frames: list[int], stream: Stream) -> str:
    """List `frames` as ranges, joining those that are adjacent in `sampled_frames`."""
    runs = [list(run) for is_included, run in groupby(sampled_frames, frames.__contains__) if is_included]
    ranges = [
        " to ".join(dict.fromkeys(stream.format_frame(index) for index in (run[0], run[-1])))
        for run in runs[:_MAX_LISTED_RANGES]
    ]
    return ", ".join(ranges) + (" and more" if len(runs) > _MAX_LISTED_RANGES else "")


def _check_coverage(view_counts: dict[str, int], visible_fractions: dict[str, float]) -> Iterator[Issue]:
    counts = np.array(list(view_counts.values()))
    nearby_counts = counts + np.roll(counts, 1) + np.roll(counts, -1)  # A view also shows the adjacent sectors.
    if sides := [name for name, count in zip(view_counts, nearby_counts, strict=True) if count == 0]:
        yield Issue(IssueCode.UNSEEN_SIDES, {"sides": sides})
    threshold = _MIN_RELATIVE_VISIBILITY * max(visible_fractions.values())
    if parts := [name for name, fraction in visible_fractions.items() if fraction < threshold]:
        yield Issue(IssueCode.UNSEEN_PARTS, {"parts": parts})


def _list_excluded_frames(
    result: TrainingResult, dataset: TrainingSet, track: PersonTrack
) -> dict[ExclusionReason, set[int]]:
    selected = {frame_index for _, frame_index in dataset.view_keys}
    inliers = {dataset.view_keys[view_index][1] for view_index in result.view_metrics}
    validation = {index for stream in dataset.validation for index in stream.mattes}
    tracked = set(track.frame_indices)
    other_shots = list_excluded_frames(dataset.examples[0].shots).intersection(track.sampled_frames)
    return {
        "other_shot": other_shots,
        "not_found": set(track.sampled_frames) - tracked - other_shots,
        "outlier": selected - inliers,
        "validation": validation - selected,
        "redundant": tracked - selected - validation,
    }


def _compute_visible_fractions(result: TrainingResult) -> dict[str, float]:
    skin = result.avatar.skin
    joint_kinds = np.array([get_part_name(name).rstrip("123") for name in JOINT_NAMES])
    splat_kinds = joint_kinds[skin.joints.gather(1, skin.weights.argmax(1, keepdim=True))[:, 0]]
    is_visible = result.visibility.numpy() > 0.5
    part_masks = {part: np.isin(splat_kinds, kinds) for part, kinds in _PART_JOINTS.items()}
    return {part: float(is_visible[mask].mean()) for part, mask in part_masks.items() if mask.any()}


def _measure_height_px(result: TrainingResult, dataset: TrainingSet, scene: SceneTrack) -> float:
    """Return the person's median height in the stream that shows them largest, at full resolution."""
    height_m = float(np.ptp(result.avatar.splats.means[:, 1].numpy()))
    px_per_m: dict[int, list[float]] = {}
    for (stream_index, frame_index), pelvis in zip(dataset.view_keys, dataset.poses.pelvis, strict=True):
        camera = scene.cameras[stream_index][frame_index]
        px_per_m.setdefault(stream_index, []).append(float(camera.intrinsic[0, 0] / camera.compute_depths(pelvis)))
    return height_m * max(map(median, px_per_m.values()))


def _is_hand_near_hip(result: TrainingResult) -> bool:
    """Return whether, in over 80% of the views, one wrist is within 0.8 forearm lengths of its hip."""
    joints = result.avatar.skeleton.posed_joints(result.view_poses)

    def measure_distances(part: str) -> torch.Tensor:
        offsets = [joints[:, JOINT[f"{side}_wrist"]] - joints[:, JOINT[f"{side}_{part}"]] for side in SIDES]
        return torch.stack(offsets).norm(dim=2)

    return bool((measure_distances("hip") < 0.8 * measure_distances("elbow")).float().mean(1).max() > 0.8)
