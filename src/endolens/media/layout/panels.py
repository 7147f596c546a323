"""Finding panels and insets: axis-aligned rectangles whose borders are straight discontinuities."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask, Pixels
from endolens.media.layout.cells import MIN_FEATURE_CELLS

SAMPLES_PER_CELL = 4
"""The resolution across a border. A fold of tissue is not straight to within that."""
MIN_CONTRAST = 4
WINDOW_CELLS = 15
MIN_WINDOW_DENSITY = 0.55
"""A line is a candidate border if this fraction of some WINDOW_CELLS consecutive cells shows a discontinuity."""
MAX_LINE_COUNT = 14
MIN_BORDER_DENSITY, BORDER_TOLERANCE_CELLS = 0.6, 4
MIN_OUTLINE_DENSITY = 0.68
MIN_EDGE_CELLS = 30
MAX_GAP_CELLS = 13


class _Lines(NamedTuple):
    """Parallel candidate borders, with the frame's edges first and last."""

    positions: NDArray[np.intp]
    edge_sums: NDArray[np.intp]
    """Along each line, the cumulative count of foreground cells that show a discontinuity."""
    foreground_sums: NDArray[np.intp]
    gap_sums: NDArray[np.intp]
    """Likewise, of those in the middle of MAX_GAP_CELLS consecutive ones that show none."""


def find_panels(pixels: Pixels, cell_size: int, foreground: Mask) -> list[Box]:
    """Return the panels in the RGB array `pixels`, as boxes on the grid of every `cell_size`th pixel.

    `foreground` has a value per cell. A border needs a discontinuity only where it crosses `foreground`.
    """
    row_count, column_count = foreground.shape
    factor = min(cell_size, SAMPLES_PER_CELL)
    rows = _find_lines(_subsample(pixels, cell_size, cell_size / factor, column_count, row_count * factor), foreground)
    samples = _subsample(pixels, cell_size / factor, cell_size, column_count * factor, row_count)
    columns = _find_lines(np.asarray(cv2.transpose(samples), np.uint8), np.ascontiguousarray(foreground.T))
    (top, bottom), (left, right) = _pair_lines(rows), _pair_lines(columns)
    x0, x1, y0, y1 = columns.positions[left], columns.positions[right], rows.positions[top], rows.positions[bottom]

    def sum_borders(row_sums: NDArray[np.intp], column_sums: NDArray[np.intp]) -> NDArray[np.intp]:
        """(4, row pairs, column pairs): the count along each border of each rectangle."""
        horizontal, vertical = row_sums[:, x1] - row_sums[:, x0], (column_sums[:, y1] - column_sums[:, y0]).T
        return np.stack([horizontal[top], horizontal[bottom], vertical[:, left], vertical[:, right]])

    edges = sum_borders(rows.edge_sums, columns.edge_sums)
    lengths = sum_borders(rows.foreground_sums, columns.foreground_sums)
    is_panel = (edges + BORDER_TOLERANCE_CELLS >= MIN_BORDER_DENSITY * lengths).all(axis=0)
    is_panel &= edges.sum(axis=0) >= np.maximum(MIN_EDGE_CELLS, MIN_OUTLINE_DENSITY * lengths.sum(axis=0))
    is_panel &= sum_borders(rows.gap_sums, columns.gap_sums).max(axis=0) == 0
    row_pairs, column_pairs = np.nonzero(is_panel)
    corners = np.column_stack([x0[column_pairs], y0[row_pairs], x1[column_pairs], y1[row_pairs]])
    return [Box(*corner) for corner in corners.tolist()]


def _subsample(pixels: Pixels, x_step: float, y_step: float, width: int, height: int) -> Pixels:
    cells = cv2.resize(pixels, None, fx=1 / x_step, fy=1 / y_step, interpolation=cv2.INTER_NEAREST)[:height, :width]
    padded = cv2.copyMakeBorder(cells, 0, height - cells.shape[0], 0, width - cells.shape[1], cv2.BORDER_REPLICATE)
    return np.asarray(padded, np.uint8)


def _find_lines(samples: Pixels, foreground: Mask) -> _Lines:
    """The horizontal candidates. `samples` has one column and several rows per cell of `foreground`."""
    factor = len(samples) // len(foreground)
    gradient = cv2.cvtColor(cv2.absdiff(samples[2:], samples[:-2]), cv2.COLOR_RGB2GRAY)
    gradient = cv2.copyMakeBorder(gradient, 3, 3, 0, 0, cv2.BORDER_CONSTANT)
    above, below = gradient[:-4], gradient[4:]
    threshold = cv2.addWeighted(cv2.min(above, below), 2, cv2.max(above, below), 0.5, MIN_CONTRAST)
    is_edge = cv2.compare(gradient[2:-2], threshold, cv2.CMP_GT)
    near_foreground = cv2.dilate(foreground.view(np.uint8), np.ones((3, 1), np.uint8))
    is_edge = cv2.copyTo(is_edge, near_foreground.repeat(factor, axis=0))
    densities = cv2.blur(is_edge, (WINDOW_CELLS, 1)).max(axis=1)
    scores = np.where(densities > 255 * MIN_WINDOW_DENSITY, is_edge.sum(axis=1, dtype=np.int32), 0)
    line_indices: list[int] = []
    while len(line_indices) < MAX_LINE_COUNT and scores[index := int(scores.argmax())]:
        line_indices.append(index)
        scores[max(0, index - 2) : index + 3] = 0
    indices = np.array(sorted(line_indices), np.intp)
    sums = np.zeros((3, len(indices) + 2, foreground.shape[1] + 1), np.intp)
    if line_indices:
        edges, crossed = is_edge[indices] // 255, near_foreground[indices // factor]
        gaps = cv2.erode(crossed - edges, np.ones((1, MAX_GAP_CELLS), np.uint8))
        sums[:, 1:-1, 1:] = np.cumsum([edges, crossed, gaps], axis=2)
    return _Lines(np.array([0, *-(-indices // factor), len(foreground)]), *sums)


def _pair_lines(lines: _Lines) -> tuple[NDArray[np.intp], ...]:
    """The indices of each two lines that are far enough apart to be opposite borders."""
    return np.nonzero(lines.positions - lines.positions[:, None] >= MIN_FEATURE_CELLS)
