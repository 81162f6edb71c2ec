"""Read and retarget the file formats that store an animated skeleton."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splatkin.arrays import Array, check_values
from splatkin.body.skeleton import Pose
from splatkin.motion.bvh import read_bvh
from splatkin.motion.joint_matching import read_joint_map
from splatkin.motion.retarget import retarget_rig

RIG_SUFFIXES = (".bvh", ".glb", ".vrma")
CLIP_SUFFIXES = (".glb", ".vrma")
"""The suffixes of the formats that can hold several animations, of which file.glb#clip selects one."""


@dataclass(frozen=True, eq=False)
class RigMotion:
    """A rig's animation on SMPL-X's joints: in the file's axes, and in meters at the mean skeleton's size."""

    poses: Pose
    fps: float
    default_up: Array  # (3,): the format's up direction if it has one, else the rest pose's, else +y. It may be wrong.


def read_rig_motion(path: Path, clip: str | None, joint_map_path: Path | None) -> RigMotion:
    """Read and retarget the animation `clip` of `path`, whose suffix is in `RIG_SUFFIXES`.

    `joint_map_path` is a JSON file that maps SMPL-X's joint names to the rig's. Call this inside `wrap_read_errors`.
    """
    joint_map = read_joint_map(joint_map_path) if joint_map_path else None
    if path.suffix.lower() == ".bvh":
        rig = read_bvh(path)
        poses, default_up, _ = retarget_rig(rig, joint_map)
    else:
        from splatkin.motion.gltf import read_glb  # pygltflib is slow to import.

        rig = read_glb(path, clip)
        poses, _, _ = retarget_rig(rig, joint_map)
        default_up = np.eye(3)[1]  # glTF specifies y up.
    check_values(poses.rotations, poses.pelvis)
    return RigMotion(poses, rig.fps, default_up)
