"""The `render` command."""

import re
from dataclasses import replace

from torch import Tensor

from splatkin.avatar import Avatar
from splatkin.camera import Camera
from splatkin.compute.devices import to_device
from splatkin.compute.memory import check_memory
from splatkin.errors import SplatkinError
from splatkin.io.write import make_numbered_pattern, resolve_output_suffix
from splatkin.limits import MAX_SIDE_PX
from splatkin.motion import Motion
from splatkin.pipeline.motions import MotionSource, check_fps, check_frame, list_avatar_paths, open_motion
from splatkin.pipeline.options import RenderOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.progress import track_progress
from splatkin.render.background import fit_background, load_background
from splatkin.render.cameras import CAMERA_PRESETS, is_away_from_origin, make_portrait_camera
from splatkin.render.output import OUTPUT_SUFFIXES, write_images
from splatkin.render.sequence import (
    TURNTABLE_FPS,
    RenderSequence,
    build_motion_sequence,
    build_turntable_sequence,
    make_default_camera,
)
from splatkin.splat.device import choose_device

_MAX_DEFAULT_FPS = {".mp4": 60, ".gif": 30}
_OPAQUE_SUFFIXES = (".mp4", ".gif")
_SEQUENCE_PATTERN = make_numbered_pattern("render", ".png")
# The measured peak memory by output suffix, and the addition for transparency. An image background adds its own size.
_BYTES_PER_PIXEL = {".png": 19, "": 31, ".gif": 36, ".mp4": 106}
_TRANSPARENCY_BYTES_PER_PIXEL = 33


@expand_options(RenderOptions)
def render_avatars(options: RenderOptions) -> None:
    """Render avatars on a turntable or performing a motion, and write the images to `output`."""
    if options.view not in CAMERA_PRESETS:
        raise SplatkinError(f"view must be one of {', '.join(CAMERA_PRESETS)}, got {options.view!r}.")
    check_fps(options.fps)
    device = choose_device(options.device)
    source = None if options.motion is None else open_motion(options.motion, options.motion_fps, options.joint_map)
    input_files = source.files if source else []
    frame_files = source.frame_files if source else []
    suffix = resolve_output_suffix(options.output, input_files, OUTPUT_SUFFIXES, _SEQUENCE_PATTERN, frame_files)
    if options.frame is not None and suffix != ".png":
        raise SplatkinError(
            f"--frame {options.frame} requires a .png output, got {options.output}. Omit --frame, or write a .png."
        )
    background = load_background(options.background)
    if background is None and suffix in _OPAQUE_SUFFIXES:
        raise SplatkinError(
            f"A {suffix} cannot hold soft transparency. Write a .png or a directory, or choose a background color."
        )
    size_px = _parse_size(options.size)

    avatars = [Avatar.load(path) for path in list_avatar_paths(options.avatars)]
    sequence = _build_sequence(options, avatars, source, size_px, suffix)
    check_frame(options.frame or 0, len(sequence))
    _check_render_memory(sequence.cameras[0], suffix, background)
    sequence, background = to_device((sequence, fit_background(background, sequence.cameras[0])), device)
    if suffix == ".png":
        write_images(options.output, [sequence.render_frame(options.frame or 0, background)])
    else:
        images = track_progress(sequence.render_frames(background), "Rendering", len(sequence))
        write_images(options.output, images, sequence.fps)


def downscale_camera(camera: Camera, factor: int, min_side_px: int = 1) -> Camera:
    """Return `camera` downscaled by `factor`. Raise if that leaves fewer than `min_side_px` pixels on a side."""
    max_factor = min(camera.width, camera.height) // min_side_px
    if not 1 <= factor <= max_factor:
        raise SplatkinError(
            f"Cannot downscale {camera.width}x{camera.height} by {factor}. Choose from 1 to {max_factor}."
        )
    return camera.downscale(factor)


def _check_render_memory(camera: Camera, suffix: str, background: Tensor | None) -> None:
    bytes_per_pixel = _BYTES_PER_PIXEL[suffix]
    if background is None:
        bytes_per_pixel += _TRANSPARENCY_BYTES_PER_PIXEL
    elif background.ndim > 1:
        bytes_per_pixel += background[0, 0].nbytes
    check_memory(
        bytes_per_pixel * camera.width * camera.height,
        f"Rendering {camera.width}x{camera.height} pixels",
        "Choose a smaller --size, or use --downscale.",
    )


def _build_sequence(
    options: RenderOptions,
    avatars: list[Avatar],
    source: MotionSource | None,
    size_px: tuple[int, int] | None,
    suffix: str,
) -> RenderSequence:
    """Return a turntable if `source` is None, and otherwise its motions at the frame rate for `suffix`."""
    motions = source.load_motions(avatars) if source else []
    camera = _select_camera(options, motions, len(avatars))
    use_camera_pose = camera is not None and options.view == "auto"
    if use_camera_pose and camera and source and motions[0].grounded:
        motions = source.load_motions(avatars, camera)
        use_camera_pose = not motions[0].grounded or is_away_from_origin(camera)

    if camera is None:
        camera = make_portrait_camera(*size_px) if size_px else make_default_camera(len(avatars))
    elif size_px:
        camera = camera.resize_to_fit(*size_px)
    camera = downscale_camera(camera, options.downscale)
    if not motions:
        return build_turntable_sequence(avatars, camera, options.view, options.fps or TURNTABLE_FPS)

    replay_indices = tuple(
        index for index, avatar in enumerate(avatars) if any(map(avatar.is_training_motion, motions))
    )
    if options.fps:
        motions = [motion.resampled(options.fps) for motion in motions]
    elif suffix in _MAX_DEFAULT_FPS:  # PNG output has no frame rate, and keeps one image per pose.
        motions = [motion.limit_fps(_MAX_DEFAULT_FPS[suffix]) for motion in motions]
    sequence = build_motion_sequence(avatars, motions, camera, None if use_camera_pose else options.view)
    return replace(sequence, replay_indices=replay_indices)


def _select_camera(options: RenderOptions, motions: list[Motion], avatar_count: int) -> Camera | None:
    """Return the camera in `options`. The default, for "auto" and one motion per avatar, is the capture camera."""
    capture_camera = motions[0].camera if motions else None
    if options.camera is not None:
        return Camera.load(options.camera, like=capture_camera)
    return capture_camera if options.view == "auto" and len(motions) == avatar_count else None


def _parse_size(size: str | None) -> tuple[int, int] | None:
    """Parse "WIDTHxHEIGHT", or one number for a square, into the width and height in pixels."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d{1,5})(?:[x×](\d{1,5}))?", str(size).lower())
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX):
        raise SplatkinError(f"{size!r} is not a size. Use a form such as 1920x1080, with sides of 1 to {MAX_SIDE_PX}.")
    return width, height
