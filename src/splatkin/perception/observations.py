"""The matting stage: each person's keypoints, mattes and silhouettes in each stream, at a bounded resolution."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from splatkin.capture import Capture, Matte, Stream
from splatkin.capture.people import select_person
from splatkin.errors import SplatkinError
from splatkin.perception.background_motion import compensate_exposure, estimate_exposure_drift
from splatkin.perception.detection import Detections
from splatkin.perception.matting.model import Matting, iter_mattes
from splatkin.perception.people import CaptureDetections
from splatkin.perception.shots import Shot
from splatkin.perception.silhouette import Silhouette, extract_silhouette
from splatkin.perception.underexposure import apply_gain, check_person_exposure
from splatkin.progress import track_progress

_MAX_PERSON_PX = 1400  # A stream in which a person is taller is downscaled, which bounds time and memory.
_ASSUMED_HEIGHT_M = 1.8


@dataclass(frozen=True, eq=False)
class StreamObservations:
    """One person in one stream. The dictionaries are keyed by frame index, and hold downscaled pixel coordinates."""

    stream: Stream  # At full resolution, with underexposure and exposure drift compensated.
    sampled_frames: list[int]
    detections: Detections
    silhouettes: dict[int, Silhouette] = field(default_factory=dict)
    mattes: dict[int, Matte] = field(default_factory=dict)
    downscale_factor: int = 1
    exposure_range: float = 0  # Of the compensated gain, as a fraction of its minimum.
    camera_motion: float = 0  # The range of the background's shift, as a fraction of the image's longer side.
    gain: float = 1  # The factor by which an underexposed stream was brightened.
    shots: Sequence[Shot] = ()  # Empty unless a shot is excluded.

    def select_mattes(self, frame_indices: Iterable[int]) -> "StreamObservations":
        """Return a copy that holds only the mattes of `frame_indices`, and no detections or silhouettes."""
        mattes = {index: self.mattes[index] for index in frame_indices}
        return replace(self, detections={}, silhouettes={}, mattes=mattes)


type PersonObservations = tuple[StreamObservations, ...]
"""One entry for each stream."""


def extract_mattes(capture: Capture, detections: CaptureDetections, matting: Matting) -> list[PersonObservations]:
    """Return the observations of each person in `detections`."""
    if not detections.people:
        raise make_no_person_error(capture.primary)
    factors = [
        _choose_downscale_factor(stream, [person[index] for person in detections.people])
        for index, stream in enumerate(capture.streams)
    ]
    people = []
    for number, person in enumerate(detections.people, 1):
        observations = tuple(
            _observe_stream(stream, person[index], factors[index], detections.gains[index], detections, matting)
            for index, stream in enumerate(select_person(capture, number).streams)
        )
        if not any(stream.silhouettes for stream in observations):
            raise make_no_person_error(capture.primary)
        people.append(observations)
    return [
        tuple(
            _mask_occlusions(observations, [other[index] for other in people if other is not person])
            for index, observations in enumerate(person)
        )
        for person in people
    ]


def make_no_person_error(stream: Stream) -> SplatkinError:
    if stream.has_masks:
        return SplatkinError(f"Nobody was found in {stream.path}. Check that its masks are white on the person.")
    return SplatkinError(
        f"Nobody was found in {stream.path}. Film one person, upright and well lit, with their face and body in view."
    )


def _choose_downscale_factor(stream: Stream, people: Sequence[Detections]) -> int:
    if stream.camera and stream.people:
        depths_m = [stream.camera.compute_depths(motion.poses.pelvis).abs().median() for motion in stream.people]
        size_px = float(_ASSUMED_HEIGHT_M * stream.camera.intrinsic[0, 0] / min(depths_m))
    else:
        sizes_px = [np.median([detection.size_px for detection in person.values()]) for person in people if person]
        size_px = max(sizes_px, default=np.inf)
    return int(np.ceil(min(size_px, max(stream.width, stream.height)) / _MAX_PERSON_PX))


def _observe_stream(
    stream: Stream,
    detections: Detections,
    factor: int,
    gain: float,
    capture_detections: CaptureDetections,
    matting: Matting,
) -> StreamObservations:
    frames = capture_detections.frames
    stream = apply_gain(stream, gain)
    statistics = [detection.statistics for detection in detections.values() if detection.statistics]
    camera_motion = float(np.ptp([np.zeros(2), *(frame.shift for frame in statistics)], axis=0).max())
    exposure_range = 0.0
    if (log_gains := estimate_exposure_drift(statistics)) is not None:
        stream = compensate_exposure(stream, list(detections), log_gains)
        exposure_range = float(np.expm1(np.ptp(log_gains, axis=0).max()))

    detections = {index: detection.downscale(factor) for index, detection in detections.items()}
    needs_detection = not (stream.has_masks and stream.has_world_poses)
    usable_frames = [index for index in frames.matted if index in detections or not needs_detection]
    silhouettes = {}
    mattes = {}
    if usable_frames:
        results = iter_mattes(stream.downscale(factor), detections, usable_frames, matting)
        for frame, matte in track_progress(results, "Extracting mattes", len(usable_frames)):
            silhouettes[frame.index] = extract_silhouette(matte)
            if frames.keep_mattes:
                mattes[frame.index] = matte
    if not stream.has_world_poses:  # A data set is used as it is.
        check_person_exposure(stream, mattes.values(), gain)
    # A detection whose matte came out empty is a false positive.
    empty_frames = set(frames.matted) - silhouettes.keys()
    detections = {index: detection for index, detection in detections.items() if index not in empty_frames}
    return StreamObservations(
        stream,
        frames.sampled,
        detections,
        silhouettes,
        mattes,
        factor,
        exposure_range,
        camera_motion,
        gain,
        capture_detections.shots,
    )


def _mask_occlusions(person: StreamObservations, others: Sequence[StreamObservations]) -> StreamObservations:
    """Recompute the silhouettes of `person` in the frames where any of the `others` overlaps them."""
    silhouettes = dict(person.silhouettes)
    for index, matte in person.mattes.items():
        other_mattes = (other.mattes[index] for other in others if index in other.mattes)
        if occluders := [other_matte for other_matte in other_mattes if other_matte.is_overlapping(matte)]:
            silhouettes[index] = extract_silhouette(matte, occluders)
    return replace(person, silhouettes=silhouettes)
