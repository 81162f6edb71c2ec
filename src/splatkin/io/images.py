"""Listing, decoding and downscaling image files, with EXIF orientation, color profiles, alpha and 16 bits."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from splatkin.arrays import Array
from splatkin.errors import SplatkinError
from splatkin.io.archives import check_not_archive
from splatkin.io.color_profiles import ColorConverter, find_color_converter
from splatkin.io.read import wrap_read_errors
from splatkin.limits import MAX_IMAGE_PIXELS

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif", ".avif"}

# Pillow decodes these formats, at 8 bits. OpenCV lacks HEIF, and ignores the rotation and mirror properties of AVIF.
_PILLOW_FORMATS = ("HEIF", "AVIF")

# The EXIF orientation values that need each operation. The transposition is applied first.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_VERTICALLY_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)
_HORIZONTALLY_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)

_NO_PNG_FILTER = (cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)
_DECODE_FAILURE_MESSAGE = "it is damaged, or in an unknown format"


@dataclass(frozen=True, eq=False)
class CompactImage:
    """An oriented sRGB image in the dtype of its file: unsigned integers, or other numbers from 0 to 1."""

    colors: Array  # (H, W, 3) RGB, not premultiplied
    alpha: Array | None = None  # (H, W, 1)

    def to_float(self, window: slice | tuple[slice, slice] = slice(None)) -> Array:
        """Return the rows, or rows and columns, in `window` as float32 from 0 to 1, composited over white."""
        image = _to_unit_range(self.colors[window])
        if self.alpha is not None:
            alpha = _to_unit_range(self.alpha[window])
            image *= alpha
            image += 1 - alpha
            np.minimum(image, 1, out=image)
        return image


def list_files(directory: Path, suffixes: set[str]) -> list[Path]:
    """Return the non-hidden files in `directory` with one of the lowercase `suffixes`, in natural sort order."""
    with wrap_read_errors(directory, "a directory"):
        paths = [
            path
            for path in directory.iterdir()
            if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
        ]
    return sorted(paths, key=lambda path: get_natural_sort_key(path.stem))


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a case-insensitive sort key that compares the digit runs in `name` as numbers: 2 before 10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(24), name.lower()), name


def list_frames(directory: Path) -> list[Path]:
    """Return the image files in `directory`/images if that exists, otherwise those in `directory`."""
    image_directory = directory / "images" if (directory / "images").is_dir() else directory
    paths = list_files(image_directory, IMAGE_SUFFIXES)
    if not paths:
        raise SplatkinError(f"{directory} holds no images. Give a video file, or a directory of PNG or JPEG frames.")
    if len({path.stem for path in paths}) < len(paths):
        raise SplatkinError(f"{directory} has images whose names differ only in extension. Keep one file per frame.")
    return paths


def decode_image(path: Path, flags: int) -> Array:
    """Check the size in the header of `path`, then decode it as `cv2.imread` does with the `cv2.IMREAD_*` `flags`.

    `IMREAD_COLOR_RGB` is for photographs: it converts an embedded color profile to sRGB. All other `flags` return the
    stored values, as masks and maps require.
    """
    with _open_image(path) as file:
        convert_colors = find_color_converter(file, path) if flags == cv2.IMREAD_COLOR_RGB else None
        if convert_colors is None:
            return _decode_pixels(file, path, flags)
        colors = _decode_srgb(file, path, convert_colors).colors
    return colors if colors.dtype == np.uint8 else cv2.convertScaleAbs(colors, alpha=255 / _get_white_level(colors))


def read_oriented_image(path: Path) -> Array:
    """Return the stored values (H, W, C) in their dtype, with the EXIF orientation applied but no color profile.

    The channels are gray or BGR, followed by alpha if the file has it.
    """
    with _open_image(path) as file:
        return _decode_oriented(file, path)


def read_image(path: Path) -> Array:
    """Return the image as (H, W, 3) float32 sRGB in [0, 1], at full bit depth, oriented and composited over white."""
    return read_compact_image(path).to_float()


def read_compact_image(path: Path) -> CompactImage:
    """Like `read_image`, but without the conversion to float32, which takes up to four times the memory."""
    with _open_image(path) as file:
        return _decode_srgb(file, path, find_color_converter(file, path))


def is_special_still_image(path: Path) -> bool:
    """Return whether `path` is one image that FFmpeg would misread: HEIF, AVIF, or one with a color profile."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    with suppress(SplatkinError), _open_image(path) as file:
        is_animated = file.format in ("PNG", "WEBP", "AVIF") and getattr(file, "is_animated", False)
        return not is_animated and (file.format in _PILLOW_FORMATS or find_color_converter(file, path) is not None)
    return False


