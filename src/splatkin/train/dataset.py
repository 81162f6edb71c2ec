"""The data set stage: choose each person's training views and validation frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from torch import Tensor

from splatkin.body import Pose
from splatkin.capture import Matte
from splatkin.motion import Motion
from splatkin.perception import PersonObservations, StreamObservations
from splatkin.perception.selection import sample_frames
from splatkin.track import PersonTrack, SceneTrack
from splatkin.train.settings import Settings
from splatkin.train.view_builder import build_views
from splatkin.train.views import TrainingView, choose_views

_FRAMES_PER_VALIDATION_FRAME = 16
_MAX_VALIDATION_FRAMES = 4
_EXAMPLE_COUNT = 6


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training data of one person, on the CPU. The optimizer needs only the first three fields."""

    shape: Tensor  # (S,): the initial shape coefficients
    poses: Pose  # The initial pose of each view.
    views: list[TrainingView]
    view_keys: Sequence[tuple[int, int]] = ()  # The stream index and frame index of each view.
    given_motion: Motion | None = None  # Poses in world coordinates that came with the capture.
    validation: PersonObservations = ()  # With only the mattes that are held out from training.
    examples: PersonObservations = ()  # With only a few mattes from different sides, for the report.


def build_training_sets(
    observations: Sequence[PersonObservations], scene: SceneTrack, settings: Settings
) -> list[TrainingSet]:
    """Return a training set for each person. It references only a few of the mattes in `observations`."""
    training, validation = split_validation_frames(observations)
    views: list[list[TrainingView]] = [[] for _ in training]
    view_keys: list[list[tuple[int, int]]] = [[] for _ in training]
    stream_indices = [index for index in range(len(scene.cameras)) if any(person[index].mattes for person in training)]
    for exposure_index, stream_index in enumerate(stream_indices):
        people = [person[stream_index] for person in training]
        frames = _choose_frames(people, scene, stream_index, -(-settings.views // len(stream_indices)))
        for keys, person_frames in zip(view_keys, frames, strict=True):
            keys.extend((stream_index, frame_index) for frame_index in person_frames)
        for person_index, person_frames in enumerate(frames):
            new_views = _build_person_views(
                people, person_index, person_frames, stream_index, view_keys, scene, settings
            )
            views[person_index].extend(replace(view, stream_index=exposure_index) for view in new_views)

    datasets = []
    for person_index, track in enumerate(scene.people):
        primary = training[person_index][0].stream
        dataset = TrainingSet(
            track.shape,
            track.get_poses([frame_index for _, frame_index in view_keys[person_index]]),
            views[person_index],
            view_keys[person_index],
            given_motion=primary.motion if primary.has_world_poses else None,
            validation=validation[person_index],
            examples=_choose_examples(training[person_index], track, scene),
        )
        datasets.append(dataset)
    return datasets


def split_validation_frames(
    observations: Sequence[PersonObservations],
) -> tuple[list[PersonObservations], list[PersonObservations]]:
    """Split each person's mattes into training and validation. The validation frames are the same in every stream."""
    frames = sorted({index for person in observations for stream in person for index in stream.mattes})
    count = min(_MAX_VALIDATION_FRAMES, len(frames) // _FRAMES_PER_VALIDATION_FRAME)
    # Golden-ratio offsets: evenly spaced frames of one full rotation would show only two sides.
    positions = (int(len(frames) * (k + 0.1 + 0.8 * (0.618 * k % 1)) / count) for k in range(count))
    validation_frames = {frames[position] for position in positions}

    def select_split(stream: StreamObservations, is_validation: bool) -> StreamObservations:
        held_out = validation_frames if len(stream.mattes) >= _FRAMES_PER_VALIDATION_FRAME else set()
        return stream.select_mattes(index for index in stream.mattes if (index in held_out) == is_validation)

    training = [tuple(select_split(stream, False) for stream in person) for person in observations]
    validation = [tuple(select_split(stream, True) for stream in person) for person in observations]
    return training, validation


def _choose_frames(
    people: Sequence[StreamObservations], scene: SceneTrack, stream_index: int, max_count: int
) -> list[list[int]]:
    """Return each person's training frames. Several people share theirs, as each needs the others' refined poses."""
    if len(people) == 1:
        return [_choose_by_azimuth(people[0], scene.people[0], scene, stream_index, max_count)]
    frames = set(sample_frames(sorted({index for person in people for index in person.mattes}), max_count))
    return [[index for index in person.mattes if index in frames] for person in people]


def _choose_by_azimuth(
    observations: StreamObservations, track: PersonTrack, scene: SceneTrack, stream_index: int, max_count: int
) -> list[int]:
    frames = list(observations.mattes)
    if len(frames) <= max_count:
        return frames
    camera = scene.cameras[stream_index].select_frames(frames)
    rows = choose_views(list(observations.mattes.values()), track.get_poses(frames), camera, max_count)
    return [frames[row] for row in rows]


def _choose_examples(person: PersonObservations, track: PersonTrack, scene: SceneTrack) -> PersonObservations:
    count = max(_EXAMPLE_COUNT // len(person), 1)
    return tuple(
        stream.select_mattes(_choose_by_azimuth(stream, track, scene, stream_index, 2 * count)[::2])
        for stream_index, stream in enumerate(person)
    )


def _build_person_views(
    people: Sequence[StreamObservations],
    person_index: int,
    frame_indices: list[int],
    stream_index: int,
    view_keys: Sequence[list[tuple[int, int]]],
    scene: SceneTrack,
    settings: Settings,
) -> list[TrainingView]:
    """Build one person's views in one stream. A view that other `people` overlap includes them as occluders."""
    person = people[person_index]
    track = scene.people[person_index]
    camera = scene.cameras[stream_index]
    views = build_views(person, frame_indices, track, camera, scene.body, settings)
    composites = {}
    occluders = {}
    for frame_index in frame_indices:
        matte, other_indices = _composite_occluders(people, person_index, frame_index)
        if other_indices:
            composites[frame_index] = matte
            key = stream_index, frame_index
            occluders[frame_index] = tuple((other, view_keys[other].index(key)) for other in other_indices)
    occluded_views = build_views(
        replace(person, mattes=composites), list(composites), track, camera, scene.body, settings
    )
    for frame_index, view in zip(composites, occluded_views, strict=True):
        row = frame_indices.index(frame_index)
        unoccluded_view = replace(views[row].to_coarse(), close_ups=())
        views[row] = replace(view, occluders=occluders[frame_index], unoccluded_view=unoccluded_view)
    return views


def _composite_occluders(
    people: Sequence[StreamObservations], person_index: int, frame_index: int
) -> tuple[Matte, list[int]]:
    """Paste the other `people` into one person's matte. Returns it and the indices of those who appear in it."""
    matte = people[person_index].mattes[frame_index]
    other_indices = []
    for other_index, other in enumerate(people):
        other_matte = other.mattes.get(frame_index)
        if other_index == person_index or not (other_matte and other_matte.is_overlapping(matte)):
            continue
        other_rgba = other_matte.to_window_of(matte)
        if other_rgba[:, :, 3].any():
            rgba = np.where(other_rgba[:, :, 3:] > matte.rgba[:, :, 3:], other_rgba, matte.rgba)
            # Where two people touch, their soft edges are complementary, so the alphas add.
            rgba[:, :, 3] = cv2.add(other_rgba[:, :, 3], matte.rgba[:, :, 3])
            matte = replace(matte, rgba=rgba)
            other_indices.append(other_index)
    return matte, other_indices
