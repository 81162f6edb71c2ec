"""Load the CMU Graphics Lab's motion capture, retargeted from Character Creator's skeleton to SMPL-X's."""

import tarfile
import tempfile
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from splatkin.body import JOINT, Pose, Skeleton
from splatkin.body.mean_skeleton import MEAN_SKELETON, measure_leg_length
from splatkin.motion.bvh import read_bvh
from splatkin.motion.retarget import retarget_rig
from splatkin.motion.rig import Rig
from splatkin.track.losses.priors import MEAN_ROTATIONS
from splatkin.track.sparse_body import BODY_JOINT_COUNT

FPS = 30
_TOES = [JOINT["left_foot"], JOINT["right_foot"]]


def load_clips(archive: Path, skeleton: Skeleton) -> dict[str, Pose]:
    """Return the clips in `archive` by name, scaled to the legs of `skeleton`, with y up and the ground near y = 0."""
    with tarfile.open(archive) as tar, tempfile.TemporaryDirectory() as directory:
        tar.extractall(directory, filter="data")
        rigs = {path.stem: read_bvh(path) for path in sorted(Path(directory).rglob("*.bvh"))}
    clips: dict[str, Pose] = {}
    for _, names in groupby(rigs, lambda name: name.split("_")[0]):  # A name is SUBJECT_TRIAL.
        clips |= _retarget_subject({name: rigs[name] for name in names}, skeleton)
    return clips


def _retarget_subject(rigs: dict[str, Rig], skeleton: Skeleton) -> dict[str, Pose]:
    """Retarget one subject's `rigs` as a single animation.

    The files have no usable rest pose, so the retargeter calibrates on the motion. Marker placement differs between
    subjects, and one clip may have too few upright frames.
    """
    poses, _, _ = retarget_rig(_concatenate_rigs(list(rigs.values())))
    poses.rotations[:, BODY_JOINT_COUNT:] = MEAN_ROTATIONS[BODY_JOINT_COUNT:]  # The face and fingers were not captured.
    poses.rotations[:, _TOES] = 0  # The captured toe rotations are noise.
    pelvis = poses.pelvis * (measure_leg_length(skeleton.joints) / measure_leg_length(MEAN_SKELETON.joints))
    frame_counts = [len(rig.get_local_transforms(0)) for rig in rigs.values()]
    clips = map(Pose, poses.rotations.split(frame_counts), pelvis.split(frame_counts))
    return dict(zip(rigs, clips, strict=True))


def _concatenate_rigs(rigs: list[Rig]) -> Rig:
    """Concatenate the frames of `rigs`, matching joints by name. Some files have an extra root joint above the hips."""
    smallest_rig = min(rigs, key=lambda rig: len(rig.names))

    def get_local_transforms(joint: int) -> np.ndarray:
        is_root = smallest_rig.parents[joint] < 0
        transforms = []
        for rig in rigs:
            index = rig.names.index(smallest_rig.names[joint])
            transforms.append(
                rig.compute_world_transforms([index])[index] if is_root else rig.get_local_transforms(index)
            )
        return np.concatenate(transforms)

    return replace(smallest_rig, get_local_transforms=get_local_transforms)
