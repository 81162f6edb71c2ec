"""The NeuMan dataset. Its camera moves, so each pose is converted to that frame's camera space, for a static camera."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatkin.arrays import Array, check_values
from splatkin.capture.calibration import Calibration, apply_calibration
from splatkin.capture.directory import open_image_sequence, read_mask
from splatkin.capture.model import Stream
from splatkin.errors import SplatkinError
from splatkin.io.images import decode_image, list_files, list_frames
from splatkin.io.read import read_npz, read_text, wrap_read_errors
from splatkin.motion import Motion, convert_smpl_motion
from splatkin.option_types import Split

_FPS = 10.0  # The dataset does not state a frame rate. This one only affects the weight of the smoothness prior.
_MIN_SPLIT_FRAMES = 10  # A shorter sequence is not split.
_FRAMES_PER_HELD_OUT_FRAME = 5
# For each COLMAP camera model, the indices in its parameters of fx, fy, cx, cy and OpenCV's distortion coefficients.
_COLMAP_PARAMETER_INDICES = {
    "SIMPLE_PINHOLE": (0, 0, 1, 2),
    "PINHOLE": (0, 1, 2, 3),
    "SIMPLE_RADIAL": (0, 0, 1, 2, 3),
    "RADIAL": (0, 0, 1, 2, 3, 4),
    "OPENCV": tuple(range(8)),
}


def open_neuman(root: Path, split: Split) -> Stream:
    """Open the sequence in `root`, with the poses and masks of the HUGS release if present, otherwise without poses."""
    image_paths = list_frames(root)
    frame_count = len(image_paths)
    hugs_mask_directory = root / "4d_humans" / "sam_segmentations"
    if hugs_mask_directory.is_dir():
        mask_paths = list_files(hugs_mask_directory, {".png"})
        mask_reader = read_mask
    else:
        mask_paths = [root / "segmentations" / path.name for path in image_paths]
        mask_reader = _read_inverted_mask
    if len(mask_paths) != frame_count:
        raise SplatkinError(f"{root} has {frame_count} images but {len(mask_paths)} masks. Give one for each image.")
    stream = open_image_sequence(root, image_paths, mask_paths, _FPS, mask_reader)
    poses_path = root / "4d_humans" / "smpl_optimized_aligned_scale.npz"
    motion = _read_motion(poses_path, root / "sparse" / "images.txt", image_paths) if poses_path.exists() else None
    stream = apply_calibration(stream, _read_calibration(root / "sparse" / "cameras.txt"))
    stream = replace(stream, motion=motion, files=[*stream.files, poses_path, *sorted(root.glob("sparse/*.txt"))])
    if split == "all" or frame_count < _MIN_SPLIT_FRAMES:
        return stream
    held_out_step = frame_count // (frame_count // _FRAMES_PER_HELD_OUT_FRAME)
    held_out_frames = range(held_out_step // 2, frame_count, held_out_step)
    if split == "test":
        return stream.select_frames(held_out_frames[: len(held_out_frames) // 2])  # The rest are validation frames.
    return stream.select_frames([index for index in range(frame_count) if index not in held_out_frames])


def _read_inverted_mask(path: Path) -> Array:
    return 255 - decode_image(path, cv2.IMREAD_GRAYSCALE)


def _read_colmap_rows(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each line of `path`, skipping blank lines and comments."""
    return [line.split() for line in read_text(path).splitlines() if line.strip()[:1] not in ("", "#")]


def _read_calibration(path: Path) -> Calibration:
    """Read the intrinsics of the single camera in COLMAP's cameras.txt. The extrinsic is the identity."""
    with wrap_read_errors(path, "COLMAP's cameras"):
        rows = _read_colmap_rows(path)
        if len(rows) != 1:
            raise ValueError(f"it must have one camera, got {len(rows)}")
        if len(rows[0]) < 5:
            raise ValueError(
                f"a camera must have an ID, model, width, height and parameters, got {len(rows[0])} fields"
            )
        name, model, width, height, *parameters = rows[0]
        indices = _COLMAP_PARAMETER_INDICES.get(model.upper())
        if indices is None:
            raise ValueError(f"the camera model must be {' or '.join(_COLMAP_PARAMETER_INDICES)}, got {model!r}")
        if len(parameters) != max(indices) + 1:
            raise ValueError(f"the camera model {model} must have {max(indices) + 1} parameters, got {len(parameters)}")
        fx, fy, cx, cy, *distortion = (float(parameters[index]) for index in indices)
        distortion += [0.0] * (4 - len(distortion))
        intrinsic = [fx, 0, cx - 0.5, 0, fy, cy - 0.5, 0, 0, 1]  # COLMAP puts pixel centers at half-integers.
        calibration = Calibration.from_parameters(name, intrinsic, distortion, np.zeros(3), np.zeros(3))
        return replace(calibration, size_px=(int(width), int(height)))


def _read_motion(poses_path: Path, extrinsics_path: Path, image_paths: list[Path]) -> Motion:
    """Read the SMPL poses in `poses_path`, and transform each by its camera in `extrinsics_path` (images.txt)."""
    with wrap_read_errors(extrinsics_path, "COLMAP's images"):
        # The rows of 2D points also get entries, but their keys match no image name.
        extrinsics_by_name = {" ".join(row[9:]): row[1:8] for row in _read_colmap_rows(extrinsics_path)}
        extrinsics = np.array([extrinsics_by_name[path.name] for path in image_paths], float)
        check_values(extrinsics)
        camera_rotations = Rotation.from_quat(extrinsics[:, :4], scalar_first=True)
        camera_translations = extrinsics[:, 4:]
    with wrap_read_errors(poses_path, "NeuMan's poses"), np.errstate(all="ignore"):
        arrays = read_npz(poses_path, "global_orient", "body_pose", "transl", "scale")
        check_values(*arrays.values())
        # The body is scaled to COLMAP's units, so dividing by its scale gives meters.
        scales = arrays["scale"].reshape(-1, 1)
        root_rotations = camera_rotations * Rotation.from_rotvec(arrays["global_orient"])
        rest_thetas = np.zeros((len(extrinsics), 72))
        pelvis_world = convert_smpl_motion(rest_thetas, arrays["transl"] / scales, _FPS).poses.pelvis
        thetas = np.hstack([root_rotations.as_rotvec(), arrays["body_pose"]])
        motion = convert_smpl_motion(thetas, np.zeros_like(camera_translations), _FPS)
        pelvis_camera = pelvis_world.new_tensor(
            camera_rotations.apply(pelvis_world.numpy()) + camera_translations / scales
        )
        check_values(pelvis_camera)
        return replace(motion, poses=replace(motion.poses, pelvis=pelvis_camera))
