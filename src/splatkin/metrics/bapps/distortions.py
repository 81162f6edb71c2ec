"""Image distortions of the kinds in the BAPPS traditional set. The strength ranges are this project's, not BAPPS's."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from splatkin.arrays import Array, check_shapes

# Takes an image (H, W, 3) float32, a strength from 0 to 1, and a random number generator.
Distortion = Callable[[Array, float, Generator], Array]


def _sample_sign(rng: Generator) -> float:
    return float(rng.choice([-1, 1]))


def _sample_direction(rng: Generator, *shape: int) -> Array:
    vector = rng.normal(size=shape)
    return vector / np.linalg.norm(vector)


def _shift_lightness(image: Array, strength: float, rng: Generator) -> Array:
    return image + 0.25 * strength * _sample_sign(rng)


def _shift_color(image: Array, strength: float, rng: Generator) -> Array:
    return image + 0.3 * strength * _sample_direction(rng, 3)


def _scale_contrast(image: Array, strength: float, rng: Generator) -> Array:
    return image.mean() + (image - image.mean()) * 2.5 ** (strength * _sample_sign(rng))


def _scale_saturation(image: Array, strength: float, rng: Generator) -> Array:
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[:, :, None]
    return gray + (image - gray) * (1 + strength * _sample_sign(rng))


def _add_uniform_noise(image: Array, strength: float, rng: Generator) -> Array:
    return image + 0.2 * strength * rng.uniform(-1, 1, image.shape)


def _add_gaussian_noise(exponent: float, image: Array, strength: float, rng: Generator) -> Array:
    """Add noise whose power spectrum is proportional to frequency ** `exponent`."""
    frequencies = np.hypot(np.fft.fftfreq(len(image))[:, None], np.fft.rfftfreq(image.shape[1]))
    gains = np.maximum(frequencies, 1 / max(image.shape))[:, :, None] ** (exponent / 2)
    white_spectrum = np.fft.rfft2(rng.normal(size=image.shape), axes=(0, 1))
    noise = np.fft.irfft2(white_spectrum * gains, image.shape[:2], (0, 1))
    return image + 0.12 * strength * noise / noise.std()


def _add_checkerboard(image: Array, strength: float, rng: Generator) -> Array:
    squares = (np.indices(image.shape[:2]) // rng.integers(1, 4)).sum(0) % 2
    return image + 0.2 * strength * (squares[:, :, None] - 0.5)


def _apply_gaussian_blur(image: Array, strength: float, rng: Generator) -> Array:
    return cv2.GaussianBlur(image, (0, 0), 0.1 + 3 * strength)


def _apply_bilateral_blur(image: Array, strength: float, rng: Generator) -> Array:
    return cv2.bilateralFilter(image, 0, 1e-3 + 0.8 * strength, 0.5 + 3 * strength)


def _make_pixel_grid(image: Array) -> Array:
    """Return the (x, y) coordinates of each pixel of `image`, as (H, W, 2)."""
    return np.indices(image.shape[:2])[::-1].transpose(1, 2, 0)


def _warp_image(image: Array, offsets_px: Array) -> Array:
    """Resample `image` at each pixel plus its (x, y) offset. `offsets_px` is (2,) or (H, W, 2)."""
    source_px = _make_pixel_grid(image) + offsets_px
    return cv2.remap(image, source_px.astype(np.float32), np.empty(0), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def _translate_image(image: Array, strength: float, rng: Generator) -> Array:
    return _warp_image(image, 4 * strength * _sample_direction(rng, 2))


def _apply_projective_warp(perspective_scale: float, image: Array, strength: float, rng: Generator) -> Array:
    """Apply a random homography, which is affine if `perspective_scale` is 0."""
    half_size_px = np.array(image.shape[1::-1]) / 2
    points = np.dstack([_make_pixel_grid(image) / half_size_px - 1, np.ones(image.shape[:2])])
    perturbation = _sample_direction(rng, 3, 3) * [[1], [1], [perspective_scale]]
    transformed = points @ (np.eye(3) + 8 * strength / max(*half_size_px, 32) * perturbation).T
    return _warp_image(image, (transformed[:, :, :2] / transformed[:, :, 2:] - points[:, :, :2]) * half_size_px)


def _apply_mesh_warp(interpolation: int, image: Array, strength: float, rng: Generator) -> Array:
    control_offsets_px = 2.5 * strength * rng.normal(size=(len(image) // 16 + 2, image.shape[1] // 16 + 2, 2))
    return _warp_image(image, cv2.resize(control_offsets_px, image.shape[1::-1], interpolation=interpolation))


def _add_ghosting(image: Array, strength: float, rng: Generator) -> Array:
    return (image + _warp_image(image, 8 * strength * _sample_direction(rng, 2))) / 2


def _add_chromatic_aberration(image: Array, strength: float, rng: Generator) -> Array:
    offset_px = 3 * strength * _sample_direction(rng, 2)
    return np.dstack([_warp_image(image, sign * offset_px)[:, :, channel] for channel, sign in enumerate((1, 0, -1))])


def _compress_jpeg(image: Array, strength: float, rng: Generator) -> Array:
    options = [cv2.IMWRITE_JPEG_QUALITY, round(100 * 0.04**strength)]
    encoded = cv2.imencode(".jpg", cv2.convertScaleAbs(image[:, :, ::-1], alpha=255), options)[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)) / 255


DISTORTIONS: dict[str, dict[str, Distortion]] = {
    "photometric": {
        "lightness": _shift_lightness,
        "color": _shift_color,
        "contrast": _scale_contrast,
        "saturation": _scale_saturation,
    },
    "noise": {
        "uniform noise": _add_uniform_noise,
        "white noise": partial(_add_gaussian_noise, 0),
        "pink noise": partial(_add_gaussian_noise, -1),
        "blue noise": partial(_add_gaussian_noise, 1),
        "checkerboard": _add_checkerboard,
    },
    "blur": {"gaussian blur": _apply_gaussian_blur, "bilateral blur": _apply_bilateral_blur},
    "warp": {
        "shift": _translate_image,
        "affine": partial(_apply_projective_warp, 0),
        "homography": partial(_apply_projective_warp, 1),
        "linear warp": partial(_apply_mesh_warp, cv2.INTER_LINEAR),
        "cubic warp": partial(_apply_mesh_warp, cv2.INTER_CUBIC),
        "ghosting": _add_ghosting,
        "chromatic aberration": _add_chromatic_aberration,
    },
    "compression": {"jpeg": _compress_jpeg},
}
_DISTORTIONS_BY_NAME = {name: distortion for family in DISTORTIONS.values() for name, distortion in family.items()}


def distort(image: Array, kind: str | None = None, strength: float | None = None, *, seed: int | Generator) -> Array:
    """Return a distorted copy of `image`. The strengths are scaled for patches of about 64 pixels.

    Args:
        image: (H, W, 3) floats from 0 to 1. It is not modified.
        kind: A family in `DISTORTIONS`, or one distortion of a family. By default a random family.
        strength: From 0 (no visible change) to 1. By default uniformly random.
        seed: Determines every random choice.
    """
    check_shapes(image=(image, "H W 3"))
    rng = np.random.default_rng(seed)
    if not kind:
        kind = str(rng.choice(list(DISTORTIONS)))
    if kind in DISTORTIONS:
        kind = str(rng.choice(list(DISTORTIONS[kind])))
    if strength is None:
        strength = rng.uniform()
    if kind not in _DISTORTIONS_BY_NAME:
        raise ValueError(f"kind must be one of {', '.join([*DISTORTIONS, *_DISTORTIONS_BY_NAME])}, got {kind!r}")
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be from 0 to 1, got {strength}")
    if not (image.min() >= 0 and image.max() <= 1):
        raise ValueError(f"image values must be from 0 to 1, got {image.min():.4g} to {image.max():.4g}")
    return _DISTORTIONS_BY_NAME[kind](image.astype(np.float32), strength, rng).clip(0, 1).astype(np.float32)
