"""Split a stream into shots, and keep those that show one person in one outfit from one camera position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal

import numpy as np

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.capture import Stream
from splatkin.perception.appearance import compute_descriptor, compute_similarity
from splatkin.perception.box import RotatedBox
from splatkin.perception.cuts import Cut, is_mirrored, is_same_viewpoint, make_thumbnail
from splatkin.perception.detection import Detection, Detections
from splatkin.perception.selection import sample_frames

Mismatch = Literal["absent", "appearance", "mirrored", "transition", "viewpoint"]

_MISMATCH_TEXTS: dict[Mismatch, str] = {
    "absent": "the selected person is not in it",
    "appearance": "it shows another person or outfit",
    "mirrored": "it is mirrored",
    "transition": "it is a transition",
    "viewpoint": "the camera or the framing differs",
}
_DESCRIPTOR_COUNT = 8  # For each shot.
_MIN_SIMILARITY = 0.7
_MAX_SIZE_RATIO = 1.3  # Of the person's boxes on either side of a cut.
_MAX_CENTER_SHIFT = 0.5  # Likewise, as a fraction of the box's side.
_MAX_KEYPOINT_SHIFT = 0.02  # As a fraction of the person's height.


@dataclass(frozen=True)
class Shot:
    start: int  # Its first frame.
    stop: int  # One past its last frame.
    mismatch: Mismatch | None = None  # Why it cannot be combined with the shots that are used. None if it is used.


def select_shots(stream: Stream, cuts: Sequence[Cut], detections: Detections) -> list[Shot]:
    """Return the shots between `cuts`, or an empty list if all of them can be used together.

    Shots that continue each other form a group, and the group with the most `detections` is used.
    """
    if not (cuts and detections):
        return []
    starts = [0, *(cut.stop for cut in cuts)]
    stops = [*(cut.start for cut in cuts), len(stream)]
    frames = [
        [index for index in detections if start <= index < stop] for start, stop in zip(starts, stops, strict=True)
    ]
    samples = [sample_frames(indices, _DESCRIPTOR_COUNT) for indices in frames]
    # By shot, with and without normalization: either the exposure or the background may change at a cut.
    galleries: list[dict[bool, list[Array]]] = [{True: [], False: []} for _ in starts]
    backgrounds: dict[int, Array] = {}  # A thumbnail from the middle of each shot.
    shot_by_sample = {index: shot for shot, indices in enumerate(samples) for index in indices}
    for frame in stream.read(list(shot_by_sample)):
        shot = shot_by_sample[frame.index]
        for normalize, gallery in galleries[shot].items():
            gallery.append(compute_descriptor(frame.image, detections[frame.index].keypoints_px, normalize))
        if len(gallery) <= len(samples[shot]) // 2 + 1:
            backgrounds[shot] = make_thumbnail(frame.image)
    detection_interval = median([later - earlier for earlier, later in pairwise(detections)] or [1])

    def find_mismatch(earlier: int, later: int) -> Mismatch | None:
        if not (earlier in backgrounds and later in backgrounds):
            return "absent"
        if max(map(_compare_galleries, galleries[earlier].values(), galleries[later].values())) < _MIN_SIMILARITY:
            return "appearance"
        before, after = cuts[earlier].before, cuts[later - 1].after
        if is_mirrored(before, after):
            return "mirrored"
        last_index, first_index = frames[earlier][-1], frames[later][0]
        # The person shows a change of framing even on a plain background, unless they were out of view at the cut.
        if stops[earlier] - last_index + first_index - starts[later] <= 2 * detection_interval:
            if _has_same_keypoints(detections[last_index], detections[first_index]):
                return None  # Only the background has changed.
            if not _has_same_framing(detections[last_index].next_box, detections[first_index].next_box):
                return "viewpoint"
        # The frames at a cut suit a moving camera, and those in the middle are free of decoding errors at the cut.
        is_same = is_same_viewpoint(before, after) or is_same_viewpoint(backgrounds[earlier], backgrounds[later])
        return None if is_same else "viewpoint"

    groups: list[list[int]] = []
    for shot in (shot for shot, indices in enumerate(frames) if indices):
        group = next((group for group in reversed(groups) if find_mismatch(group[-1], shot) is None), None)
        if group is None:
            groups.append(group := [])
        group.append(shot)
    used = max(groups, key=lambda group: sum(len(frames[shot]) for shot in group))

    shots: list[Shot] = []
    for shot, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        mismatch = None
        if shot not in used:
            nearest = min(used, key=lambda other: abs(other - shot))
            mismatch = find_mismatch(*sorted((nearest, shot))) or "viewpoint"
        elif shots and shots[-1].mismatch is None:  # The cut between them is a jump cut or a false positive.
            start = shots.pop().start
        if shots and shots[-1].stop < start:
            shots.append(Shot(shots[-1].stop, start, "transition"))
        shots.append(Shot(start, stop, mismatch))
    return shots if len(shots) > 1 else []


def list_excluded_frames(shots: Sequence[Shot]) -> set[int]:
    return {index for shot in shots if shot.mismatch for index in range(shot.start, shot.stop)}


def describe_shots(shots: Sequence[Shot], stream: Stream) -> str:
    """Return one sentence for each of `shots`, with its times and whether it is used."""
    sentences = [f"The footage has {sum(shot.mismatch != 'transition' for shot in shots)} shots."]
    for shot in shots:
        interval = f"{stream.format_frame(shot.start)} to {stream.format_frame(shot.stop - 1)}"
        sentences.append(
            f"Left out {interval}: {_MISMATCH_TEXTS[shot.mismatch]}." if shot.mismatch else f"Used {interval}."
        )
    return " ".join(sentences)


def _has_same_keypoints(first: Detection, second: Detection) -> bool:
    distances_px = np.linalg.norm(first.keypoints_px - second.keypoints_px, axis=1)[landmarks.BODY]
    return bool(distances_px.mean() < _MAX_KEYPOINT_SHIFT * first.size_px)


def _has_same_framing(first: RotatedBox, second: RotatedBox) -> bool:
    has_same_size = abs(math.log(second.side_px / first.side_px)) < math.log(_MAX_SIZE_RATIO)
    return has_same_size and math.dist(first.center_px, second.center_px) < _MAX_CENTER_SHIFT * first.side_px


def _compare_galleries(first: Sequence[Array], second: Sequence[Array]) -> float:
    """Return the median similarity of each descriptor to its best match, in the direction where that is higher.

    One direction is enough, since the other shot may also show sides of the person that this one does not.
    """
    return max(
        median(compute_similarity(descriptor, gallery, default=1) for descriptor in queries)
        for queries, gallery in ((first, second), (second, first))
    )
