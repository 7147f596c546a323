"""Reducing samples of more than 8 bits, which often fill only the low 10, 12 or 14 bits of a 16-bit file."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Pixels

_BIT_DEPTHS = (8, 10, 12, 14, 16)


def infer_white_level(frames: Iterable[NDArray[Any]], min_bit_depth: int = 8) -> int:
    """Return the sample value that is white in all of `frames`.

    For integers it is the maximum of the smallest usual bit depth that holds every sample. Floating-point samples are
    in 0..1 unless they reach 2.
    """
    peak, is_float, is_upscaled = 0.0, False, True
    for samples in frames:
        is_float = samples.dtype.kind == "f"
        peak = max(peak, float(np.nanmax(samples)))
        is_upscaled = is_upscaled and samples.dtype.kind in "iu" and _is_upscaled(samples)
    if is_float and peak < 2:
        return 1
    if is_upscaled:
        return 65535
    if is_float:
        peak /= 1.25  # filters overshoot
    limits = (2**depth - 1 for depth in _BIT_DEPTHS if depth >= min_bit_depth)
    return next((limit for limit in limits if peak <= limit), max(int(min(peak, 2**32)), 65535))


def _is_upscaled(samples: NDArray[Any]) -> bool:
    """Return whether 8 bits were shifted or replicated to fill 16, in which case low values mean a dark frame."""
    if samples.itemsize < 2 or samples.max() > 65535:
        return False
    low_bytes = samples & 255
    return not low_bytes.any() or np.array_equal(low_bytes, samples >> 8)


def scale_to_eight_bits(samples: NDArray[Any], white_level: float, black_level: float = 0) -> Pixels:
    """Return `samples` as uint8, with `black_level`..`white_level` mapped linearly to 0..255 and the rest clipped."""
    if (black_level, white_level) == (0, 255) and samples.dtype == np.uint8:
        return samples
    if black_level == 0 and white_level and samples.dtype == np.uint16:
        return np.asarray(cv2.convertScaleAbs(samples, alpha=255 / white_level), np.uint8)
    levels = (samples.astype(np.float32) - black_level) * (255 / ((white_level - black_level) or 1))
    return np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8)


def to_eight_bits(samples: NDArray[Any]) -> Pixels:
    """Return `samples` as uint8, scaled by their inferred white level."""
    return samples if samples.dtype == np.uint8 else scale_to_eight_bits(samples, infer_white_level([samples]))
