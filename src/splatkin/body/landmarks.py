"""The points that detectors find and that bodies carry, in the one order that both use."""

import json
from importlib.resources import files

from splatkin.body.skeleton import SIDES

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "pinky", "index", "hip", "knee", "ankle", "heel", "big_toe")
BODY_NAMES = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in SIDES))
LANDMARK = {name: index for index, name in enumerate(BODY_NAMES)}

HAND_FINGERS = ("thumb", "index", "middle", "ring", "pinky")
"""A hand is its wrist, then three joints and the tip of each of these."""

FACE_VERTICES: dict[int, int] = dict(json.loads(files("splatkin.body").joinpath("face_landmarks.json").read_bytes()))
"""From points of MediaPipe's face mesh to Anny's vertices; made by recipes/face_landmarks.py."""

BODY = slice(0, len(BODY_NAMES))
LEFT_HAND = slice(BODY.stop, BODY.stop + 21)
RIGHT_HAND = slice(LEFT_HAND.stop, LEFT_HAND.stop + 21)
FACE = slice(RIGHT_HAND.stop, RIGHT_HAND.stop + len(FACE_VERTICES))
COUNT = FACE.stop
MIRROR_INDICES = (0, *(k + 1 if k % 2 else k - 1 for k in range(1, BODY.stop)))
"""Each body landmark's twin on the other side."""
