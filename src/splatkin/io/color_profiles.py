"""Conversion to sRGB of images that embed an ICC profile or ITU-T H.273 code points (CICP)."""

import io
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFile

from splatkin.arrays import Array
from splatkin.io.cicp import Cicp

ColorConverter = Callable[[Array], Array]
"""Takes (H, W, 3) RGB, or (H, W, 4) for a CMYK file, as uint8 or uint16. Returns (H, W, 3) sRGB as uint8 or uint16."""

_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # Pillow's mode for each ICC color space.
_SRGB_PROBE_STEP = 15  # The spacing of the grid of colors on which a profile is compared with sRGB.
_SRGB_TOLERANCE = 1  # In 8-bit levels. The sRGB profiles of different vendors differ by this much.
_DITHER_COUNT = 8
_MAX_AVIF_HEADER_BYTES = 2**16


def find_color_converter(file: ImageFile.ImageFile, path: Path) -> ColorConverter | None:
    """Return the converter for `file`, opened from `path` and not yet loaded, or None if its colors are sRGB.

    As in web browsers, a profile that is corrupt or for another color space than the image's is ignored.
    """
    cicp = _read_cicp(file, path)
    profile = file.info.get("icc_profile")
    # An ICC profile in an HDR file is only an approximation for programs without HDR support.
    if cicp and cicp.needs_conversion and (cicp.is_hdr or not profile):
        return partial(_apply_cicp, cicp)
    mode = "CMYK" if file.mode == "CMYK" else "RGB" if file.mode == "P" else Image.getmodebase(file.mode)
    transform = _build_transform(profile, mode) if isinstance(profile, bytes) else None
    return partial(_apply_transform, transform) if transform else None


def _read_cicp(file: ImageFile.ImageFile, path: Path) -> Cicp | None:
    """Return the code points of a HEIF, PNG or AVIF `file`. Pillow does not expose those of the last two."""
    if nclx := file.info.get("nclx_profile"):
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if file.format == "PNG" and file.tile:
        marker = b"\0\0\0\4cICP"  # The chunk's length and type. The chunk precedes the pixel data.
        header_size = file.tile[0].offset
        field_size = 1
    elif file.format == "AVIF":
        marker = b"\0\0\0\x13colrnclx"  # The box's length, type and color type.
        header_size = _MAX_AVIF_HEADER_BYTES
        field_size = 2
    else:
        return None
    with path.open("rb") as stream:
        fields = stream.read(header_size).partition(marker)[2]
    if not fields:
        return None
    return Cicp(int.from_bytes(fields[:field_size]), int.from_bytes(fields[field_size : 2 * field_size]))


def _apply_cicp(cicp: Cicp, colors: Array) -> Array:
    return cicp.convert_to_bt709(np.multiply(colors, 257 if colors.itemsize == 1 else 1, dtype=np.uint16, order="C"))


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB from the ICC `profile`, or None if it is invalid for `mode` or is sRGB itself."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    levels = np.arange(0, 256, _SRGB_PROBE_STEP, dtype=np.uint8)
    channels = [levels] * 3 if mode == "L" else np.meshgrid(levels, levels, levels)
    probe = np.stack(channels, -1).reshape(1, -1, 3)
    is_srgb = np.abs(_apply_transform(transform, probe).astype(int) - probe).max() <= _SRGB_TOLERANCE
    return None if is_srgb else transform


def _apply_transform(transform: ImageCms.ImageCmsTransform, colors: Array) -> Array:
    """Return `colors` converted by `transform`, in the same dtype."""
    if colors.dtype == np.uint16:
        # Pillow transforms only 8-bit colors. Averaging over evenly spaced rounding thresholds interpolates them.
        levels, remainders = np.divmod(colors, 257)
        total = np.zeros_like(colors)
        for threshold in (np.arange(_DITHER_COUNT) + 0.5) * 257 / _DITHER_COUNT:
            total += _apply_transform(transform, levels.astype(np.uint8) + (remainders > threshold))
        return (total * np.uint32(257) // _DITHER_COUNT).astype(np.uint16)
    pixels = colors[:, :, 0] if transform.input_mode == "L" else colors
    image = Image.frombytes(transform.input_mode, colors.shape[1::-1], np.ascontiguousarray(pixels).data)
    return np.array(transform.apply(image))
