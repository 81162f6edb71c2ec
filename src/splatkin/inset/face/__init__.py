"""Face insets: an avatar is the canvas, and close-up photos of its face are the insets."""

from splatkin.inset.face.align import CloseUp, UnusablePhotoError, align_photo
from splatkin.inset.face.bake import bake_close_ups
from splatkin.inset.face.head import Head
from splatkin.inset.face.retouch import match_appearance

__all__ = ["CloseUp", "Head", "UnusablePhotoError", "align_photo", "bake_close_ups", "match_appearance"]
