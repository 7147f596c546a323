"""The network's crop: the bounding box of the scope area, which is the part of a frame that shows the scope's image.

On a dark margin the box comes from a threshold, which is fast and is the crop that the models were trained on. On any
other surround it comes from `layout.scope_area`.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Pixels
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.layout.cells import MIN_FEATURE_CELLS, MIN_SCOPE_FRACTION, get_cell_size, make_square_kernel
from endolens.media.layout.scope_area import find_scope_area
from endolens.media.layout.surround import SEED_SIZE, fit_surround, get_corner_seeds, is_dark_color

MAX_MARGIN_LEVEL = 48
"""A margin pixel is below this level in every channel."""
MARGIN_NOISE = 8
MIN_TISSUE_LUMA, MIN_TISSUE_CR = 60, 145
"""A solid color with at least this Y and Cr may be saturated tissue, so the crop keeps it."""
MIN_SURROUND_FRACTION = 0.08
"""Of the frame's area. A status bar covers less."""
MIN_DARK_SURROUND_FRACTION = 0.35
"""The corners around a circular scope area that fills the frame cover less."""

Plane = NDArray[Any]


def find_field(pixels: Pixels) -> Box:
    """Return the field of view of the (H, W, 3) RGB array `pixels`, or the whole frame if it has none."""
    return detect_field_of_view(RgbBuffer(pixels)) or Box.from_size(pixels.shape[1], pixels.shape[0])


def detect_field_of_view(buffer: ImageBuffer) -> Box | None:
    """Return the bounding box of the scope area in `buffer`, or None if the frame is blank or holds only text."""
    cell_size = get_cell_size(buffer)
    cells = buffer.subsample(cell_size)
    contour, margin = _find_contour_and_margin(cells)
    if _has_other_surround(cells, has_dark_margin=margin is not None):
        area = find_scope_area(buffer)
        return area.box if area else None
    if contour is None:
        return None
    red = buffer.rgb[..., 0]
    margin_level = int(red[margin[0] * cell_size, margin[1] * cell_size]) + MARGIN_NOISE if margin else -1
    return _refine_box(red, _get_bounding_box(contour), cell_size, margin_level)


def _has_other_surround(rgb_cells: Pixels, has_dark_margin: bool) -> bool:
    """Return whether the frame has a background that the threshold would classify as foreground."""
    cells = np.asarray(cv2.cvtColor(rgb_cells, cv2.COLOR_RGB2YCrCb), np.uint8)
    if min(cells.shape[:2]) < SEED_SIZE:
        return False
    seeds = get_corner_seeds(Box.from_size(cells.shape[1], cells.shape[0]))
    for surround in filter(None, (fit_surround(cells, seed, skip_dark=has_dark_margin) for seed in seeds)):
        corner_count = sum(surround.covers_seed(seed, 0.25) for seed in seeds)  # an inset reaches only one
        min_fraction = MIN_DARK_SURROUND_FRACTION if is_dark_color(surround.color) else MIN_SURROUND_FRACTION
        may_be_tissue = surround.color[0] >= MIN_TISSUE_LUMA and surround.color[1] >= MIN_TISSUE_CR
        if corner_count >= 2 and surround.mask.mean() > min_fraction and not may_be_tissue:
            return True
    return False


def _find_contour_and_margin(cells: Pixels) -> tuple[Plane | None, tuple[int, int] | None]:
    """Return the contour of the scope area, and the (row, column) of a margin cell."""
    red, green, blue = cv2.split(cells)
    green_blue_max = cv2.max(green, blue)
    level = cv2.max(red, green_blue_max)
    gradient = cv2.morphologyEx(level, cv2.MORPH_GRADIENT, make_square_kernel(2))
    redness = red.astype(np.int16) - green  # tissue is red even in shadow, and green under narrow-band light
    margin = _find_margin_pixel(level, (level < MAX_MARGIN_LEVEL) & (gradient < 3) & (np.abs(redness) < 6))
    foreground = ~_detect_graphics(red, green_blue_max, gradient)
    if margin:
        foreground &= level > level[margin] + MARGIN_NOISE
    without_text = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_OPEN, make_square_kernel(MIN_FEATURE_CELLS))
    return _select_tissue_contour(without_text, redness), margin


def _find_margin_pixel(level: Plane, is_blank: Plane) -> tuple[int, int] | None:
    """Return (row, column) of the margin cell at the 80th percentile level, since margins often have two shades."""
    is_blank[4:-4, 4:-4] = False
    indices = np.flatnonzero(is_blank)
    if len(indices) < sum(level.shape) / 4:
        return None
    indices = indices[np.argsort(level.ravel()[indices], kind="stable")]
    return divmod(int(indices[len(indices) * 4 // 5]), level.shape[1])


def _detect_graphics(red: Plane, green_blue_max: Plane, gradient: Plane) -> Plane:
    """Return the mask of panels and insets: wide, flat regions that are neither red nor saturated white."""

    def remove_thin_regions(area: Plane) -> Plane:
        return cv2.morphologyEx(area.view(np.uint8), cv2.MORPH_OPEN, make_square_kernel(3))

    graphics = remove_thin_regions((green_blue_max >= red) & (gradient == 0) & (red < 235)).view(bool)
    is_saturated = cv2.subtract(green_blue_max, red) > 50
    if is_saturated.any():  # a scope-position inset is flat only around its drawing
        is_flat = remove_thin_regions(is_saturated & (gradient < 4))
        graphics |= is_saturated & cv2.dilate(is_flat, make_square_kernel(31)).view(bool)
    return graphics


def _select_tissue_contour(foreground: Plane, redness: Plane) -> Plane | None:
    """Return the points of the largest contour, and of any large red contour that a dark band separates from it."""
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    areas = [cv2.contourArea(contour) for contour in contours]
    if not contours or (largest := max(areas)) < MIN_SCOPE_FRACTION * foreground.size:
        return None
    large_contours = [contour for contour, area in zip(contours, areas, strict=True) if area > 0.3 * largest]
    tissue = [contour for contour in large_contours if redness[_get_bounding_box(contour).slices].mean() > 6]
    return np.concatenate(tissue or [contours[areas.index(largest)]])


def _get_bounding_box(points: Plane) -> Box:
    return Box.from_rect(*cv2.boundingRect(points))


def _refine_box(plane: Pixels, cell_box: Box, cell_size: int, level: int) -> Box:
    """Convert `cell_box` to pixels. Each true edge lies within `cell_size` pixels outside it."""

    def find_edge(lines: Pixels, start_index: int, direction: int) -> int:
        """Return the index of the outermost foreground line, searching from `start_index` in `direction`."""
        outward_lines = lines[start_index::direction][:cell_size]
        counts = (outward_lines > level).sum(axis=1)
        dark_indices = np.flatnonzero(counts < counts[0] / 4)
        return start_index + direction * (int(dark_indices[0] if len(dark_indices) else len(counts)) - 1)

    x0, y0, x1, y1 = (cell_size * edge for edge in np.subtract(cell_box, (0, 0, 1, 1)).tolist())
    rows, columns = plane[:, x0 : x1 + 1 : cell_size], plane[y0 : y1 + 1 : cell_size].T
    left, right = find_edge(columns, x0, -1), find_edge(columns, x1, 1) + 1
    return Box(left, find_edge(rows, y0, -1), right, find_edge(rows, y1, 1) + 1)
