"""The tracking stage: a shape and poses for each person."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from splatkin.body import Body, Pose
from splatkin.camera import CameraTrajectory
from splatkin.capture import Capture
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.perception import PersonObservations
from splatkin.track.model import PersonTrack, SceneTrack
from splatkin.track.refine import track_person
from splatkin.track.regressors.model import BodyRegressor
from splatkin.track.settings import Method, RefinementSettings


def track_people(
    capture: Capture,
    observations: Sequence[PersonObservations],
    cameras: Sequence[CameraTrajectory],
    body: Body,
    regressor: BodyRegressor,
    method: Method,
    settings: RefinementSettings,
    cache: StageCache = NO_CACHE,
    known_shape: Tensor | None = None,
) -> SceneTrack:
    """Track each person in turn. Without a calibration, the first person determines the focal length for all."""
    primary = capture.primary
    factors = [stream.downscale_factor for stream in observations[0]]
    downscaled = [camera.downscale(factor) for camera, factor in zip(cameras, factors, strict=True)]
    people = []
    for index, person in enumerate(observations):
        fit_focal = index == 0 and primary.camera is None
        compute = partial(track_person, person, downscaled, body, regressor, method, settings, fit_focal, known_shape)
        track, intrinsic = cache.load_or_compute(f"track of person {index + 1}", compute, PersonTrack, Pose)
        people.append(track)
        if fit_focal:
            downscaled[0] = replace(downscaled[0], intrinsic=intrinsic)
            cameras = [downscaled[0].upscale(factors[0], primary.width, primary.height), *cameras[1:]]
    return SceneTrack(body, tuple(people), tuple(cameras), primary.times_s, primary.fps)
