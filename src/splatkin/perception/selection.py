"""Which people and frames of a capture to process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splatkin.arrays import sample_uniform_indices

_MAX_SILHOUETTE_COUNT = 900  # Over all streams, when every frame is tracked. Bounds time and memory.
_MIN_FRAMES_PER_STREAM = 24
_KEYPOINT_BUDGET_FACTOR = 4  # Keypoints are cheaper than mattes, so several streams share a larger budget of them.


@dataclass(frozen=True)
class Selection:
    person: int | Literal["all"] | None = None
    """Counted from the left from 1. None selects the most salient person, and "all" everyone who stays in view."""
    max_frames: int | None = None
    """The number of mattes to keep over all streams. None tracks every frame and keeps no mattes."""
    keep_all_masks: bool = False
    """Keep the detector's mask in every sampled frame, and not only in those that get a matte."""

    def select_frames(self, candidates: Sequence[int], stream_count: int) -> "FrameSelection":
        """Sample evenly among the frame indices `candidates`."""
        if self.max_frames is None:
            sampled = list(candidates)
            matte_count = max(_MAX_SILHOUETTE_COUNT // stream_count, 1)
        else:
            min_count = min(self.max_frames, _MIN_FRAMES_PER_STREAM)
            sample_count = min(self.max_frames, _KEYPOINT_BUDGET_FACTOR * self.max_frames // stream_count)
            sampled = sample_frames(candidates, max(sample_count, min_count))
            matte_count = max(self.max_frames // stream_count, min_count)
        return FrameSelection(sampled, sample_frames(sampled, matte_count), keep_mattes=self.max_frames is not None)


@dataclass(frozen=True)
class FrameSelection:
    """Ascending frame indices, the same in every stream."""

    sampled: list[int]  # The detector runs on these.
    matted: list[int]  # The subset that gets a matte and a silhouette.
    keep_mattes: bool  # If false, only the silhouettes are kept.


def sample_frames(frame_indices: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `frame_indices`."""
    return [frame_indices[position] for position in sample_uniform_indices(len(frame_indices), max_count)]
