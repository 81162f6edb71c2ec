"""The entries of a motion .npz that AMASS readers expect, such as the SMPL-X Blender add-on and aitviewer."""

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.body.skeleton import Pose, transform_poses
from splatkin.motion.smpl_parameters import SMPLX_PELVIS_M

# AMASS's split of "poses", as {key: joint count}.
_PART_KEYS = {"root_orient": 1, "pose_body": 21, "pose_jaw": 1, "pose_eye": 2, "pose_hand": 30}
AMASS_KEYS = (
    "poses",
    *_PART_KEYS,
    "trans",  # (F, 3): SMPL-X's translation
    "betas",
    "gender",
    "surface_model_type",
    "mocap_frame_rate",  # The spelling of AMASS's SMPL-X files.
    "mocap_framerate",  # The spelling of its SMPL+H files, and the only one that aitviewer reads.
)

_BETA_COUNT = 16
_Z_UP_FROM_Y_UP = torch.tensor([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
_FPS_ROUNDING_TOLERANCE = 1e-6


def encode_amass_arrays(poses: Pose, fps: float) -> dict[str, Array]:
    """Return the entries of `AMASS_KEYS`, which have z up, for `poses` with y up and the ground at y = 0."""
    poses = transform_poses(poses, _Z_UP_FROM_Y_UP)
    parts = poses.rotations.split(list(_PART_KEYS.values()), 1)
    if abs(fps - round(fps)) < _FPS_ROUNDING_TOLERANCE:
        fps = round(fps)  # The Blender add-on truncates the rate, and by default rejects one below 30.
    return {
        "poses": poses.rotations.flatten(1).numpy(),
        **{key: part.flatten(1).numpy() for key, part in zip(_PART_KEYS, parts, strict=True)},
        "trans": poses.pelvis.numpy() - np.array(SMPLX_PELVIS_M, np.float32),
        "betas": np.zeros(_BETA_COUNT),
        "gender": np.array("neutral"),
        "surface_model_type": np.array("smplx"),
        "mocap_frame_rate": np.array(fps, float),
        "mocap_framerate": np.array(fps, float),
    }
