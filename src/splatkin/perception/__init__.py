"""Keypoints and mattes from frames."""

from splatkin.perception.matte import cut_out
from splatkin.perception.observation import Detection, Detections
from splatkin.perception.observe import observe

__all__ = ["Detection", "Detections", "cut_out", "observe"]
