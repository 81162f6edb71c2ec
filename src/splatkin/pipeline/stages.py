"""The stages from a capture to a track, and on to avatars."""

from dataclasses import replace

import torch

from splatkin.arrays import Array
from splatkin.avatar import Avatar
from splatkin.body import Body, load_default_body
from splatkin.capture import Capture
from splatkin.errors import SplatkinError
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.motion import Motion
from splatkin.perception import (
    CaptureDetections,
    Selection,
    detect_people,
    estimate_cameras,
    extract_mattes,
    pair_cameras,
)
from splatkin.perception.shots import describe_shots
from splatkin.pipeline.models import Models, load_models
from splatkin.progress import log_message
from splatkin.track import METHODS, Method, RefinementSettings, SceneTrack, track_people
from splatkin.track.settings import DEFAULT_REFINEMENT
from splatkin.train import Settings, TrainingResult, TrainingSet, build_training_sets, train_avatars


def reconstruct_avatars(
    capture: Capture,
    selection: Selection,
    body: Body | None,
    models: Models,
    settings: Settings,
    device: torch.device,
    cache: StageCache = NO_CACHE,
) -> tuple[SceneTrack, list[TrainingSet], list[TrainingResult]]:
    """Run every stage. Only `cache` is written to."""
    detections = detect_people(capture, selection, models.detector, cache)
    observations = extract_mattes(capture, detections, models.matting)
    cameras = estimate_cameras(capture, observations)
    body = body or load_default_body()  # Its first use is slow, so unusable input must fail before this line.
    scene = track_people(
        capture, observations, cameras, body, models.regressor, METHODS["boa"], settings.tracking, cache
    )
    datasets = build_training_sets(observations, scene, settings)
    del detections, observations  # Frees the mattes before training.
    results = train_avatars(datasets, scene, settings, device, cache)
    return scene, datasets, results


def estimate_motion(
    capture: Capture,
    detections: CaptureDetections,
    body: Body | None,
    models: Models,
    times_s: Array | None = None,
    method: Method = METHODS["boa"],
    settings: RefinementSettings | None = None,
    cache: StageCache = NO_CACHE,
    avatar: Avatar | None = None,
) -> Motion:
    """Track the first person of `detections`, with the shape of `avatar` if given, and sample them at `times_s`."""
    if detections.shots:
        log_message(describe_shots(detections.shots, capture.primary))
    if max(detections.gains) > 1:
        log_message(f"The footage is underexposed, and was brightened {max(detections.gains):.1f} times.")
    observations = extract_mattes(capture, detections, models.matting)
    cameras = estimate_cameras(capture, observations)
    body = body or load_default_body()
    if avatar and (avatar.body, avatar.shape.shape) != (body.name, body.get_mean_shape().shape):
        raise SplatkinError(
            f"The avatar was made with the body {avatar.body}, and this is {body.name}. "
            "Use the same --body as for create, or give footage with a camera and poses."
        )
    settings = settings or DEFAULT_REFINEMENT
    known_shape = avatar.shape if avatar else None
    scene = track_people(capture, observations, cameras, body, models.regressor, method, settings, cache, known_shape)
    return scene.to_motion(scene.people[0], times_s)


def get_given_motion(capture: Capture) -> Motion | None:
    """Return the poses that come with `capture`, with its camera, if it has both."""
    stream = capture.primary
    return replace(stream.motion, camera=stream.camera) if stream.motion and stream.camera else None


def extract_motion(capture: Capture) -> Motion:
    """Return the given motion of `capture`, or else track its main person with the default models."""
    models = load_models()
    capture = pair_cameras(capture, models.detector)
    if motion := get_given_motion(capture):
        return motion
    return estimate_motion(capture, detect_people(capture, Selection(), models.detector), None, models)
