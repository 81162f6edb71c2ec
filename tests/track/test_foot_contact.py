"""The sliding loss applies only to a foot that is static in the image."""

import torch

from splatkin.body import landmarks
from splatkin.body.landmarks import LANDMARK
from splatkin.track.losses.foot_contact import FootContacts
from splatkin.track.losses.keypoints import Keypoints

FRAME_COUNT = 30
LEFT_SOLE = [LANDMARK["left_heel"], LANDMARK["left_big_toe"]]
RIGHT_SOLE = [LANDMARK["right_heel"], LANDMARK["right_big_toe"]]


def test_sliding_loss_penalizes_depth_drift_only_for_static_foot():
    torch.manual_seed(0)
    times_s = torch.arange(FRAME_COUNT) / 30
    points_px = torch.randn(FRAME_COUNT, landmarks.COUNT, 2)
    points_px[:, RIGHT_SOLE, 0] += 300 * times_s[:, None]
    keypoints = Keypoints(points_px, torch.ones(FRAME_COUNT, landmarks.COUNT))
    contacts = FootContacts.from_keypoints([keypoints], [torch.full((FRAME_COUNT,), 200.0)], times_s)

    def compute_drift_loss(landmark_indices):
        points_m = torch.zeros(FRAME_COUNT, landmarks.COUNT, 3)
        points_m[:, landmark_indices, 2] = 0.5 * times_s[:, None]
        return contacts.compute_sliding_loss(points_m)

    assert compute_drift_loss(LEFT_SOLE) > 100
    assert compute_drift_loss(RIGHT_SOLE) < 0.1
