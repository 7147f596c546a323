"""From a DICOM frame's stored samples to the RGB that a viewer shows."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut

from endolens.core.arrays import Pixels
from endolens.media.stills.bit_depth import infer_white_level, scale_to_eight_bits


class DisplayTransform:
    """One mapping for all of a file's frames. `read_frames` is called only if the mapping depends on their values."""

    def __init__(self, header: Dataset, read_frames: Callable[[], Iterable[NDArray[Any]]]) -> None:
        self._header, self._read_frames = header, read_frames
        self._photometric = str(header.get("PhotometricInterpretation", ""))
        self._declared_white_level = 2 ** int(header.get("BitsStored") or header.BitsAllocated) - 1

    def convert_to_rgb(self, samples: NDArray[Any], is_ycbcr: bool) -> Pixels:
        """Return a frame's (H, W) or (H, W, C) `samples` as (H, W, 3) uint8 RGB."""
        if self._photometric == "PALETTE COLOR":
            colors = apply_color_lut(samples, self._header)[..., :3]
            return np.ascontiguousarray(scale_to_eight_bits(colors, 255 if colors.max() < 256 else 65535))
        if samples.ndim == 2:
            gray = self._scale_gray(samples)
            return np.dstack([255 - gray if self._photometric == "MONOCHROME1" else gray] * 3)
        pixels = np.ascontiguousarray(samples[..., :3])
        if pixels.dtype != np.uint8 or self._declared_white_level < 255:
            pixels = scale_to_eight_bits(pixels, self._color_white_level)
        if not is_ycbcr:
            return pixels
        if "PARTIAL" in self._photometric:
            luma, chroma = scale_to_eight_bits(pixels[..., :1], 235, 16), scale_to_eight_bits(pixels[..., 1:], 240, 16)
            pixels = np.dstack([luma, chroma])
        # OpenCV orders the chroma planes Cr, Cb.
        return np.asarray(cv2.cvtColor(pixels.take((0, 2, 1), axis=2), cv2.COLOR_YCrCb2RGB), np.uint8)

    def _scale_gray(self, samples: NDArray[Any]) -> Pixels:
        center, width = (np.ravel(self._header.get(name, [])) for name in ("WindowCenter", "WindowWidth"))
        if center.size and width.size and center[0] is not None and (width[0] or 0) > 0:
            values = apply_modality_lut(samples, self._header)
            return scale_to_eight_bits(values, float(center[0] + width[0] / 2), float(center[0] - width[0] / 2))
        if samples.dtype == np.uint8:
            return scale_to_eight_bits(samples, min(self._declared_white_level, 255))
        black, white = self._gray_range
        return scale_to_eight_bits(samples, white, black)

    @cached_property
    def _gray_range(self) -> tuple[float, float]:
        """The declared range if the samples reach its upper half, and otherwise their minimum and maximum."""
        ranges = np.array([(np.nanmin(samples), np.nanmax(samples)) for samples in self._read_frames()], float)
        low, high = float(ranges.min()), float(ranges.max())
        is_unsigned = self._header.get("PixelRepresentation") == 0
        return (0, self._declared_white_level) if is_unsigned and high > self._declared_white_level / 2 else (low, high)

    @cached_property
    def _color_white_level(self) -> int:
        """Writers that leave BitsStored at 16 may still use only the low bits."""
        declared_level = self._declared_white_level
        return infer_white_level(self._read_frames()) if declared_level == 65535 else declared_level
