"""Polygons in continuous pixel coordinates: pixel (0, 0) covers the square from (0, 0) to (1, 1)."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask, Pixels

Points = NDArray[np.float64]
"""(N, 2): x and y."""
FRACTION_BITS = 4


class HalfPlanes(NamedTuple):
    """The points p for which `normals @ p <= offsets`. Normals have unit length."""

    normals: Points
    offsets: NDArray[np.float64]

    def select_planes(self, is_selected: Mask) -> "HalfPlanes":
        """Return the half-planes for which the (N,) array `is_selected` is true."""
        return HalfPlanes(self.normals[is_selected], self.offsets[is_selected])

    def measure_distances(self, points: Points) -> NDArray[np.float64]:
        """Return the signed distances, (point count, half-plane count), which are positive outside."""
        return points @ self.normals.T - self.offsets


def build_half_planes(starts: Points, ends: Points, interior: Points) -> HalfPlanes:
    """Return the half-planes that are bounded by the lines from `starts` to `ends` and contain the point `interior`."""
    spans = ends - starts
    normals = spans[:, ::-1] * (1, -1) / np.hypot(*spans.T)[:, None]
    normals = np.where((normals * (starts - interior)).sum(axis=1, keepdims=True) < 0, -normals, normals)
    return HalfPlanes(normals, (normals * starts).sum(axis=1))


def intersect_half_planes(half_planes: HalfPlanes, box: Box, interior: Points) -> Points:
    """Return the polygon of `box` inside every half-plane, from the convex hull of their duals about `interior`."""
    normals = np.vstack([half_planes.normals, [[-1, 0], [0, -1], [1, 0], [0, 1]]])
    offsets = np.concatenate([half_planes.offsets, [-box.x0, -box.y0, box.x1, box.y1]])
    duals = normals / np.maximum(offsets - normals @ interior, 1)[:, None]
    duals = duals[cv2.convexHull(duals.astype(np.float32), returnPoints=False).ravel()]
    pairs = np.stack([duals, np.roll(duals, -1, axis=0)], axis=1)
    return np.linalg.solve(pairs, np.ones((len(pairs), 2, 1)))[..., 0] + interior


def get_box_corners(box: Box) -> Points:
    """Return the (4, 2) polygon of `box`."""
    return np.array([[box.x0, box.y0], [box.x1, box.y0], [box.x1, box.y1], [box.x0, box.y1]], float)


def fill_polygons(plane: Pixels, polygons: Sequence[Points], value: Sequence[float]) -> None:
    """Set `polygons` in `plane` to `value` in place, by the even-odd rule, with the pixels that an edge crosses."""
    vertices = [((polygon - 0.5) * 2**FRACTION_BITS).round().astype(np.int32) for polygon in polygons]
    cv2.fillPoly(plane, vertices, value, shift=FRACTION_BITS)


def rasterize_polygon(polygon: Points, shape: tuple[int, ...]) -> Mask:
    """Return the bool mask of `polygon`, in an array of `shape`."""
    plane = np.zeros(shape, np.uint8)
    fill_polygons(plane, [polygon], (1,))
    return plane.view(bool)
