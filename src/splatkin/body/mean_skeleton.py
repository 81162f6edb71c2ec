"""The default body's mean skeleton, rounded to millimeters, for motions that have no skeleton."""

import torch
from torch import Tensor

from splatkin.body.skeleton import JOINT, JOINT_NAMES, SIDES, Skeleton, get_part_name

# The center and left joints. The right joints are their mirror images.
_JOINTS_MM = {
    "pelvis": (0, 952, 0), "spine1": (0, 1070, -28), "spine2": (0, 1184, -41), "spine3": (0, 1252, -52),
    "neck": (0, 1473, -30), "head": (0, 1554, -14), "jaw": (0, 1581, 14), "eye": (29, 1615, 79),
    "hip": (110, 908, -12), "knee": (110, 509, -20), "ankle": (97, 76, -59), "foot": (111, 25, 87),
    "collar": (64, 1410, -10), "shoulder": (180, 1404, -20), "elbow": (447, 1393, -41), "wrist": (686, 1398, -41),
    "index1": (795, 1393, -13), "index2": (822, 1391, -11), "index3": (846, 1389, -9),
    "middle1": (794, 1393, -41), "middle2": (829, 1390, -42), "middle3": (858, 1388, -44),
    "pinky1": (777, 1382, -79), "pinky2": (798, 1381, -89), "pinky3": (812, 1380, -95),
    "ring1": (787, 1390, -61), "ring2": (818, 1388, -67), "ring3": (843, 1386, -72),
    "thumb1": (725, 1396, -15), "thumb2": (737, 1378, 9), "thumb3": (762, 1362, 32),
}  # fmt: skip
_MIRROR_SIGNS = torch.tensor([-1.0 if name.startswith("right") else 1.0 for name in JOINT_NAMES])
_FINGER_CURL_RAD = 0.25
_IS_CURLED = torch.tensor([JOINT[name] >= JOINT["left_index1"] and "thumb" not in name for name in JOINT_NAMES])
_LEG_JOINTS = [[JOINT[f"{side}_{part}"] for part in ("hip", "knee", "ankle")] for side in SIDES]

MEAN_SKELETON = Skeleton(torch.tensor([_JOINTS_MM[get_part_name(name)] for name in JOINT_NAMES]) / 1000)
MEAN_SKELETON.joints[:, 0] *= _MIRROR_SIGNS

RELAXED_ROTATIONS = torch.zeros(len(JOINT_NAMES), 3)
"""Default rotation vectors for joints that a motion does not animate: zero, except for slightly curled fingers."""
RELAXED_ROTATIONS[:, 2] = -_FINGER_CURL_RAD * _MIRROR_SIGNS * _IS_CURLED


def measure_leg_length(joints: Tensor) -> float:
    """Return the thigh length plus the shin length, averaged over both legs, of (J, 3) `joints` in any pose."""
    legs = joints[torch.tensor(_LEG_JOINTS)]
    return float(legs.diff(dim=1).norm(dim=2).sum()) / 2