def _to_unit_range(image: Array) -> Array:
    """Return a contiguous float32 copy of `image`, with the maximum of an unsigned integer dtype mapped to 1."""
    return np.divide(image, _get_white_level(image), dtype=np.float32, order="C")


def _get_white_level(image: Array) -> int:
    return np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1


def _decode_srgb(file: Image.Image, path: Path, convert_colors: ColorConverter | None) -> CompactImage:
    if convert_colors and file.mode == "CMYK":  # OpenCV converts CMYK to BGR without the profile.
        return CompactImage(convert_colors(np.asarray(ImageOps.exif_transpose(file))))
    image = _decode_oriented(file, path)
    if image.dtype.kind != "u" and not (image.min() >= 0 and image.max() <= 1):
        raise ValueError(f"its values must be between 0 and 1, got the range {image.min():g} to {image.max():g}")
    if file.format == "TIFF" and file.mode == "RGBA" and image.itemsize == 1:  # OpenCV premultiplies these.
        image = cv2.cvtColor(image, cv2.COLOR_mRGBA2RGBA)
    channel_count = image.shape[2]
    colors = image[:, :, 2::-1] if channel_count > 2 else image[:, :, [0, 0, 0]]
    if convert_colors:
        if colors.dtype not in (np.uint8, np.uint16):
            colors = (65535 * _to_unit_range(colors)).round().astype(np.uint16)
        colors = convert_colors(colors)
    return CompactImage(colors, image[:, :, -1:] if channel_count in (2, 4) else None)


def _decode_oriented(file: Image.Image, path: Path) -> Array:
    # OpenCV drops the transparency of some grayscale files, so Pillow decodes those.
    gray_alpha = file.convert("LA") if file.mode in ("L", "LA") and file.has_transparency_data else None
    image = np.atleast_3d(np.asarray(gray_alpha or _decode_pixels(file, path, cv2.IMREAD_UNCHANGED)))
    # With IMREAD_UNCHANGED, which keeps alpha, OpenCV applies the orientation of TIFF files only.
    if file.format in ("TIFF", *_PILLOW_FORMATS):
        return image
    orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in _TRANSPOSED_ORIENTATIONS:
        image = image.swapaxes(0, 1)
    if orientation in _VERTICALLY_FLIPPED_ORIENTATIONS:
        image = image[::-1]
    if orientation in _HORIZONTALLY_FLIPPED_ORIENTATIONS:
        image = image[:, ::-1]
    return image


def _decode_pixels(file: Image.Image, path: Path, flags: int) -> Array:
    """Decode `file`, opened from `path`, with the `cv2.IMREAD_*` `flags`."""
    if file.format in _PILLOW_FORMATS:
        # An uncompressed PNG lets OpenCV apply `flags` exactly as it does for the other formats.
        image = ImageOps.exif_transpose(file)
        pixels = np.asarray(image.convert("RGBA") if image.has_transparency_data else image)
        if pixels.ndim == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA if pixels.shape[2] == 4 else cv2.COLOR_RGB2BGR)
        content = cv2.imencode(".png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0, *_NO_PNG_FILTER])[1]
    else:
        content = np.fromfile(path, np.uint8)
    decoded = cv2.imdecode(content, flags)
    if decoded is None:
        raise ValueError(_DECODE_FAILURE_MESSAGE)
    return decoded


@cache
def _register_pillow_plugins() -> None:
    """Enable HEIF. AVIF is registered first, because the HEIF plugin also accepts AVIF files of the brand `mif1`."""
    import pillow_heif
    from PIL import AvifImagePlugin  # noqa: F401

    pillow_heif.register_heif_opener()


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Read only the header of `path` and check its size. Errors inside the block become `SplatkinError`."""
    _register_pillow_plugins()
    size_message = f"it has over {MAX_IMAGE_PIXELS:,} pixels, which is the limit"
    with (
        wrap_read_errors(path, "an image"),
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
    ):
        try:
            with Image.open(path) as file:
                if file.width * file.height > MAX_IMAGE_PIXELS:
                    raise ValueError(f"{size_message} (got {file.width}x{file.height})")
                yield file
        except Image.DecompressionBombError as error:
            raise ValueError(size_message) from error
        except (Image.UnidentifiedImageError, SyntaxError, cv2.error) as error:
            check_not_archive(path)
            raise ValueError(_DECODE_FAILURE_MESSAGE) from error


def downscale_image(image: Array, factor: int) -> Array:
    """Average each `factor` x `factor` block of `image`, dropping partial blocks, to match `Camera.downscale`."""
    if factor == 1:
        return image
    height, width = image.shape[0] // factor, image.shape[1] // factor
    return cv2.resize(image[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)
