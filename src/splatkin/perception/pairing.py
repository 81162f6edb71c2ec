"""Decide which calibrated camera recorded each video, from the keypoints of the people in a few frames."""

from collections.abc import Sequence

import numpy as np

from splatkin.capture import Capture
from splatkin.capture.multiview import MAX_SEARCHED_CAMERAS, CameraRig, Pairing, UnverifiedCapture
from splatkin.errors import SplatkinError
from splatkin.perception.detection import Detection
from splatkin.perception.detector import KeypointDetector
from splatkin.perception.identity import detect_candidates
from splatkin.perception.pairing_fit import PairingSearch
from splatkin.perception.selection import sample_frames
from splatkin.progress import log_message, track_progress

_FRAME_COUNT = 8
_MAX_CONSISTENT_ERROR = 0.05  # As a fraction of the person's height.
_MIN_COST_RATIO = 1.3  # A pairing is worse than another if the sources on which they differ cost this much more.


def pair_cameras(capture: Capture, detector: KeypointDetector) -> Capture:
    """Return the result of `open_capture` with the pairing of videos and cameras that triangulates, or raise."""
    if not isinstance(capture, UnverifiedCapture):
        return capture
    rig = capture.rig
    if len(rig.sources) == 1 or len(rig.calibrations) > MAX_SEARCHED_CAMERAS:
        return Capture(capture.streams)
    frame_indices = sample_frames(range(len(capture)), _FRAME_COUNT)
    detections = []
    for source in track_progress(rig.sources, "Pairing videos and cameras"):
        people_by_frame: dict[int, list[Detection]] = {index: [] for index in frame_indices}
        for frame in source.read(frame_indices):
            candidates = sorted(detect_candidates(detector, frame), key=lambda candidate: -candidate.saliency)
            people_by_frame[frame.index] = [candidate.detection for candidate in candidates]
        detections.append(list(people_by_frame.values()))
    return rig.build_capture(choose_pairing(rig, detections))


def choose_pairing(rig: CameraRig, detections: Sequence[Sequence[Sequence[Detection]]]) -> Pairing:
    """Return the pairing for `rig`, and log it unless the names gave it. `detections` are as for `PairingSearch`.

    The pairing by name, or else by number, is kept unless another is clearly better. A symmetric rig, for example, has
    several that triangulate equally well.
    """
    search = PairingSearch(rig, detections)
    guess = rig.named_pairing or rig.numbered_pairing
    best, *others = search.rank_pairings([guess] if guess else [])
    errors = search.fit_pairing(best).errors
    is_consistent = errors < _MAX_CONSISTENT_ERROR
    # Where nobody is detected, the keypoints are no evidence against any camera.
    has_people = np.array([any(frames) for frames in detections])
    if is_consistent.sum() < max(2, has_people.sum() // 2 + 1):
        if rig.named_pairing:  # The detection stage examines more frames, and reports cameras that disagree.
            return rig.named_pairing
        cause = f"the person was detected in only {has_people.sum()} of them"
        if has_people.sum() > 1:
            cause = f"the best pairing has a reprojection error of {np.median(errors):.0%} of the person's height"
        raise _make_pairing_error(
            rig, cause, "Check that the calibration is for these videos, and that they are in sync."
        )

    def is_tied(other: Pairing) -> bool:
        """Whether `other` has a similar cost, or differs only in sources that `best` does not explain either."""
        differs = np.not_equal(other, best)
        cost, best_cost = (search.fit_pairing(pairing).costs[differs].sum() for pairing in (other, best))
        return bool(cost <= _MIN_COST_RATIO * best_cost or not is_consistent[differs].any())

    if guess and guess in (best, *others) and is_tied(guess):
        if not rig.named_pairing:
            log_message(
                f"Paired the videos with the cameras in order, which triangulates: {_format_pairing(rig, guess)}."
            )
        return guess
    if competitor := next(filter(is_tied, others), None):
        cause = f"both ({_format_pairing(rig, best)}) and ({_format_pairing(rig, competitor)}) triangulate"
        raise _make_pairing_error(rig, cause + (", and the pairing by name does not" if rig.named_pairing else ""))
    reason = "The pairing by name does not triangulate. " if rig.named_pairing else ""
    log_message(
        f"{reason}Paired the videos with the cameras by triangulating the person: {_format_pairing(rig, best)}."
    )
    return best


def _format_pairing(rig: CameraRig, pairing: Pairing) -> str:
    return ", ".join(
        f"{source.path.name} = {rig.calibrations[camera_index].name}"
        for source, camera_index in zip(rig.sources, pairing, strict=True)
    )


def _make_pairing_error(rig: CameraRig, cause: str, advice: str = "") -> SplatkinError:
    camera_names = ", ".join(calibration.name for calibration in rig.calibrations)
    return SplatkinError(
        f"Cannot pair the videos in {rig.root} with the calibrated cameras: {cause}. "
        f"Name each video after its camera ({camera_names}). {advice}".rstrip()
    )
