"""The replaceable models of the pipeline."""

from dataclasses import dataclass

from splatkin.perception import KeypointDetector, Matting
from splatkin.perception.backends.mediapipe import MediaPipeDetector
from splatkin.perception.matting.color_matting import ColorMatting
from splatkin.track import BodyRegressor
from splatkin.track.regressors.keypoint_mlp import load_keypoint_regressor


@dataclass(frozen=True, eq=False)
class Models:
    detector: KeypointDetector
    matting: Matting
    regressor: BodyRegressor


def load_models() -> Models:
    """Return the default models. The detector fetches and loads its networks on first use."""
    return Models(MediaPipeDetector(), ColorMatting(), load_keypoint_regressor())
