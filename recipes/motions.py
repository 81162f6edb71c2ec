"""Generate the built-in motions from the CMU Graphics Lab's motion capture."""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro

from splatkin import Motion
from splatkin.body import JOINT
from splatkin.body.mean_skeleton import RELAXED_ROTATIONS
from splatkin.motion.files import BUILT_IN_DIRECTORY
from splatkin.motion.ground import canonicalize_heading
from splatkin.motion.model import ANY_BODY

FPS = 30
# {name: (CMU's subject and trial, start frame, stop frame)}. Each clip starts and ends in similar poses, so it loops.
CLIPS = {"walk": ("002_01", 17, 83), "dance": ("005_02", 67, 265), "punch": ("002_05", 28, 202)}
_TOES = [JOINT["left_foot"], JOINT["right_foot"]]
_FIST_CURL_FACTOR = 5  # Relative to a relaxed hand.


def main(archive: Path, /) -> None:
    """Write the built-in motions into the package.

    Args:
        archive: cmu-30fps.tar.xz.
    """
    with tarfile.open(archive) as tar, tempfile.TemporaryDirectory() as directory:
        tar.extractall(directory, filter="data")
        for name, (trial, start, stop) in CLIPS.items():
            source = Motion.load(next(Path(directory).rglob(f"{trial}.bvh")))
            poses = canonicalize_heading(source.poses[start:stop], up=np.eye(3)[1])
            # The fingers were not captured, and the captured toe rotations are noise.
            curl_factor = _FIST_CURL_FACTOR if name == "punch" else 1
            poses.rotations[:, JOINT["jaw"] :] = RELAXED_ROTATIONS[JOINT["jaw"] :] * curl_factor
            poses.rotations[:, _TOES] = 0
            valid = torch.ones(len(poses.pelvis), dtype=torch.bool)
            arrays = Motion(poses, FPS, valid, ANY_BODY, grounded=True).to_arrays()
            arrays["poses"] = arrays["poses"].astype(np.float16)
            arrays["body"] = np.array(ANY_BODY)
            np.savez_compressed(BUILT_IN_DIRECTORY / f"{name}.npz", **arrays)


if __name__ == "__main__":
    tyro.cli(main)
