"""The parametric body model and its skeleton."""

from splatkin.body.default import load_default_body
from splatkin.body.from_smpl import load_body
from splatkin.body.model import Body, Region, SkinnedPoints
from splatkin.body.skeleton import JOINT, JOINT_NAMES, PARENTS, Pose, Skeleton

__all__ = [
    "JOINT",
    "JOINT_NAMES",
    "PARENTS",
    "Body",
    "Pose",
    "Region",
    "Skeleton",
    "SkinnedPoints",
    "load_body",
    "load_default_body",
]
