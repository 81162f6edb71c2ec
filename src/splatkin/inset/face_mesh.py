"""Indices into the 468 landmarks of MediaPipe's face mesh."""

CHIN_INDEX = 152
FOREHEAD_INDEX = 10
LANDMARK_INDEX_BY_KEYPOINT = {"nose": 4, "left_eye": 386, "right_eye": 159, "left_ear": 454, "right_ear": 234}
"""The landmark that corresponds to each of the body keypoints on the face."""
