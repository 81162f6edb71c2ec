"""Conversion to BT.709 of colors that are tagged with ITU-T H.273 code points (CICP), with HDR tone mapping."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_serial

# Code points from ITU-T H.273.
_TRANSFER_SRGB = 13
_TRANSFER_PQ = 16
_TRANSFER_HLG = 18
_PRIMARIES_UNSPECIFIED = 2
_PRIMARIES_BT2020 = 9
_PRIMARIES_DISPLAY_P3 = 12

# Matrices on linear RGB.
_BT709_FROM_PRIMARIES = {
    _PRIMARIES_BT2020: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    _PRIMARIES_DISPLAY_P3: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
}

# Reference levels from ITU-R BT.2408.
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2

_PQ_PEAK_NITS = 10_000
_DISPLAY_GAMMA = 2.4
_HDR_KNEE = 0.8  # Relative to reference white. Darker colors are unchanged; brighter ones are compressed below 1.
_SDR_KNEE = 2.0  # Above every SDR value, which disables the compression.
_LUT_SIZE = 2**16


@dataclass(frozen=True)
class Cicp:
    """The code points of the color primaries and the transfer function of a video or an image."""

    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_TRANSFER_PQ, _TRANSFER_HLG)

    @property
    def needs_conversion(self) -> bool:
        """Whether the colors are HDR or wide-gamut. All others are close enough to BT.709 to be used unchanged."""
        return self.is_hdr or self.primaries in _BT709_FROM_PRIMARIES

    def convert_to_bt709(self, signal: Array) -> Array:
        """Convert `signal`, (H, W, 3) uint16 RGB, to uint8."""
        primaries = _PRIMARIES_BT2020 if self.primaries == _PRIMARIES_UNSPECIFIED else self.primaries
        bt709_from_source = np.array(_BT709_FROM_PRIMARIES.get(primaries, np.eye(3)), np.float32)
        knee = _HDR_KNEE if self.is_hdr else _SDR_KNEE
        return _apply_tone_mapping(signal, *_build_lookup_tables(self.transfer), bt709_from_source, knee)


@cache
def _build_lookup_tables(transfer: int) -> tuple[Array, Array, Array]:
    """Return three tables for the transfer function `transfer`, each of `_LUT_SIZE` samples over [0, 1].

    They map the signal to linear light, its luminance to a gain, and display-linear light to a gamma-encoded byte.
    """
    levels = np.linspace(0, 1, _LUT_SIZE)
    gains = np.ones(_LUT_SIZE)
    encoded = levels ** (1 / _DISPLAY_GAMMA)
    if transfer == _TRANSFER_PQ:  # The EOTF of ITU-R BT.2100.
        root = levels ** (1 / 78.84375)
        linear = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        gains *= _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS
    elif transfer == _TRANSFER_HLG:  # The inverse OETF and the OOTF of ITU-R BT.2100.
        linear = np.where(levels <= 0.5, levels**2 / 3, (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        gains = levels ** (_HLG_SYSTEM_GAMMA - 1) * _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
    elif transfer == _TRANSFER_SRGB:  # IEC 61966-2-1.
        linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
        encoded = np.interp(levels, linear, levels)
    else:
        linear = levels**_DISPLAY_GAMMA
    return linear.clip(max=1).astype(np.float32), gains.astype(np.float32), (255 * encoded).round().astype(np.uint8)


@njit_serial
def _apply_tone_mapping(
    signal: Array, linear_lut: Array, gain_lut: Array, encoding_lut: Array, color_matrix: Array, knee: float
) -> Array:
    """Convert `signal` (H, W, 3) uint16 to uint8, compressing values above `knee` and applying `color_matrix`."""
    image = np.empty(signal.shape, np.uint8)
    for y in range(signal.shape[0]):
        for x in range(signal.shape[1]):
            r, g, b = linear_lut[signal[y, x, 0]], linear_lut[signal[y, x, 1]], linear_lut[signal[y, x, 2]]
            luminance = 0.2627 * r + 0.678 * g + 0.0593 * b
            gain = gain_lut[int(luminance * (_LUT_SIZE - 1))]
            # Using one gain for all three channels preserves the hue of highlights.
            excess = gain * max(r, g, b) - knee
            if excess > 0:
                gain *= (knee + (1 - knee) * excess / (1 - knee + excess)) / (knee + excess)
            for channel in range(3):
                value = gain * (
                    color_matrix[channel, 0] * r + color_matrix[channel, 1] * g + color_matrix[channel, 2] * b
                )
                image[y, x, channel] = encoding_lut[int(min(max(value, 0), 1) * (_LUT_SIZE - 1) + 0.5)]
    return image
