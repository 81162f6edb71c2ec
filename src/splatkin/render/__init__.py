"""Render avatars and motions to images and video."""

from splatkin.render.output import to_uint8, write_images
from splatkin.render.sequence import RenderSequence, build_motion_sequence, build_turntable_sequence, render_preview

__all__ = [
    "RenderSequence",
    "build_motion_sequence",
    "build_turntable_sequence",
    "render_preview",
    "to_uint8",
    "write_images",
]
