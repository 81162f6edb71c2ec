"""The 3DPW dataset: frames with ground-truth joint positions for each person."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from splatkin.arrays import Array, check_shapes, check_values
from splatkin.camera import Camera
from splatkin.capture.directory import open_directory
from splatkin.capture.model import Stream
from splatkin.errors import SplatkinError
from splatkin.io.images import list_files
from splatkin.io.pickles import read_pickle
from splatkin.io.read import wrap_read_errors

_FPS = 30.0


@dataclass(frozen=True, eq=False)
class PersonSequence:
    """The frames and ground truth of one person in one sequence."""

    stream: Stream  # Its camera has only the intrinsics, because the real camera moves.
    joints_camera: Array  # (F, 24, 3) SMPL joints in each frame's camera space, in meters
    valid: Array  # (F,) bool


def read_person_sequences(root: Path, split: str = "test") -> list[PersonSequence]:
    """Read `split`, ordered by sequence name and then by person. `root` contains imageFiles and sequenceFiles."""
    split_directory = root / "sequenceFiles" / split
    paths = list_files(split_directory, {".pkl"}) if split_directory.is_dir() else []
    if not paths:
        raise SplatkinError(
            f"There are no sequences in {split_directory}. Give the directory that contains sequenceFiles."
        )
    return [sequence for path in paths for sequence in _read_sequence_file(path, root / "imageFiles" / path.stem)]


def _read_sequence_file(path: Path, image_directory: Path) -> list[PersonSequence]:
    """Return one entry per person in the annotation file `path`."""
    if not image_directory.is_dir():
        raise SplatkinError(
            f"{path} has no frames: {image_directory} is missing. Unpack imageFiles next to sequenceFiles."
        )
    stream = open_directory(image_directory)
    with wrap_read_errors(path, "a 3DPW sequence"):
        fields = read_pickle(path, "jointPositions", "campose_valid", "cam_poses", "cam_intrinsics")
        joints_world = np.array(fields["jointPositions"])
        valid = np.array(fields["campose_valid"])
        extrinsics = np.array(fields["cam_poses"])
        check_shapes(
            jointPositions=(joints_world, "P F 72"), campose_valid=(valid, "P F"), cam_poses=(extrinsics, "F 4 4")
        )
        joints_world = joints_world.astype(float)
        valid = valid.astype(float) > 0
        extrinsics = extrinsics.astype(float)
        check_values(joints_world[valid], extrinsics[valid.any(0)])
        if len(extrinsics) > len(stream):
            raise ValueError(f"it has {len(extrinsics)} frames, but {image_directory} has only {len(stream)}")
        camera_arrays = {
            "intrinsic": np.array(fields["cam_intrinsics"]),
            "width": np.array(stream.width),
            "height": np.array(stream.height),
        }
        camera = Camera.from_arrays(camera_arrays)
    stream = replace(stream, camera=camera, fps=_FPS, times_s=np.arange(len(stream)) / _FPS)
    joints_camera = joints_world.reshape(*valid.shape, 24, 3) @ extrinsics[:, :3, :3].mT + extrinsics[:, None, :3, 3]
    return [
        PersonSequence(stream, person_joints, person_valid)
        for person_joints, person_valid in zip(joints_camera, valid, strict=True)
    ]
