"""Live tracking with the default models."""

from splatkin.camera import Camera
from splatkin.option_types import Adaptation
from splatkin.pipeline.models import Models, load_models
from splatkin.track import Method, get_method
from splatkin.track.live import ImageTracker


class LiveTracker(ImageTracker):
    """Tracks one person in images as they arrive. Without `camera`, the default focal length is assumed."""

    def __init__(
        self,
        camera: Camera | None = None,
        *,
        person: int | None = None,
        adapt: Adaptation | Method = "boa",
        models: Models | None = None,
    ) -> None:
        method = get_method(adapt)
        models = models or load_models()
        super().__init__(models.detector, models.regressor, method, camera, person)
