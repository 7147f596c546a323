"""The inputs of the metrics: a probability map in its stored dtype, and the geometry of a mask."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike, NDArray

from endolens.core.arrays import Box, Mask
from endolens.core.errors import UsageError
from endolens.media.resizing import resize_image

EPSILON = float(np.spacing(1))


@dataclass(frozen=True)
class ProbabilityMap:
    """The probabilities `values / max_value`. An 8-bit map stays 8-bit, which makes its sums fast and exact."""

    values: NDArray[Any]
    max_value: int = 1
    _sums: dict[tuple[int, Box | None], float] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The sums computed so far, by power and box."""

    @classmethod
    def from_array(cls, array: ArrayLike) -> Self:
        """Create a map from (H, W) booleans, floats in 0..1, uint8 in 0..255 or uint16 in 0..65535."""
        values = to_plane(array, "prediction")
        if values.dtype == bool:
            return cls(cv2.threshold(values.view(np.uint8), 0, 255, cv2.THRESH_BINARY)[1], 255)
        if values.dtype.kind == "u" and values.itemsize <= 2:
            return cls(values.astype(f"u{values.itemsize}", copy=False), 256**values.itemsize - 1)
        low, high = values.min(), values.max()
        if not 0 <= low <= high <= 1:  # NaN fails this too
            raise UsageError(f"a prediction must lie in 0..1, got {low:g}..{high:g}; apply a sigmoid to logits")
        return cls(values if values.dtype == np.float32 else values.astype(np.float64, copy=False))

    def is_above(self, threshold: float) -> Mask:
        """Return the (H, W) mask of `probability > threshold`."""
        level = threshold * self.max_value
        return self.values > (np.float64(level) if self.values.dtype.kind == "f" else math.floor(level))

    def is_at_least(self, threshold: float) -> Mask:
        """Return the (H, W) mask of `probability >= threshold`."""
        level = threshold * self.max_value
        if self.values.dtype.kind != "f":
            return self.values >= math.ceil(level)
        rounded = self.values.dtype.type(level)  # comparing in the map's own dtype avoids converting it
        return self.values >= rounded if float(rounded) >= level else self.values > rounded

    def crop_values(self, box: Box) -> NDArray[np.float64]:
        """Return the probabilities inside `box`, in 0..1."""
        return np.divide(self.values[box.slices], self.max_value, dtype=np.float64)

    def sum_values(self, box: Box | None = None) -> float:
        """Return the sum of the probabilities inside `box`, or of all."""
        return self._sum_powers(1, box)

    def sum_squares(self, box: Box | None = None) -> float:
        """Return the sum of the squared probabilities inside `box`, or of all."""
        return self._sum_powers(2, box)

    def _sum_powers(self, power: int, box: Box | None) -> float:
        if (power, box) not in self._sums:
            values = self.values[box.slices] if box else self.values
            total = cv2.sumElems(values)[0] if power == 1 else cv2.norm(values, cv2.NORM_L2SQR)
            self._sums[power, box] = total / self.max_value**power
        return self._sums[power, box]

    def fill_pixels(self, pixels: Mask | None, value: Any = 0) -> Self:
        """Return a copy with the stored `value` on the (H, W) mask `pixels`."""
        if pixels is None:
            return self
        return type(self)(np.where(pixels, self.values.dtype.type(value), self.values), self.max_value)

    def resize_to(self, width: int, height: int) -> Self:
        """Return the map at that size."""
        values = resize_image(self.values, width, height)
        return self if values is self.values else type(self)(values, self.max_value)


def to_plane(array: ArrayLike, role: str) -> NDArray[Any]:
    """Return `array` as a numeric (H, W) array, or raise a UsageError that calls it `role`."""
    values = np.asarray(array)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
        raise UsageError(f"a {role} must be a (height, width) array of numbers, not {values.dtype} {values.shape}")
    return values


def resize_mask(mask: Mask, width: int, height: int) -> Mask:
    """Resize an (H, W) mask exactly as a prediction is resized, so that a perfect prediction stays perfect."""
    return ProbabilityMap.from_array(mask).resize_to(width, height).is_above(0.5)


def find_bounding_box(mask: Mask) -> Box:
    """Return the bounding box of an (H, W) mask. An empty mask gives a box with no area."""
    if not (rows := np.flatnonzero(mask.any(axis=1))).size:  # several times as fast as cv2.boundingRect
        return Box(0, 0, 0, 0)
    top, bottom = int(rows[0]), int(rows[-1]) + 1
    columns = np.flatnonzero(mask[top:bottom].any(axis=0))
    return Box(int(columns[0]), top, int(columns[-1]) + 1, bottom)


def pad_box(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    """Return `box` expanded by `margin` pixels, and clipped to an array of `shape`."""
    x0, y0, x1, y1 = box
    return Box(max(x0 - margin, 0), max(y0 - margin, 0), min(x1 + margin, shape[1]), min(y1 + margin, shape[0]))


def compute_centroid(mask: Mask) -> tuple[float, float]:
    """Return the mean column and row of a non-empty (H, W) mask."""
    box = find_bounding_box(mask)
    moments = cv2.moments(mask[box.slices].view(np.uint8), binaryImage=True)
    area = moments["m00"]
    return (moments["m10"] + box.x0 * area) / area, (moments["m01"] + box.y0 * area) / area


def fill_boxes(mask: Mask, boxes: Iterable[Box]) -> Mask:
    """Return a copy of an (H, W) mask that is also True inside `boxes`."""
    mask = mask.copy()
    for box in boxes:
        mask[box.slices] = True
    return mask


class PackedMask(NamedTuple):
    """An (H, W) mask, compressed to a few kilobytes at any size."""

    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def from_mask(cls, mask: Mask) -> Self:
        """Compress `mask`."""
        return cls(mask.shape, isal_zlib.compress(np.packbits(mask).data, 1))

    def unpack(self) -> Mask:
        """Return the mask."""
        bits = np.frombuffer(isal_zlib.decompress(self.data), np.uint8)
        return np.unpackbits(bits, count=math.prod(self.shape)).view(bool).reshape(self.shape)
