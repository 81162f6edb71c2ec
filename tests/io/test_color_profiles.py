"""Embedded color profiles are converted to sRGB for photographs, and ignored for masks and maps."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from splatkin.io.images import decode_image, read_image, read_oriented_image
from splatkin_dev.image_files import (
    XYZ_FROM_P3,
    XYZ_FROM_SRGB,
    convert_srgb_to_p3,
    encode_srgb,
    make_cmyk_profile,
    make_gray_profile,
    make_rgb_profile,
    write_heic,
)

SRGB_COLORS = np.array([(200, 30, 40), (60, 170, 90), (50, 80, 210), (20, 20, 20)])
P3_IMAGE = np.uint8(255 * convert_srgb_to_p3(SRGB_COLORS / 255) + 0.5)[None].repeat(32, 0).repeat(32, 1)
P3_PROFILE = make_rgb_profile(XYZ_FROM_P3)


def assert_chart_is_srgb(path, tolerance):
    for image in (255 * read_image(path), decode_image(path, cv2.IMREAD_COLOR_RGB)):
        np.testing.assert_allclose(image[16, 16::32], SRGB_COLORS, atol=tolerance)


def write_png_with_chunk(path, rgb, chunk_type, content):
    """Write `rgb` at its own bit depth, with one more chunk after the 33 bytes of the signature and IHDR."""
    png = cv2.imencode(".png", rgb[:, :, ::-1])[1].tobytes()
    chunk = struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
    path.write_bytes(png[:33] + chunk + png[33:])
    return path


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("png", "RGB"), ("png", "P"), ("png", "RGBA"), ("jpg", "RGB"), ("webp", "RGB"), ("tif", "RGBA"), ("avif", "RGB")],
)
def test_icc_profile_is_converted_in_every_format(tmp_path, suffix, mode):
    path = tmp_path / f"a.{suffix}"
    image = Image.fromarray(P3_IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    options = {} if suffix == "tif" else {"quality": 100, "lossless": True}
    image.save(path, icc_profile=P3_PROFILE, **options)
    assert_chart_is_srgb(path, tolerance=4 if suffix in ("jpg", "avif") else 1.5)


@pytest.mark.parametrize("tags", [{"icc_profile": P3_PROFILE}, {"cicp": (12, 13)}], ids=["icc", "cicp"])
def test_heic_colors_are_converted(tmp_path, tags):
    assert_chart_is_srgb(write_heic(tmp_path / "a.heic", P3_IMAGE, **tags), tolerance=4)


def test_png_code_points_are_converted(tmp_path):
    assert_chart_is_srgb(write_png_with_chunk(tmp_path / "a.png", P3_IMAGE, b"cICP", bytes([12, 13, 0, 1])), 1.5)


def test_avif_code_points_are_converted(tmp_path):
    path = tmp_path / "a.avif"
    Image.fromarray(P3_IMAGE).save(path, quality=100)
    path.write_bytes(path.read_bytes().replace(b"nclx\0\1", b"nclx\0\x0c"))
    assert_chart_is_srgb(path, tolerance=4)


def test_16_bit_linear_image_keeps_its_shadow_detail(tmp_path):
    linear = np.arange(0, 65536, 41, dtype=np.uint16)[None, :, None].repeat(3, 2)
    profile = make_rgb_profile(XYZ_FROM_SRGB, decode=lambda signal: signal)
    path = write_png_with_chunk(tmp_path / "a.png", linear, b"iCCP", b"linear\0\0" + zlib.compress(profile))
    expected = 255 * encode_srgb(linear / 65535)  # Rounding to 8 bits before the conversion would be off by 6.
    np.testing.assert_allclose(255 * read_image(path), expected, atol=1.6)
    np.testing.assert_allclose(decode_image(path, cv2.IMREAD_COLOR_RGB), expected, atol=2)


def test_gray_profile_is_converted(tmp_path):
    levels = np.arange(256, dtype=np.uint8)[None]
    Image.fromarray(levels).save(tmp_path / "a.png", icc_profile=make_gray_profile(lambda signal: signal**1.8))
    expected = encode_srgb((levels / 255) ** 1.8)
    np.testing.assert_allclose(read_image(tmp_path / "a.png")[:, :, 1], expected, atol=1.5 / 255)


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_profile_is_converted(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    profile = make_cmyk_profile(lambda cyan, magenta, yellow, black: 0 if black else 100 - 50 * cyan)
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(path, icc_profile=profile)
    np.testing.assert_allclose(255 * read_image(path), 119, atol=2)  # L* = 50 is 119 in sRGB.


@pytest.mark.parametrize(
    "profile",
    [make_rgb_profile(XYZ_FROM_SRGB), P3_PROFILE[:200], b"corrupt", make_gray_profile(np.sqrt)],
    ids=["srgb", "truncated", "corrupt", "other color space"],
)
def test_srgb_or_invalid_profile_leaves_pixels_unchanged(tmp_path, profile):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(decode_image(tmp_path / "a.png", cv2.IMREAD_COLOR_RGB), pixels)


def test_profile_is_ignored_for_masks_and_maps(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(P3_IMAGE).save(path, icc_profile=P3_PROFILE)
    assert np.array_equal(read_oriented_image(path), P3_IMAGE[:, :, ::-1])
    for flags in (cv2.IMREAD_COLOR, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR):
        assert np.array_equal(decode_image(path, flags), P3_IMAGE[:, :, ::-1])
