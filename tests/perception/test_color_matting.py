"""`ColorMatting` refines a coarse mask. The subject is a moving disk, whose ground-truth matte is known."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from splatkin.body import landmarks
from splatkin.capture import Frame, Stream
from splatkin.perception import Detection, RotatedBox
from splatkin.perception.matting.color_matting import ColorMatting

SIDE_PX = 320
RADIUS_PX = 100
PERIMETER_PX = 2 * np.pi * RADIUS_PX
CENTER_COLUMNS = np.linspace(135, 185, 8)  # Of the disk, in each frame.
MATTED_FRAME = 3
MATTED_CENTER_X = CENTER_COLUMNS[MATTED_FRAME]
ROWS, COLUMNS = np.mgrid[:SIDE_PX, :SIDE_PX] + 0.5
DISK_COLOR = np.array([200, 120, 90])
GREEN = np.array([65, 125, 65])
TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 160, (16, 16, 3), np.uint8), (SIDE_PX, SIDE_PX))


def draw_disk(center_x, radius_px=RADIUS_PX):
    """Return the antialiased (H, W) alpha of a vertically centered disk."""
    return (radius_px + 0.5 - np.hypot(COLUMNS - center_x, ROWS - SIDE_PX / 2)).clip(0, 1)


def composite(alpha, foreground, background):
    return alpha[:, :, None] * foreground + (1 - alpha[:, :, None]) * background


def add_video_artifacts(image):
    """Apply a slight blur, noise and 4:2:0 chroma subsampling to `image`."""
    image = cv2.GaussianBlur(image, (0, 0), 0.6) + np.random.default_rng(1).normal(0, 1, image.shape)
    ycrcb = cv2.cvtColor(image.round().clip(0, 255).astype(np.uint8), cv2.COLOR_RGB2YCrCb)
    ycrcb[:, :, 1:] = cv2.resize(cv2.resize(ycrcb[:, :, 1:], None, fx=0.5, fy=0.5), (SIDE_PX, SIDE_PX))
    return cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)


def estimate_matte(draw_image, draw_coarse_mask=lambda center_x: draw_disk(center_x + 2.5)):
    """Return the (H, W, 3) colors and the (H, W) alpha that are estimated for `MATTED_FRAME`.

    `draw_image(frame_index, center_x)` gives each frame, and `draw_coarse_mask(center_x)` the detector's mask in it.
    """
    box = RotatedBox(np.full(2, SIDE_PX / 2), np.array([0, -SIDE_PX / 2]))
    zeros = np.zeros((landmarks.COUNT, 3))
    frames = []
    detections = {}
    for index, center_x in enumerate(CENTER_COLUMNS):
        frames.append(Frame(index, draw_image(index, center_x).round().astype(np.uint8)))
        mask = cv2.resize((255 * draw_coarse_mask(center_x)).astype(np.uint8), (256, 256))
        detections[index] = Detection(zeros[:, :2], zeros[:, 0], zeros[landmarks.BODY], mask, box)

    def read_frames(indices):
        return (frames[index] for index in indices)

    stream = Stream(Path(), [""] * len(frames), np.arange(len(frames)), 1, SIDE_PX, SIDE_PX, read_frames, [])
    [(_, matte)] = ColorMatting().estimate_mattes(stream, detections, [MATTED_FRAME])
    rgba = np.zeros((SIDE_PX, SIDE_PX, 4), int)
    rgba[matte.window] = matte.rgba
    return rgba[:, :, :3], rgba[:, :, 3] / 255


@pytest.mark.parametrize(
    "get_shift_px",
    [lambda _: 0, lambda index: 37 * index, lambda index: 37 * (index == MATTED_FRAME)],
    ids=["static", "panning", "one_shifted_frame"],
)
def test_matting_recovers_contour_and_edge_colors(get_shift_px):
    def draw_image(index, center_x):
        return composite(draw_disk(center_x), DISK_COLOR, np.roll(TEXTURE, get_shift_px(index), 1))

    colors, alpha = estimate_matte(draw_image)
    contour_error_px = np.abs(alpha - draw_disk(MATTED_CENTER_X)).sum() / PERIMETER_PX
    assert contour_error_px < 0.25  # The coarse mask's error is 1.6.
    is_discolored = np.abs(colors[alpha > 0.5] - DISK_COLOR).max(1) > 12
    assert is_discolored.sum() < 0.1 * PERIMETER_PX  # A color fringe would be 1 or 2 pixels wide along the perimeter.


@pytest.mark.parametrize("color", [(165, 30, 50), (35, 35, 40), (210, 210, 205)], ids=["red", "black", "white"])
def test_contour_position_is_independent_of_foreground_color(color):
    colors, alpha = estimate_matte(lambda _, x: add_video_artifacts(composite(draw_disk(x), color, GREEN)))
    assert abs((alpha > 0.5).sum() - np.pi * RADIUS_PX**2) / PERIMETER_PX < 0.15
    red, green, blue = colors[alpha > 0.1].T
    assert (green - np.maximum(red, blue)).max() < 6


def test_matting_excludes_floor_shadow():
    shadow = draw_disk(MATTED_CENTER_X, RADIUS_PX + 3) * (ROWS > SIDE_PX / 2 + 0.85 * RADIUS_PX)

    def draw_image(index, center_x):
        # The shadow is in one frame only, so neither the background plate nor its color model contains it.
        floor = composite(0.3 * shadow * (index == MATTED_FRAME), 0, (170, 140, 100))
        return composite(draw_disk(center_x), (40, 45, 70), floor)

    _, alpha = estimate_matte(draw_image, draw_coarse_mask=draw_disk)
    is_foreground = alpha > 0.5  # Some opacity remains: next to a dark contour, a shadow resembles a soft edge.
    assert is_foreground[(shadow == 1) & (draw_disk(MATTED_CENTER_X) == 0)].mean() < 0.1


def test_matting_opens_gap_that_coarse_mask_covers():
    def draw_gap(center_x):
        return (np.abs(COLUMNS - center_x) < 2) * (1 - draw_disk(center_x, RADIUS_PX - 6))

    def draw_image(_, center_x):
        return composite(draw_disk(center_x) * (1 - draw_gap(center_x)), DISK_COLOR, GREEN)

    _, alpha = estimate_matte(draw_image, draw_coarse_mask=draw_disk)
    assert alpha[draw_gap(MATTED_CENTER_X) * draw_disk(MATTED_CENTER_X) == 1].mean() < 0.1


def test_matting_removes_color_spill():
    def draw_image(_, center_x):
        gray_with_green_edge = composite(draw_disk(center_x, RADIUS_PX - 2), 200, (190, 208, 190))
        return composite(draw_disk(center_x), gray_with_green_edge, GREEN)

    colors, alpha = estimate_matte(draw_image)
    assert np.ptp(colors[alpha > 0.5], axis=1).max() < 6


def test_matting_preserves_foreground_with_background_hue():
    colors, alpha = estimate_matte(lambda _, center_x: composite(draw_disk(center_x), DISK_COLOR, (110, 60, 35)))
    assert np.abs(colors[alpha > 0.5] - DISK_COLOR).max() < 8


def test_matting_preserves_foreground_that_fills_frame():
    colors, alpha = estimate_matte(lambda *_: TEXTURE, draw_coarse_mask=lambda _: np.ones((SIDE_PX, SIDE_PX)))
    assert alpha.min() == 1
    assert (colors == TEXTURE).all()
