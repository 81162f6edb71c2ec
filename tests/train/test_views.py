"""The selection of frames to train on."""

import math

import cv2
import numpy as np
import torch

from splatkin import Pose
from splatkin.capture import Matte
from splatkin.train import choose_views
from splatkin_dev.samples import make_front_camera


def test_choose_views_takes_sharpest_frame_of_every_azimuth():
    noise = np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8)
    alpha = np.full((40, 40), 255, np.uint8)
    # Ten sharp frames of the front, then two each of a side and the back, of which one is less blurred.
    quarter_turns = [0] * 10 + [1, 1, 2, 2]
    blur_sizes = [1] * 10 + [9, 3, 3, 9]
    rotations = torch.zeros(14, 55, 3)
    rotations[:, 0, 1] = torch.tensor(quarter_turns) * math.pi / 2
    mattes = [Matte(0, 0, cv2.blur(np.dstack([noise, alpha]), (size, size))) for size in blur_sizes]
    mattes[4] = Matte(0, 0, np.dstack([(noise > 127) * np.uint8(255), alpha]))
    assert choose_views(mattes, Pose(rotations, torch.zeros(14, 3)), make_front_camera(), 3) == [4, 11, 12]
