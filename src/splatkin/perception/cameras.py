"""The camera stage: a trajectory for each stream."""

from collections.abc import Sequence

from splatkin.camera import Camera, CameraTrajectory
from splatkin.capture import Capture
from splatkin.perception.observations import PersonObservations

# As a multiple of the image's longer side: between a phone's main camera and a portrait lens.
_DEFAULT_FOCAL_LENGTH = 1.2


def estimate_cameras(capture: Capture, observations: Sequence[PersonObservations]) -> tuple[CameraTrajectory, ...]:
    """Return each stream's trajectory at full resolution.

    A stream without a calibration is taken to be static, with a default focal length that tracking then refines.
    """
    trajectories = []
    for stream, stream_observations in zip(capture.streams, observations[0], strict=True):
        if stream.camera:
            trajectories.append(CameraTrajectory.from_camera(stream.camera))
            continue
        # Centered on the downscaled image, which may lack the last rows and columns.
        factor = stream_observations.downscale_factor
        camera = create_default_camera(stream.width // factor, stream.height // factor)
        trajectories.append(CameraTrajectory.from_camera(camera).upscale(factor, stream.width, stream.height))
    return tuple(trajectories)


def create_default_camera(width: int, height: int) -> Camera:
    return Camera.from_focal_length(_DEFAULT_FOCAL_LENGTH * max(width, height), width, height)
