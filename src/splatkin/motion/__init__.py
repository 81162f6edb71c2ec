"""Pose sequences, their file formats, and retargeting from other skeletons."""

from splatkin.motion.model import Motion, convert_smpl_motion, read_motion, retarget_in_world_frame

__all__ = ["Motion", "convert_smpl_motion", "read_motion", "retarget_in_world_frame"]
