"""Simulated recording faults. Each public function maps the RGB frames of one full rotation to degraded frames."""

from collections.abc import Callable

import cv2
import numpy as np

Frames = list[np.ndarray]

# The rows of the sample person's crown, chin, shoulders, waist, knees and soles, as fractions of the image height.
_LANDMARK_ROWS = (0.08, 0.2, 0.25, 0.47, 0.7, 0.92)


def add_entry_and_exit(frames: Frames) -> Frames:
    """Add frames in which the person enters, exits or is absent, so that they are visible in under half of the clip."""
    offsets = np.linspace(1, 0, len(frames) // 6, endpoint=False)
    empty_frames = [_shift_horizontally(frames[0], 1)] * (len(frames) * 2 // 3)
    entry_frames = [_shift_horizontally(frames[0], offset) for offset in offsets]
    exit_frames = [_shift_horizontally(frames[-1], -offset) for offset in offsets[::-1]]
    return [*empty_frames, *entry_frames, *frames, *exit_frames, *empty_frames]


def add_occluder(frames: Frames) -> Frames:
    """Move a red rectangle across the person's torso."""
    height, width = frames[0].shape[:2]

    def draw_rectangle(frame: np.ndarray, x: int) -> None:
        cv2.rectangle(frame, (x - width // 7, height // 4), (x + width // 7, height * 3 // 5), (200, 40, 40), -1)

    return _draw_crossing_object(frames, draw_rectangle)


def add_second_person(frames: Frames) -> Frames:
    """Move a recolored side view of the person across the foreground."""
    side_view = frames[len(frames) // 3]
    height, width = side_view.shape[:2]
    labels = np.zeros((height, width), np.uint8)
    box = (width // 3, height // 20, width // 3, height * 9 // 10)
    cv2.setRNGSeed(0)
    cv2.grabCut(side_view, labels, box, np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_RECT)
    sprite = np.dstack([side_view, labels & 1])
    sprite[height // 5 :, :, :3] = 255 - side_view[height // 5 :, :, [1, 2, 0]]

    def draw_sprite(frame: np.ndarray, x: int) -> None:
        shifted = np.roll(sprite, (height // 40, x - width // 2), (0, 1))
        np.copyto(frame, shifted[:, :, :3], where=shifted[:, :, 3:] > 0)

    return _draw_crossing_object(frames, draw_sprite)


def add_exposure_drift(frames: Frames) -> Frames:
    """Ramp the color gains from dark and blue to bright and warm. The middle frame keeps its colors."""
    log_gains = np.linspace(-1, 1, len(frames))[:, None] * (0.24, 0.2, 0.15)
    return [cv2.transform(frame, np.diag(np.exp(log_gain))) for frame, log_gain in zip(frames, log_gains, strict=True)]


def add_camera_shake(frames: Frames) -> Frames:
    """Rotate, scale and translate each frame periodically, like a handheld camera."""
    height, width = frames[0].shape[:2]
    warped_frames = []
    for phase, frame in zip(np.linspace(0, 2 * np.pi, len(frames)), frames, strict=True):
        angle_deg = 2.5 * np.sin(3 * phase)
        scale = 0.97 + 0.03 * np.sin(2 * phase)
        affine = cv2.getRotationMatrix2D((width / 2, height / 2), angle_deg, scale)
        affine[:, 2] += width * 0.04 * np.sin(5 * phase), height * 0.02 * np.cos(4 * phase)
        warped = cv2.warpAffine(frame, affine, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
        warped_frames.append(warped)
    return warped_frames


def add_camera_orbit(frames: Frames) -> Frames:
    """Scroll a texture over the background, as an orbiting camera would see it. The light stays with the camera."""
    height, width = frames[0].shape[:2]
    brightness_noise = np.random.default_rng(0).normal(size=(9, 60, 1)) * 0.12
    color_noise = np.random.default_rng(1).normal(size=(9, 60, 3)) * 0.04
    panorama = cv2.resize(np.exp(brightness_noise + color_noise), (7 * width, height), interpolation=cv2.INTER_NEAREST)
    panorama = cv2.GaussianBlur(panorama, (0, 0), 2)
    textured_frames = []
    for index, frame in enumerate(frames):
        left = 6 * width * index // len(frames)
        gains = 1 + _estimate_background_alpha(frame)[:, :, None] * (panorama[:, left : left + width] - 1)
        textured_frames.append((frame * gains).clip(0, 255).astype(np.uint8))
    return textured_frames


def add_plain_wall_orbit(frames: Frames, phase_rad: float = 0, field_of_view_rad: float = 0.8) -> Frames:
    """Replace the background with an untextured wall whose brightness and tint vary with the orbiting camera's azimuth.

    `phase_rad` is the azimuth in the first frame. With `field_of_view_rad` = 0, the wall is uniform in every frame.
    """
    column_angles_rad = np.linspace(-0.5, 0.5, frames[0].shape[1])[:, None] * field_of_view_rad
    composited_frames = []
    for index, frame in enumerate(frames):
        azimuths_rad = phase_rad + 2 * np.pi * index / len(frames) + column_angles_rad
        wall = np.exp(0.2 * np.sin(azimuths_rad) + np.cos(2 * azimuths_rad) * (0.06, 0, -0.08)) * (150, 150, 145)
        alpha = _estimate_background_alpha(frame)[:, :, None]
        composited_frames.append((frame + alpha * (wall - frame)).round().astype(np.uint8))
    return composited_frames


def recolor_back(frames: Frames) -> Frames:
    """Make the back of the person's shirt orange. The torso is modeled as a cylinder that turns at a constant rate."""
    height, width = frames[0].shape[:2]
    rows = slice(round(_LANDMARK_ROWS[1] * height), round(_LANDMARK_ROWS[3] * height))
    column_angles_rad = np.arcsin(np.linspace(-5, 5, width).clip(-1, 1))
    copies = [frame.copy() for frame in frames]
    for index, frame in enumerate(copies):
        is_back = np.cos(column_angles_rad - 2 * np.pi * index / len(frames)) < 0
        weights = (1 - _estimate_background_alpha(frame)[rows]) * is_back
        frame[rows] = (frame[rows] * (1 + weights[:, :, None] * (0.9, 0.3, -0.2))).clip(0, 255)
    return copies


def crop_upper_body(frames: Frames) -> Frames:
    """Keep the top 55% of each frame, rounded down to an even number of rows."""
    return [frame[: len(frame) * 11 // 40 * 2] for frame in frames]


def select_frontal_frames(frames: Frames) -> Frames:
    """Keep the third of the frames around the start of the rotation, where the person faces the camera."""
    count_per_side = len(frames) // 6
    return [*frames[-count_per_side:], *frames[:count_per_side]]


def warp_to_child(frames: Frames) -> Frames:
    """Give the person a child's proportions: under six heads tall."""
    return _warp_proportions(frames, (0.2, 0.33, 0.36, 0.56, 0.75, 0.92), (1.1, 1.05, 0.76, 0.82, 0.85, 0.85))


def warp_to_heavy_build(frames: Frames) -> Frames:
    """Widen the person, most at the waist."""
    return _warp_proportions(frames, _LANDMARK_ROWS, (1.05, 1.15, 1.25, 1.42, 1.35, 1.15))


def _shift_horizontally(frame: np.ndarray, width_fraction: float) -> np.ndarray:
    """Shift `frame` to the right by `width_fraction` of its width, replicating its border."""
    affine = np.array([[1.0, 0, width_fraction * frame.shape[1]], [0, 1, 0]])
    return cv2.warpAffine(frame, affine, frame.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def _draw_crossing_object(frames: Frames, draw: Callable[[np.ndarray, int], None]) -> Frames:
    """Call `draw` on a fifth of the copied `frames`, with a column that moves from left to right."""
    copies = [frame.copy() for frame in frames]
    first_index = len(frames) // 8
    frame_count = len(frames) // 5
    for offset in range(frame_count):
        draw(copies[first_index + offset], round(frames[0].shape[1] * (offset + 0.5) / frame_count))
    return copies


def _estimate_background_alpha(frame: np.ndarray) -> np.ndarray:
    """Return (H, W) weights that are 1 on the background, which differs from the borders by a small gain."""
    background = np.linspace(frame[:, :4].mean(1), frame[:, -4:].mean(1), frame.shape[1], axis=1)
    log_ratios = np.log((frame + 5.0) / (background + 5))
    is_background = (np.ptp(log_ratios, axis=2) < 0.05) & (np.abs(log_ratios.mean(2) - 0.03) < 0.2)
    opened = cv2.morphologyEx(is_background.astype(np.float32), cv2.MORPH_OPEN, np.ones((5, 5)))
    return cv2.GaussianBlur(opened, (3, 3), 0)


def _warp_proportions(frames: Frames, target_rows: tuple[float, ...], width_scales: tuple[float, ...]) -> Frames:
    """Move `_LANDMARK_ROWS` to `target_rows`, and scale them by `width_scales`. The rotation stays 3D-consistent."""
    height, width = frames[0].shape[:2]
    rows = (np.arange(height) + 0.5) / height
    center_x = (width - 1) / 2
    source_y = np.interp(rows, (0, *target_rows, 1), (0, *_LANDMARK_ROWS, 1)) * height - 0.5
    source_x = (np.arange(width) - center_x) / np.interp(rows, target_rows, width_scales)[:, None] + center_x
    maps = np.float32(source_x), np.float32(np.repeat(source_y[:, None], width, 1))
    return [cv2.remap(frame, *maps, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE) for frame in frames]
