"""The ZJU-MoCap dataset, with the split of Neural Body."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.body import Pose
from splatkin.body.skeleton import apply_pose_delta, rotvec_to_rotmat
from splatkin.capture.calibration import Calibration, apply_calibration
from splatkin.capture.directory import open_image_sequence
from splatkin.capture.model import Capture, join_streams
from splatkin.io.images import decode_image
from splatkin.io.pickles import read_pickle
from splatkin.io.read import wrap_read_errors
from splatkin.motion import Motion, convert_smpl_motion
from splatkin.motion.smpl_parameters import SMPL_PELVIS_M
from splatkin.option_types import Split

_FPS = 30.0
_TEST_FRAME_STEP = 30
_TRAINING_CAMERAS = (0, 6, 12, 18)
_DEFAULT_FRAME_RANGE = slice(0, 300)
_FRAME_RANGES = {
    "CoreView_313": slice(0, 60),
    "CoreView_315": slice(0, 400),
    "CoreView_390": slice(700, 1000),
    "CoreView_396": slice(810, 1350),
}


def open_zju_mocap(root: Path, split: Split) -> Capture:
    """Open the subject in `root`. The "train" `split` has four cameras; "test" has every 30th frame of the others."""
    frame_step = _TEST_FRAME_STEP if split == "test" else 1
    fps = _FPS / frame_step
    annotations_path = root / "annots.npy"
    with wrap_read_errors(annotations_path, "ZJU-MoCap's annotations"):
        annotations = read_pickle(annotations_path, "cams", "ims", skipped_keys={"kpts2d"})
        cameras = annotations["cams"]
        names_by_frame = [list(frame["ims"]) for frame in annotations["ims"]]
        calibrations = [
            Calibration.from_parameters(str(index), intrinsic, distortion, rotation, np.divide(translation_mm, 1000))
            for index, (intrinsic, distortion, rotation, translation_mm) in enumerate(
                zip(cameras["K"], cameras["D"], cameras["R"], cameras["T"], strict=True)
            )
        ]
        camera_indices = list(range(len(calibrations)))
        if split != "all":
            names_by_frame = names_by_frame[_FRAME_RANGES.get(root.resolve().name, _DEFAULT_FRAME_RANGE)][::frame_step]
            camera_indices = [index for index in camera_indices if (index in _TRAINING_CAMERAS) == (split == "train")]
        if not (names_by_frame and camera_indices):
            raise ValueError(f"the split {split} has {len(names_by_frame)} frames and {len(camera_indices)} cameras")
        for names in names_by_frame:
            if len(names) != len(calibrations):
                raise ValueError(f"each frame must list {len(calibrations)} images, one per camera, got {len(names)}")
        frame_numbers = [_parse_frame_number(names[0]) for names in names_by_frame]
        paths_by_camera = {
            index: [_parse_relative_path(names[index]) for names in names_by_frame] for index in camera_indices
        }

    pose_directory = root / ("new_params" if (root / "new_params").is_dir() else "params")
    pose_paths = [pose_directory / f"{number}.npy" for number in frame_numbers]
    motion = _read_motion(pose_paths, fps)
    mask_directory = root / "mask_cihp"
    has_masks = mask_directory.is_dir()
    streams = {}
    for index, relative_paths in paths_by_camera.items():
        image_paths = [root / path for path in relative_paths]
        mask_paths = [(mask_directory / path).with_suffix(".png") for path in relative_paths] if has_masks else []
        stream = open_image_sequence(root, image_paths, mask_paths, fps, _read_part_labels_as_mask)
        streams[f"camera_{index:02d}"] = replace(apply_calibration(stream, calibrations[index]), motion=motion)
    return join_streams(root, streams, [annotations_path, *pose_paths])


def _parse_frame_number(image_name: str) -> int:
    """Return the number of the pose file for `image_name`: its stem, or for two subjects the stem's fifth field."""
    fields = Path(image_name).stem.split("_")
    return int(fields[4] if len(fields) > 4 else fields[0])


def _parse_relative_path(image_name: str) -> Path:
    """Return `image_name` as a path. Raise ValueError unless it names a file inside the dataset directory."""
    path = Path(image_name)
    if path.anchor or ".." in path.parts or not path.name:
        raise ValueError(f"image paths must be inside its directory, got {image_name!r}")
    return path


def _read_part_labels_as_mask(path: Path) -> Array:
    """Return an (H, W) uint8 mask that is 255 wherever the part segmentation in `path` has a nonzero label."""
    return np.where(decode_image(path, cv2.IMREAD_COLOR).any(2), np.uint8(255), np.uint8(0))


def _read_motion(paths: list[Path], fps: float) -> Motion:
    """Read one pose from each of `paths`. Their `Rh` rotates the body about the origin, not the pelvis as in SMPL."""
    rows = []
    for path in paths:
        with wrap_read_errors(path, "a ZJU-MoCap pose"):
            fields = read_pickle(path, "poses", "Rh", "Th")
            rows.append((np.reshape(fields["poses"], 72), np.reshape(fields["Rh"], 3), np.reshape(fields["Th"], 3)))
    with wrap_read_errors(paths[0].parent, "ZJU-MoCap's poses"):
        thetas, global_rotations, translations = map(np.stack, zip(*rows, strict=True))
        motion = convert_smpl_motion(thetas, translations, fps)
        global_thetas = np.pad(global_rotations, ((0, 0), (0, 69)))
        global_poses = convert_smpl_motion(global_thetas, 0 * translations, fps).poses
    rest_pelvis = global_poses.pelvis.new_tensor(SMPL_PELVIS_M)
    pelvis_offsets = rotvec_to_rotmat(global_poses.rotations[:, 0]) @ rest_pelvis - rest_pelvis
    return replace(motion, poses=apply_pose_delta(Pose(global_poses.rotations, pelvis_offsets), motion.poses))
