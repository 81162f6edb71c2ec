"""Draw a tracked skeleton over every frame of a capture."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from splatkin.arrays import Array
from splatkin.capture import Capture, Stream
from splatkin.motion import Motion
from splatkin.render.overlay import draw_skeleton

_GRID_ASPECT_RATIO = 1.5


def iter_overlay_frames(capture: Capture, motion: Motion) -> Iterator[Array]:
    """Yield a uint8 image for each frame of `capture`. Several streams are tiled in a grid."""
    assert motion.skeleton
    joints = motion.skeleton.posed_joints(motion.poses)
    width, height = capture.primary.width, capture.primary.height
    stream_count = len(capture.streams)
    column_count = min(stream_count, math.ceil(math.sqrt(_GRID_ASPECT_RATIO * stream_count * height / width)))
    downscale_factor = math.ceil(column_count / 2)
    tile_size = width // downscale_factor, height // downscale_factor

    def iter_tiles(stream: Stream) -> Iterator[Array]:
        camera = stream.camera or motion.camera
        assert camera
        joints_px = camera.project(joints).numpy()
        for frame in stream.read(range(len(stream))):
            image = draw_skeleton(frame.image, joints_px[frame.index]) if motion.valid[frame.index] else frame.image
            if stream_count > 1:
                image = np.asarray(ImageOps.pad(Image.fromarray(image), tile_size, Image.Resampling.BOX))
            yield image

    for tiles in zip(*map(iter_tiles, capture.streams), strict=False):
        padded = [*tiles, *[np.zeros_like(tiles[0])] * (-stream_count % column_count)]
        yield np.vstack(
            [np.hstack(padded[start : start + column_count]) for start in range(0, len(padded), column_count)]
        )
