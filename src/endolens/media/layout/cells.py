"""The coarse grid on which a frame's layout is analysed, and morphology on masks of its cells."""

from collections.abc import Iterable

import cv2
import numpy as np

from endolens.core.arrays import Box, Mask, Pixels
from endolens.media.buffers import ImageBuffer

GRID_SIZE = 144
"""The geometric mean of the grid's width and height, in cells."""
MIN_SCOPE_FRACTION = 0.02
"""The smallest fraction of the frame that the scope area can cover."""
MIN_FEATURE_CELLS = 7
"""Thinner features, such as text, are not part of the scope area."""


def get_cell_size(buffer: ImageBuffer) -> int:
    """Return the width and height of a cell of `buffer`, in pixels. A cell has the value of its top-left pixel."""
    return max(1, round((buffer.width * buffer.height) ** 0.5 / GRID_SIZE))


def make_square_kernel(kernel_size: int) -> Pixels:
    """Return a (`kernel_size`, `kernel_size`) structuring element."""
    return np.ones((kernel_size, kernel_size), np.uint8)


def dilate_mask(mask: Mask, kernel_size: int) -> Mask:
    """Return the (H, W) bool `mask` dilated by a square of `kernel_size`."""
    return cv2.dilate(mask.view(np.uint8), make_square_kernel(kernel_size)).view(bool)


def erode_mask(mask: Mask, kernel_size: int) -> Mask:
    """Return the (H, W) bool `mask` eroded by a square of `kernel_size`."""
    return cv2.erode(mask.view(np.uint8), make_square_kernel(kernel_size)).view(bool)


def remove_thin_features(mask: Mask) -> Mask:
    """Return the morphological opening of the (H, W) bool `mask` by a square of MIN_FEATURE_CELLS."""
    kernel = make_square_kernel(MIN_FEATURE_CELLS)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, kernel, borderValue=(0,)).view(bool)


def merge_masks(masks: Iterable[Mask], shape: tuple[int, ...]) -> Mask:
    """Return the union of `masks`, of which there may be none, as a bool array of `shape`."""
    union = np.zeros(shape, bool)
    for mask in masks:
        union |= mask
    return union


def select_component(mask: Mask, seed: Box) -> Mask:
    """Return the 8-connected component of `mask` that contains its first cell within `seed`, or an empty mask."""
    labels = mask.astype(np.uint8)
    rows, columns = mask[seed.slices].nonzero()
    if len(rows):
        cv2.floodFill(labels, None, (int(columns[0]) + seed.x0, int(rows[0]) + seed.y0), (2,), flags=8)
    return np.equal(labels, 2)
