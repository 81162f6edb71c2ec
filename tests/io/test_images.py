"""`read_image` returns the displayed colors for every format, mode, orientation and bit depth."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from splatkin import SplatkinError
from splatkin.io.images import decode_image, list_frames, read_image
from splatkin_dev.image_files import write_heic

RGBA = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)


def read_with_pillow(path):
    """The reference: the image with its orientation applied, composited over white, in [0, 1]."""
    with Image.open(path) as image:
        oriented = ImageOps.exif_transpose(image).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", oriented.size, "white"), oriented))[:, :, :3] / 255


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "mode"), [("jpg", "RGB"), ("png", "RGBA"), ("webp", "RGBA"), ("tif", "RGB"), ("avif", "RGBA")]
)
def test_read_image_applies_exif_orientation(tmp_path, orientation, suffix, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"é.{suffix}"
    Image.fromarray(RGBA).convert(mode).save(path, exif=exif, lossless=True)
    assert np.abs(read_image(path) - read_with_pillow(path)).max() < 0.02


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_matches_pillow_in_every_mode(tmp_path, mode, suffix):
    pixels = RGBA[:, :, :3] if (mode, suffix) == ("P", "tif") else RGBA  # A TIFF palette has no alpha.
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(pixels).convert(mode).save(path)
    assert np.abs(read_image(path) - read_with_pillow(path)).max() < 0.005


@pytest.mark.parametrize(("mode", "transparent_color"), [("L", 7), ("RGB", (7, 7, 7))])
def test_read_image_applies_color_key_transparency(tmp_path, mode, transparent_color):
    path = tmp_path / "a.png"
    Image.fromarray(np.uint8([[7, 51]])).convert(mode).save(path, transparency=transparent_color)
    assert read_image(path)[0, :, 0] == pytest.approx([1, 0.2])


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_read_image_preserves_16_bit_precision(tmp_path, suffix, channel_count):
    values = np.random.default_rng(0).integers(65536, size=(20, 30, channel_count), dtype=np.uint16)
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), values)
    alpha = values[:, :, 3:] / 65535 if channel_count == 4 else 1
    expected = values[:, :, 2::-1] / 65535 * alpha + 1 - alpha
    assert np.abs(read_image(path) - expected).max() < 1e-6


@pytest.mark.parametrize("byte_count", [0, 30, 500])
def test_read_image_rejects_truncated_file(tmp_path, byte_count):
    path = tmp_path / "a.png"
    Image.fromarray(RGBA).save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(SplatkinError, match="Cannot read"):
        read_image(path)


@pytest.mark.parametrize("quarter_turns", range(4))
def test_tiled_heic_is_assembled_cropped_and_rotated(tmp_path, quarter_turns):
    gray = RGBA[:10, :15, 0].repeat(10, 0).repeat(10, 1)  # 2 x 3 tiles, with partial ones at the edges.
    path = write_heic(tmp_path / "a.heic", np.dstack([gray] * 3), quarter_turns=quarter_turns)
    expected = np.rot90(gray, quarter_turns)
    np.testing.assert_allclose(255 * read_image(path)[:, :, 0], expected, atol=1.5)
    np.testing.assert_allclose(decode_image(path, cv2.IMREAD_COLOR_RGB)[:, :, 0], expected, atol=1)
    np.testing.assert_allclose(decode_image(path, cv2.IMREAD_GRAYSCALE), expected, atol=1)


def test_list_frames_includes_heic_and_avif(tmp_path):
    names = ["1.HEIC", "2.jpg", "3.avif", "4.heif"]
    for name in names:
        (tmp_path / name).touch()
    assert [path.name for path in list_frames(tmp_path)] == names


def test_read_image_rejects_truncated_heic(tmp_path):
    path = write_heic(tmp_path / "a.heic", RGBA[:, :, :3])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SplatkinError, match="Cannot read"):
        read_image(path)
