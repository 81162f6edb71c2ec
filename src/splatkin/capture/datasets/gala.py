"""The GalaBasketball dataset. It uses Unity's left-handed axes, so poses and cameras (not images) are mirrored in x."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatkin.arrays import Array, check_values
from splatkin.capture.calibration import Calibration, apply_calibration
from splatkin.capture.directory import infer_frame_step, open_image_sequence, read_mask
from splatkin.capture.model import Capture, Frame, Stream, join_streams
from splatkin.errors import SplatkinError
from splatkin.io.images import decode_image, list_files
from splatkin.io.read import read_text, wrap_read_errors
from splatkin.limits import MAX_CALIBRATION_BYTES
from splatkin.motion import Motion, retarget_in_world_frame
from splatkin.motion.rig import Rig, check_rig_size, infer_joint_names, make_transforms
from splatkin.option_types import Split

_MIRROR_X = np.diag([-1.0, 1, 1, 1])
_FPS = 30.0
_CAMERA_SPLITS = {"train": slice(6), "test": slice(6, None)}
_FRAME_SPLITS = {
    "idle": {"train": slice(0, 100, 2), "test": slice(0, 100, 2)},
    "turn": {"train": slice(0, 100, 2), "test": slice(0, 100, 2)},
    "shot": {"train": slice(0, 80, 2), "test": slice(0, 80, 2)},
    "dribble": {"train": slice(0, 60, 2), "test": slice(0, 60, 2)},
    "block": {"train": slice(0, 80, 2), "test": slice(0, 80)},
    "boxout": {"train": slice(0, 142, 2), "test": slice(0, 142)},
    "match": {"train": slice(0, 250, 6), "test": slice(0, 250)},
}
_FOREGROUND_THRESHOLD = 8  # The difference from the background in any channel, out of 255.
_MIN_SHADOW_BRIGHTNESS = 0.4  # Relative to the unshadowed background.


def open_gala(root: Path, split: Split) -> Capture:
    """Open the scene in `root`. The "train" `split` has the first six cameras, and "test" has the others.

    A scene that is not listed in `_FRAME_SPLITS` has all its frames in every split.
    """
    frame_slice = _FRAME_SPLITS.get(root.resolve().name, {}).get(split, slice(None))
    pose_paths = list_files(root / "pose", {".txt"})[frame_slice]
    camera_paths = list_files(root / "camera", {".txt"})[_CAMERA_SPLITS.get(split, slice(None))]
    if not (pose_paths and camera_paths):
        raise SplatkinError(
            f"{root} has {len(pose_paths)} poses and {len(camera_paths)} cameras in the split {split}, "
            "but needs at least one of each. Try --split all."
        )
    fps = _FPS / infer_frame_step(pose_paths)
    model_directory = root / "model" if (root / "model").is_dir() else root.absolute().parent / "model"
    motions = _read_motions(model_directory, pose_paths, fps)
    streams = {}
    for camera_path in camera_paths:
        camera_name = camera_path.stem
        image_paths = [root / camera_name / f"{path.stem}.png" for path in pose_paths]
        mask_paths = [path.with_stem(f"{path.stem}_mask") for path in image_paths]
        stream = open_image_sequence(root, image_paths, mask_paths if mask_paths[0].exists() else [], fps, read_mask)
        if not stream.has_masks:
            stream = _add_background_subtraction_masks(stream, root / "bg" / f"{camera_name}.png")
        stream = apply_calibration(stream, _read_calibration(camera_path))
        streams[f"camera_{camera_name}"] = replace(stream, motion=motions[0], people=motions)
    return join_streams(root, streams, [*pose_paths, *camera_paths, *sorted(model_directory.glob("*.txt"))])


def _read_rows(path: Path) -> list[list[float]]:
    """Read one row of comma-separated numbers from each non-blank line of `path`."""
    lines = read_text(path, MAX_CALIBRATION_BYTES).splitlines()
    rows = [[float(value) for value in line.split(",")] for line in lines if line.strip()]
    check_values(np.concatenate([[], *rows]))
    return rows


def _read_calibration(path: Path) -> Calibration:
    with wrap_read_errors(path, "a GalaBasketball camera"), np.errstate(divide="ignore", invalid="ignore"):
        (vertical_fov_deg, width, height), position, quat_xyzw, _ = _read_rows(path)
        focal_px = height / (2 * np.tan(np.radians(vertical_fov_deg) / 2))
        rotation = Rotation.from_quat(quat_xyzw).as_matrix().T
        # Unity's camera has y up, and OpenCV's has y down.
        extrinsic = np.diag([1, -1, 1]) @ np.column_stack([rotation, -rotation @ position]) @ _MIRROR_X
        intrinsic = [focal_px, 0, (width - 1) / 2, 0, focal_px, (height - 1) / 2, 0, 0, 1]
        calibration = Calibration.from_parameters(path.stem, intrinsic, np.zeros(4), extrinsic[:, :3], extrinsic[:, 3])
        return replace(calibration, size_px=(int(width), int(height)))


def _read_local_transforms(path: Path, joint_count: int) -> Array:
    """Return (people, `joint_count`, 4, 4): the transform of each joint relative to its parent."""
    with wrap_read_errors(path, "a GalaBasketball pose"):
        positions, angles_deg, _ = np.reshape(_read_rows(path), (-1, 3, 3)).swapaxes(0, 1)
        rotations = Rotation.from_euler("YXZ", angles_deg[:, [1, 0, 2]], degrees=True).as_matrix()
        return (_MIRROR_X @ make_transforms(rotations, positions) @ _MIRROR_X).reshape(-1, joint_count, 4, 4)


def _read_motions(model_directory: Path, pose_paths: list[Path], fps: float) -> tuple[Motion, ...]:
    """Return one motion per person, from the skeleton in `model_directory` and one of `pose_paths` per frame."""
    parents_path = model_directory / "jointParent.txt"
    with wrap_read_errors(parents_path, "GalaBasketball's joints"):
        parents = [-1, *(int(parent) for [parent] in _read_rows(parents_path)[1:])]
        check_rig_size(len(parents), len(pose_paths))
        for joint, parent in enumerate(parents[1:], 1):
            if not 0 <= parent < joint:
                raise ValueError(f"the parent of joint {joint} must be an earlier joint, got {parent}")
    with wrap_read_errors(model_directory, "GalaBasketball's skeleton"):
        [local_rest] = _read_local_transforms(model_directory / "tpose.txt", len(parents))
        world_rest = local_rest.copy()
        for joint, parent in enumerate(parents[1:], 1):
            world_rest[joint] = world_rest[parent] @ local_rest[joint]
        names = infer_joint_names(parents, world_rest[:, :3, 3])
    with wrap_read_errors(pose_paths[0].parent, "GalaBasketball's poses"):
        # (people, joints, frames, 4, 4)
        transforms = np.stack([_read_local_transforms(path, len(parents)) for path in pose_paths], 2)
        transforms[:, 1:, :, :3, 3] = local_rest[1:, None, :3, 3]  # Only the root's translation is animated.
        return tuple(
            retarget_in_world_frame(Rig(names, parents, world_rest, person_transforms.__getitem__, fps), "gala")
            for person_transforms in transforms
        )


def _add_background_subtraction_masks(stream: Stream, background_path: Path) -> Stream:
    """Return `stream` with masks of the pixels that differ from the image of the empty court by more than a shadow."""

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        size = (stream.width, stream.height)
        background = cv2.resize(decode_image(background_path, cv2.IMREAD_COLOR_RGB), size).astype(np.float32)
        for frame in stream.read(indices):
            # The least-squares scale from the background color to the frame's, per pixel.
            brightness = (frame.image * background).sum(2) / (np.square(background).sum(2) + 1)
            brightness = brightness.clip(_MIN_SHADOW_BRIGHTNESS, 1)
            is_foreground = np.abs(frame.image - brightness[:, :, None] * background).max(2) > _FOREGROUND_THRESHOLD
            mask = cv2.morphologyEx(255 * is_foreground.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3)))
            yield replace(frame, mask=mask)

    return replace(stream, read=read_frames, has_masks=True, files=[*stream.files, background_path])
