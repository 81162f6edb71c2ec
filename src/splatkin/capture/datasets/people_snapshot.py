"""The PeopleSnapshot dataset, in its original layout and as preprocessed by InstantAvatar."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from splatkin.capture.calibration import Calibration, apply_calibration
from splatkin.capture.directory import drop_leading_pose
from splatkin.capture.model import Frame, Stream
from splatkin.capture.video import open_video
from splatkin.errors import SplatkinError
from splatkin.io.pickles import read_pickle
from splatkin.io.read import check_unpacked_size, read_npz, wrap_read_errors
from splatkin.motion import convert_smpl_motion
from splatkin.option_types import Split

# InstantAvatar's splits. The last training frame of female-4-casual is 332, so frame 335 is only in the test split.
SPLITS = {
    "male-3-casual": {"train": range(0, 456, 4), "test": range(456, 676, 4)},
    "male-4-casual": {"train": range(0, 660, 6), "test": range(660, 873, 6)},
    "female-3-casual": {"train": range(0, 446, 4), "test": range(446, 648, 4)},
    "female-4-casual": {"train": range(0, 336, 4), "test": range(335, 524, 4)},
}


def open_raw_people_snapshot(root: Path) -> Stream:
    """Open a subject in the original layout: a video, camera.pkl, and optional HDF5 files of masks and poses."""
    video_paths = sorted(root.glob("[!.]*.mp4"))
    if len(video_paths) != 1:
        raise SplatkinError(
            f"{root} has a camera.pkl and {len(video_paths)} .mp4 files. Keep only the subject's video there."
        )
    stream = open_video(video_paths[0])
    camera_path = root / "camera.pkl"
    calibration = _read_calibration(camera_path, root.name)
    masks_path = root / "masks.hdf5"
    if masks_path.exists():
        stream = _add_masks(stream, masks_path)
    poses_path = root / "reconstructed_poses.hdf5"
    if poses_path.exists():
        with wrap_read_errors(poses_path, "PeopleSnapshot's poses"), h5py.File(poses_path) as file:
            row_count = len(stream) + 2  # Enough to distinguish one surplus pose from several.
            thetas = _get_dataset(file, "pose", row_count)[:row_count]
            translations = _get_dataset(file, "trans", row_count)[:row_count]
            motion = drop_leading_pose(convert_smpl_motion(thetas, translations, stream.fps), len(stream), poses_path)
        motion = replace(motion, poses=motion.poses[: len(stream)], valid=motion.valid[: len(stream)])
        stream = replace(stream.select_frames(range(len(motion))), motion=motion)
    files = [*stream.files, camera_path, masks_path, poses_path]
    return replace(apply_calibration(stream, calibration), path=root, files=files)


def select_split(stream: Stream, split: Split) -> Stream:
    """Return the frames of `split`, with the refined poses in poses/ if present.

    A `stream` that is not the complete sequence of a subject in `SPLITS` is returned unchanged.
    """
    if split == "all":
        return stream
    root = stream.path
    splits = SPLITS.get(root.resolve().name) or SPLITS.get(root.name)
    if not splits:
        if any(root.glob("poses/anim_nerf_*.npz")) or (root / "camera.pkl").exists():
            warnings.warn(f"{root} is not named as one of the benchmark's subjects, so it has no split.", stacklevel=2)
        return stream
    if len(stream) <= splits["test"][-1]:
        return stream
    stream = stream.select_frames(splits[split])
    for path in (root / "poses" / f"anim_nerf_{split}.npz", root / "poses" / f"{split}.npz"):
        if path.exists():
            with wrap_read_errors(path, "a split's poses"):
                arrays = read_npz(path, "global_orient", "body_pose", "transl")
                thetas = np.hstack([arrays["global_orient"], arrays["body_pose"]])
                motion = convert_smpl_motion(thetas, arrays["transl"], stream.fps)
                if len(motion) != len(stream):
                    raise ValueError(f"it has {len(motion)} poses for {len(stream)} frames")
            return replace(stream, motion=motion, files=[*stream.files, path])
    return stream


def _read_calibration(path: Path, camera_name: str) -> Calibration:
    with wrap_read_errors(path, "a PeopleSnapshot camera"):
        fields = read_pickle(path, "camera_f", "camera_c", "camera_k", "camera_rt", "camera_t")
        fx, fy = fields["camera_f"]
        cx, cy = fields["camera_c"]
        return Calibration.from_parameters(
            name=camera_name,
            intrinsic=[fx, 0, cx, 0, fy, cy, 0, 0, 1],
            distortion=fields["camera_k"],
            rotation=fields["camera_rt"],
            translation=fields["camera_t"],
        )


def _get_dataset(file: h5py.File, name: str, row_count: int) -> h5py.Dataset:
    """Return the numeric dataset `name`, after checking that `row_count` rows of it are safe to read at once.

    HDF5 fills in values that are not stored, so a small file can declare a huge array. It can also link to other files.
    """
    if name not in list(file):
        raise KeyError(name)
    is_hard_link = isinstance(file.get(name, getlink=True), h5py.HardLink)
    if not is_hard_link or file[name].external or file[name].is_virtual:
        raise ValueError(f"the dataset {name!r} must be stored inline, but it is a link, external or virtual")
    dataset = file[name]
    if dataset.dtype.kind not in "biuf":
        raise ValueError(f"the dataset {name!r} must be numeric, got {dataset.dtype}")
    check_unpacked_size([(row_count, *dataset.shape[1:]), dataset.chunks or ()], item_bytes=8)
    return dataset


def _add_masks(stream: Stream, path: Path) -> Stream:
    """Return `stream` with the masks in the HDF5 file `path`, trimmed to the frames that have one."""
    with wrap_read_errors(path, "PeopleSnapshot's masks"), h5py.File(path) as file:
        mask_count, *mask_shape = _get_dataset(file, "masks", 1).shape
        if not mask_count:
            raise ValueError("the dataset 'masks' is empty")
        frame_shape = [stream.height, stream.width]
        if mask_shape != frame_shape:
            raise ValueError(f"each mask must have the shape of the video frames, {frame_shape}, got {mask_shape}")

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        with wrap_read_errors(path, "PeopleSnapshot's masks"), h5py.File(path) as file:
            for frame in stream.read(indices):
                yield replace(frame, mask=np.uint8(255) * (file["masks"][frame.index] > 0))

    return replace(stream, read=read_frames, has_masks=True).select_frames(range(min(mask_count, len(stream))))
