"""Converts HDR and wide-gamut RGB to SDR BT.709 (ITU-R BT.2100, BT.2087 and BT.2408)."""

from dataclasses import dataclass

import numpy as np

from memorability_core.array_type import Array

# ITU-T H.273 code points, used by FFmpeg, HEIF and PNG.
BT709, UNSPECIFIED, BT2020 = 1, 2, 9
SRGB, PQ, HLG = 13, 16, 18
REFERENCE_WHITE_NITS = 203
KNEE = 0.8  # The linear light level above which highlights are compressed.
_P3_TO_BT709 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]])
_BT709_CONVERSION_MATRICES = {
    BT2020: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]),
    11: _P3_TO_BT709,  # DCI-P3 uses the Display P3 matrix, because viewers adapt to its white point.
    12: _P3_TO_BT709,
}


def _convert_pq_to_nits(signal: Array) -> Array:
    """Return the display light in nits for the PQ-encoded `signal` in [0, 1]."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _convert_hlg_to_nits(signal: Array) -> Array:
    """Return the light in nits on a 1,000-nit display for the HLG-encoded RGB `signal` in [0, 1]."""
    scene_light = np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )
    luminance = scene_light @ np.array([0.2627, 0.6780, 0.0593])
    return 1000 * luminance[..., None] ** 0.2 * scene_light


def _compress_highlights(linear_rgb: Array) -> Array:
    """Compress `linear_rgb` above `KNEE` so that its 99th percentile is at most 1, preserving hue."""
    excess = (np.maximum(linear_rgb.max(axis=-1, keepdims=True), KNEE) - KNEE) / (1 - KNEE)
    peak_excess = max(1.0, float(np.quantile(excess, 0.99)))
    compressed_excess = np.minimum(excess * (1 + excess / peak_excess**2) / (1 + excess), 1)
    return linear_rgb * (KNEE + (1 - KNEE) * compressed_excess) / (KNEE + (1 - KNEE) * excess)


@dataclass(frozen=True)
class ColorTags:
    """The color `primaries` and `transfer` characteristics of a frame, as ITU-T H.273 code points."""

    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED

    @property
    def is_hdr_or_wide_gamut(self) -> bool:
        return self.transfer in (PQ, HLG) or self.primaries in _BT709_CONVERSION_MATRICES

    def convert_to_sdr(self, signal: Array) -> Array:
        """Return the RGB `signal`, of shape (..., 3) with values in [0, 1], as uint8 SDR BT.709."""
        gamma = 2.2 if self.transfer == SRGB else 2.4
        is_hdr = self.transfer in (PQ, HLG)
        convert_to_nits = _convert_pq_to_nits if self.transfer == PQ else _convert_hlg_to_nits
        linear_rgb = convert_to_nits(signal) / REFERENCE_WHITE_NITS if is_hdr else signal**gamma
        if self.primaries in _BT709_CONVERSION_MATRICES:
            linear_rgb = np.maximum(linear_rgb @ _BT709_CONVERSION_MATRICES[self.primaries].T, 0)
        linear_rgb = np.minimum(_compress_highlights(linear_rgb) if is_hdr else linear_rgb, 1)
        return np.round(255 * linear_rgb ** (1 / gamma)).astype(np.uint8)
