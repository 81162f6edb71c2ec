"""Training views of all sampled frames, for benchmarks that call the optimizer directly."""

from pathlib import Path

from torch import Tensor

from splatkin.body import load_default_body
from splatkin.capture import open_capture
from splatkin.perception import Selection, detect_people, estimate_cameras, extract_mattes
from splatkin.pipeline.models import load_models
from splatkin.track import METHODS, track_people
from splatkin.train import Settings, TrainingSet
from splatkin.train.view_builder import build_views


def build_tracked_views(
    path: Path, max_frames: int, settings: Settings, known_shape: Tensor | None = None
) -> TrainingSet:
    """Track the main person in at most `max_frames` of the capture at `path`, with the default body and models.

    The result has a view of every frame of the first stream that has a matte. None is held out for validation.
    """
    capture = open_capture(path)
    models = load_models()
    body = load_default_body()
    detections = detect_people(capture, Selection(max_frames=max_frames), models.detector)
    observations = extract_mattes(capture, detections, models.matting)
    cameras = estimate_cameras(capture, observations)
    scene = track_people(
        capture,
        observations,
        cameras,
        body,
        models.regressor,
        METHODS["boa"],
        settings.tracking,
        known_shape=known_shape,
    )
    [track] = scene.people
    stream_observations = observations[0][0]
    frame_indices = list(stream_observations.mattes)
    views = build_views(stream_observations, frame_indices, track, scene.cameras[0], body, settings)
    return TrainingSet(track.shape, track.get_poses(frame_indices), views)
