"""Finding the outline of the scope area, on any surround and among panels and insets.

The scope area is the largest solid region that matches no surround and crosses no panel's border. Its outline is that
region's convex hull, with each edge fitted to the full-size pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import Box, Mask, Pixels
from endolens.media.buffers import ImageBuffer
from endolens.media.layout.cells import (
    MIN_FEATURE_CELLS,
    MIN_SCOPE_FRACTION,
    erode_mask,
    get_cell_size,
    merge_masks,
    remove_thin_features,
    select_component,
)
from endolens.media.layout.edge_fitting import FittedEdges, fit_edges
from endolens.media.layout.panels import find_panels
from endolens.media.layout.polygons import (
    Points,
    fill_polygons,
    get_box_corners,
    intersect_half_planes,
    rasterize_polygon,
)
from endolens.media.layout.surround import Surround, find_surrounds, get_corner_seeds

HULL_TOLERANCE_CELLS = 0.6
EDGE_OFFSET = 0.6
MIN_SINGLE_CORNER_FRACTION = 0.2
"""A smaller background in only one corner of the frame is glare, shadow or an instrument."""


@dataclass(frozen=True, eq=False)
class ScopeArea:
    """The scope area, in pixels of the frame: a convex polygon, less the insets that overlap it."""

    polygon: Points
    insets: tuple[Box, ...] = ()

    @property
    def box(self) -> Box:
        """The bounding box of `polygon`."""
        return Box(*np.concatenate([self.polygon.min(axis=0), self.polygon.max(axis=0)]).round().astype(int).tolist())

    def fill_outside(self, plane: Pixels, box: Box, value: Sequence[float]) -> None:
        """Set what lies outside the area to `value`, in place. `plane` shows `box` of the frame, at any size."""
        size = np.array(plane.shape[1::-1])
        polygon, *insets = (
            (points - box[:2]) * size / box.size for points in (self.polygon, *map(get_box_corners, self.insets))
        )
        # The pixels on an edge are filled too, so the polygon grows by EDGE_OFFSET pixels in each direction.
        center = (polygon.min(axis=0) + polygon.max(axis=0)) / 2
        polygon = center + (polygon - center) * (1 + EDGE_OFFSET / np.maximum(1, polygon.max(axis=0) - center))
        fill_polygons(plane, [get_box_corners(Box(-2, -2, *(size + 2))), polygon], value)
        for inset in insets:
            fill_polygons(plane, [inset], value)

    def rasterise_mask(self, box: Box, width: int, height: int) -> Mask:
        """Return the (`height`, `width`) bool mask of the area within `box` of the frame."""
        plane = np.ones((height, width), np.uint8)
        self.fill_outside(plane, box, (0,))
        return plane.view(bool)


class _Segmentation(NamedTuple):
    """Each mask has a value per cell."""

    surround: Mask
    blank: Mask
    solid: Mask
    """Every region that is thick enough to be the scope area."""
    largest_region: Mask
    """The largest of those."""


def find_scope_area(buffer: ImageBuffer) -> ScopeArea | None:
    """Return the scope area of `buffer`, or None if the frame is blank or holds only text."""
    cell_size = get_cell_size(buffer)
    whole_frame = ScopeArea(get_box_corners(Box.from_size(buffer.width, buffer.height)))
    cells = np.asarray(cv2.cvtColor(buffer.subsample(cell_size), cv2.COLOR_RGB2YCrCb), np.uint8)
    grid = Box.from_size(cells.shape[1], cells.shape[0])
    if min(grid.size) < 2 * MIN_FEATURE_CELLS:
        return whole_frame
    surrounds = find_surrounds(cells, grid)
    is_surround = merge_masks((surround.mask for surround in surrounds), cells.shape[:2])
    panels = find_panels(buffer.rgb, cell_size, remove_thin_features(~is_surround))
    corner_count = sum(is_surround[seed.slices].mean() > 0.25 for seed in get_corner_seeds(grid))
    if not panels and corner_count < 2 and is_surround.mean() < MIN_SINGLE_CORNER_FRACTION:
        return whole_frame
    if segmentation := _segment_cells(cells, surrounds, panels):
        # A capture window has its own background, in the corners of its rectangle.
        region_box = Box.from_rect(*cv2.boundingRect(segmentation.largest_region.view(np.uint8)))
        if len(all_surrounds := find_surrounds(cells, region_box, surrounds)) > len(surrounds):
            segmentation = _segment_cells(cells, all_surrounds, panels)
    return segmentation and _trace_area(buffer, cell_size, segmentation, panels)


def _segment_cells(cells: Pixels, surrounds: Sequence[Surround], panels: Sequence[Box]) -> _Segmentation | None:
    is_surround = merge_masks((surround.mask for surround in surrounds), cells.shape[:2])
    # The median filter removes the ends of letters that touch the scope area.
    foreground = (~(is_surround | cv2.medianBlur(is_surround.view(np.uint8), 3).view(bool))).view(np.uint8)
    for panel in panels:
        cv2.rectangle(foreground, (panel.x0 - 1, panel.y0 - 1), (panel.x1, panel.y1), (0,))
    solid = remove_thin_features(foreground.view(bool))
    largest = max(_find_contours(solid), key=cv2.contourArea, default=None)
    if largest is None or cv2.contourArea(largest) < MIN_SCOPE_FRACTION * solid.size:
        return None
    is_blank = merge_masks((surround.blank_mask for surround in surrounds), cells.shape[:2])
    x, y = largest[0, 0].tolist()
    return _Segmentation(is_surround, is_blank, solid, select_component(solid, Box.from_rect(x, y, 1, 1)))


def _trace_area(buffer: ImageBuffer, cell_size: int, segmentation: _Segmentation, panels: Sequence[Box]) -> ScopeArea:
    frame, largest_region = Box.from_size(buffer.width, buffer.height), segmentation.largest_region
    insets = [panel for panel in panels if not largest_region[panel.slices].any()]
    is_inset = np.zeros_like(largest_region)
    for inset in insets:
        is_inset[inset.slices] = True

    def fit_hull(mask: Mask) -> tuple[Points, FittedEdges, Mask]:
        """The hull's vertices, its edges, and the cells that its straight edges alone enclose."""
        hull = cv2.convexHull(np.concatenate(_find_contours(mask)))
        vertices = cv2.approxPolyDP(hull, HULL_TOLERANCE_CELLS, True)[:, 0] * float(cell_size) + 0.5
        edges = fit_edges(buffer.rgb, vertices, cell_size)
        bound = intersect_half_planes(edges.half_planes.select_planes(edges.is_straight), frame, vertices.mean(axis=0))
        return vertices, edges, rasterize_polygon(bound / cell_size + 0.5, mask.shape)

    vertices, edges, is_enclosed = fit_hull(largest_region)
    # A dark lumen or glare can match the surround, and cut off part of the scope area.
    if (fragments := remove_thin_features(segmentation.solid & is_enclosed & ~largest_region & ~is_inset)).any():
        vertices, edges, is_enclosed = fit_hull(largest_region | fragments)
    # It also gives the hull soft edges that are not the scope area's. Those are dropped, unless they hide graphics.
    is_isolated = cv2.blur(segmentation.surround.view(np.uint8) * np.uint8(255), (5, 5)) > 100
    graphics = np.argwhere(is_enclosed & ~segmentation.blank & (is_isolated | is_inset))[:, ::-1] * cell_size + 0.5
    hides_graphics = (edges.half_planes.measure_distances(graphics.astype(float)) > cell_size).any(axis=0)
    half_planes = edges.half_planes.select_planes(edges.is_straight | edges.has_high_contrast | hides_graphics)

    core = erode_mask(rasterize_polygon(vertices / cell_size + 0.5, largest_region.shape), 5)
    overlapping = (Box(x0 - 1, y0 - 1, x1, y1) for x0, y0, x1, y1 in insets if core[y0:y1, x0:x1].any())
    return ScopeArea(
        intersect_half_planes(half_planes, frame, vertices.mean(axis=0)),
        tuple(Box(*(edge * cell_size for edge in inset)) for inset in overlapping),
    )


def _find_contours(mask: Mask) -> Sequence[cv2.typing.MatLike]:
    return cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
