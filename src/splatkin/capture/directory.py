"""Directories of frames, optionally with masks, maps, a camera and poses in PeopleSnapshot's preprocessed layout."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from splatkin.arrays import Array
from splatkin.camera import Camera
from splatkin.capture.maps import GeometryMaps
from splatkin.capture.model import MAX_MATTED_MEAN_ALPHA, Frame, Stream, check_camera_size
from splatkin.errors import SplatkinError
from splatkin.io.images import IMAGE_SUFFIXES, decode_image, list_files, list_frames, read_oriented_image
from splatkin.io.read import read_npy, wrap_read_errors
from splatkin.limits import MAX_SIDE_PX
from splatkin.motion import Motion, read_motion
from splatkin.motion.model import DEFAULT_FPS, SMPL_BODY
from splatkin.progress import log_message

_MIN_PELVIS_DEPTH_M = 0.1
_MIN_NAME_PATTERN_FRACTION = 0.75  # If this fraction of the file names share a pattern, other files are ignored.
_MAX_BORDER_MEAN = 0.9 * 255  # A mask with a brighter border is inverted.
# Image formats that cameras and renderers write, and that `io.images` does not read.
_OTHER_IMAGE_SUFFIXES = {
    ".apng", ".cin", ".dds", ".dpx", ".exr", ".gif", ".hdr", ".j2k", ".jfif", ".jp2", ".jpe", ".jxl", ".mpo", ".pam",
    ".pbm", ".pfm", ".pgm", ".pnm", ".ppm", ".psd", ".qoi", ".sgi", ".tga",
    ".3fr", ".arw", ".cr2", ".cr3", ".dng", ".gpr", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw",
}  # fmt: skip


def open_directory(root: Path) -> Stream:
    """Open the frames in `root`, with its masks/, normals/, depths/, cameras.npz and poses.npz where they exist."""
    image_paths = list_frames(root)
    image_paths = _select_sequence(image_paths[0].parent, image_paths)
    frame_count = len(image_paths)
    mask_paths = _list_per_frame_files(root, "masks", frame_count)
    normal_paths = _list_per_frame_files(root, "normals", frame_count)
    depth_paths = _list_per_frame_files(root, "depths", frame_count)
    fps = DEFAULT_FPS / infer_frame_step(image_paths)
    if not mask_paths and _read_alpha(image_paths[0]).mean() < MAX_MATTED_MEAN_ALPHA:
        stream = open_image_sequence(root, image_paths, image_paths, fps, _read_alpha)
    else:
        stream = open_image_sequence(root, image_paths, mask_paths, fps, read_mask)

    poses_path = root / "poses.npz"
    motion = read_motion(poses_path, None, fps)[0] if poses_path.exists() else None
    if motion and motion.body == SMPL_BODY and stream.names == [f"image_{index:04d}" for index in range(frame_count)]:
        motion = drop_leading_pose(motion, frame_count, poses_path)  # InstantAvatar copies PeopleSnapshot's poses.
    if motion and len(motion) != frame_count:
        raise SplatkinError(f"{root} has {frame_count} images but {len(motion)} poses. Give one pose for each image.")

    camera_path = root / "cameras.npz"
    camera = motion.camera if motion else None
    if camera_path.exists():
        camera = Camera.load(camera_path, like=camera or Camera.from_focal_length(1, stream.width, stream.height))
    if camera:
        check_camera_size(camera, root, stream.width, stream.height)
    if camera and motion:
        depths_m = camera.compute_depths(motion.poses.pelvis)
        if (depths_m < _MIN_PELVIS_DEPTH_M).any():
            raise SplatkinError(
                f"The poses in {root} put the person at or behind the camera "
                f"(pelvis depth {float(depths_m.min()):.2f} m, minimum {_MIN_PELVIS_DEPTH_M} m). "
                "The extrinsic must map world to camera coordinates, in meters, with z forward as in OpenCV."
            )

    maps = GeometryMaps(normal_paths, depth_paths) if normal_paths or depth_paths else None
    files = [*stream.files, *normal_paths, *depth_paths, camera_path, poses_path]
    return replace(stream, files=files, camera=camera, motion=motion, maps=maps)


def open_image_sequence(
    root: Path, image_paths: list[Path], mask_paths: list[Path], fps: float, mask_reader: Callable[[Path], Array]
) -> Stream:
    """Return a stream of `image_paths`. `mask_paths` is empty, or has one file per image for `mask_reader`."""
    height, width = decode_image(image_paths[0], cv2.IMREAD_COLOR_RGB).shape[:2]
    if max(width, height) > MAX_SIDE_PX:
        raise SplatkinError(
            f"{image_paths[0]} is {width}x{height}, over the limit of {MAX_SIDE_PX} pixels per side. "
            "Downscale the frames."
        )

    def check_size(image: Array, path: Path) -> None:
        if image.shape[:2] != (height, width):
            raise SplatkinError(
                f"{path} is {image.shape[1]}x{image.shape[0]}, but the first frame is {width}x{height}. "
                "All frames and masks must have the same size."
            )

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        for index in indices:
            image = decode_image(image_paths[index], cv2.IMREAD_COLOR_RGB)
            check_size(image, image_paths[index])
            mask = None
            if mask_paths:
                mask = mask_reader(mask_paths[index])
                check_size(mask, mask_paths[index])
            yield Frame(index, image, mask)

    return Stream(
        path=root,
        names=[path.stem for path in image_paths],
        times_s=np.arange(len(image_paths)) / fps,
        fps=fps,
        width=width,
        height=height,
        read=read_frames,
        files=[*image_paths, *mask_paths],
        has_masks=bool(mask_paths),
    )


def drop_leading_pose(motion: Motion, frame_count: int, path: Path) -> Motion:
    """Return `motion`, read from `path`, without its first pose if it has exactly `frame_count` + 1 poses.

    PeopleSnapshot stores one pose before that of the first frame. docs/cameras.md has the measurement.
    """
    if len(motion) != frame_count + 1:
        return motion
    log_message(f"{path} has {len(motion)} poses for {frame_count} frames, as in PeopleSnapshot. Dropped the first.")
    return replace(motion, poses=motion.poses[1:], valid=motion.valid[1:])


def parse_frame_numbers(names: list[str]) -> Array:
    """Return the last number in each of `names` as a float, or 0 for a name without digits."""
    digit_runs = [re.findall(r"\d+", name) for name in names]
    return np.array([float(runs[-1]) if runs else 0.0 for runs in digit_runs])


def infer_frame_step(paths: list[Path]) -> int:
    """Return the step at which `paths` were sampled from a video: 4 for the numbers 0, 4, 8, ...

    The result is 1 if the step is irregular, or longer than one second at `DEFAULT_FPS`.
    """
    steps = set(np.diff(parse_frame_numbers([path.stem for path in paths])).tolist())
    return int(min(steps)) if len(steps) == 1 and 1 <= min(steps) <= DEFAULT_FPS else 1


def read_mask(path: Path) -> Array:
    """Read an image or .npy file as an (H, W) uint8 mask that is 255 on the person."""
    with wrap_read_errors(path, "a mask"):
        mask = read_npy(path) if path.suffix.lower() == ".npy" else read_oriented_image(path)
        if mask.ndim == 3:
            mask = _reduce_mask_channels(mask)
        if mask.ndim != 2 or not mask.size:
            raise ValueError(f"its shape must be (H, W) or (H, W, C) and not empty, got {mask.shape}")
        if not np.isfinite(mask).all():
            raise ValueError("it has values that are not finite")
        mask = cv2.convertScaleAbs(mask.astype(np.float32), alpha=255 / _infer_foreground_value(mask))
    if np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() > _MAX_BORDER_MEAN:
        raise SplatkinError(f"{path} has a white border. Masks must be white on the person and black elsewhere.")
    return mask


def _reduce_mask_channels(mask: Array) -> Array:
    """Return the alpha channel of `mask` (H, W, C), or the maximum color channel if alpha is absent or opaque."""
    last_channel = mask[:, :, -1]
    if mask.shape[2] not in (2, 4):
        return mask.max(2)
    is_opaque = last_channel.min() == last_channel.max() > 0
    return mask[:, :, :-1].max(2) if is_opaque else last_channel


def _infer_foreground_value(mask: Array) -> float:
    """Return the value that marks the person in `mask`, typically 1, 255 or 65535.

    Only a binary mask is normalized by its maximum, so that a soft mask with no person in it stays dark. A soft
    16-bit mask has 8-bit values only if 255 is its maximum and also its most frequent nonzero value.
    """
    max_value = float(mask.max())
    is_binary = ((mask == 0) | (mask == max_value)).all()
    if is_binary or max_value < 1.5:
        return max(max_value, 1)
    if mask.dtype.kind == "u" and mask.itemsize == 2:
        return 255 if max_value == 255 and np.bincount(mask[mask > 0]).argmax() == 255 else 65535
    return 255 if max_value <= 255 else max(max_value, 65535)


def _read_alpha(path: Path) -> Array:
    """Return the alpha channel of an image as (H, W) uint8, or all 255 if it has no unsigned integer alpha."""
    image = read_oriented_image(path)
    if image.shape[2] not in (2, 4) or image.dtype.kind != "u":
        return np.full(image.shape[:2], 255, np.uint8)
    return (image[:, :, -1] >> 8 * (image.itemsize - 1)).astype(np.uint8)


def _list_per_frame_files(root: Path, subdirectory: str, frame_count: int) -> list[Path]:
    """Return the `frame_count` image or .npy files in `root`/`subdirectory`, or an empty list if there are none."""
    if not (root / subdirectory).is_dir():
        return []
    paths = _select_sequence(root / subdirectory, list_files(root / subdirectory, IMAGE_SUFFIXES | {".npy"}))
    if paths and len(paths) != frame_count:
        raise SplatkinError(
            f"{root} has {frame_count} images but {len(paths)} {subdirectory}. Give one for each image."
        )
    return paths


def _select_sequence(directory: Path, readable_paths: list[Path]) -> list[Path]:
    """Return the per-frame files among `readable_paths`. Raise if `directory` has more in an unsupported format."""
    # Cameras can save each photo twice, as JPEG and as raw data.
    readable_stems = {path.stem for path in readable_paths}
    other_paths = [path for path in list_files(directory, _OTHER_IMAGE_SUFFIXES) if path.stem not in readable_stems]
    paths = _filter_by_name_pattern(readable_paths + other_paths)
    if unreadable_paths := [path for path in paths if path.stem not in readable_stems]:
        raise SplatkinError(
            f"{len(unreadable_paths)} of the {len(paths)} images in {directory} are in an unsupported format, such as "
            f"{unreadable_paths[0].name}. Convert them to PNG, JPEG or TIFF, or move them out of the directory."
        )
    return paths


def _filter_by_name_pattern(paths: list[Path]) -> list[Path]:
    """If most of `paths` differ only in their numbers, drop the others, such as thumbnails and copies."""
    if not paths:
        return paths
    patterns = [re.sub(r"\d+", "0", path.stem.lower()) for path in paths]
    [(common_pattern, count)] = Counter(patterns).most_common(1)
    if count < _MIN_NAME_PATTERN_FRACTION * len(paths):
        return paths
    ignored_paths = [path for path, pattern in zip(paths, patterns, strict=True) if pattern != common_pattern]
    if ignored_paths:
        log_message(
            f"Ignored {len(ignored_paths)} of the images, such as {ignored_paths[0]}, "
            "because their names do not match the pattern of the others."
        )
    return [path for path, pattern in zip(paths, patterns, strict=True) if pattern == common_pattern]
