"""Fitting the edges of a coarse polygon to the discontinuities of the full-size image."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Mask, Pixels
from endolens.media.layout.polygons import HalfPlanes, Points, build_half_planes

PROFILE_COUNT = 12
"""How many intensity profiles are sampled across each edge."""
PROFILE_POSITIONS = (np.arange(PROFILE_COUNT) + 0.5) / PROFILE_COUNT
PROFILE_PAIRS = np.triu_indices(PROFILE_COUNT, PROFILE_COUNT // 3)
SEARCH_CELLS = 2.5
MIN_STEP_CONTRAST = 5
MIN_INLIER_FRACTION = 0.5
HIGH_CONTRAST, MIN_HIGH_CONTRAST_FRACTION = 40, 0.7


class FittedEdges(NamedTuple):
    """One half-plane and two flags per polygon edge."""

    half_planes: HalfPlanes
    is_straight: Mask
    """Whether each edge has a sharp, straight discontinuity. The other edges are not moved."""
    has_high_contrast: Mask
    """Whether most of each edge has a strong discontinuity near it, straight or not."""


def fit_edges(pixels: Pixels, vertices: Points, cell_size: int) -> FittedEdges:
    """Return the edges of the convex polygon `vertices`, accurate to `cell_size`, fitted to the RGB `pixels`."""
    starts, ends, interior = vertices, np.roll(vertices, -1, axis=0), vertices.mean(axis=0)
    normals = build_half_planes(starts, ends, interior).normals
    shifts, contrasts, is_step = _locate_steps(pixels, starts, ends, normals, cell_size)
    start_shifts, end_shifts, inlier_fractions = _fit_lines(shifts, is_step, tolerance=1.5 + 0.3 * cell_size)
    has_high_contrast = (contrasts > HIGH_CONTRAST).mean(axis=1) > MIN_HIGH_CONTRAST_FRACTION
    # Where the scope area reaches the frame's border, a weak discontinuity, or one further in, belongs to the tissue.
    outer_points = (starts + ends) / 2 + cell_size * normals
    is_on_border = ((outer_points < 0) | (outer_points > pixels.shape[1::-1])).any(axis=1)
    inward_shifts = np.maximum(0, -np.minimum(start_shifts, end_shifts))
    is_straight = (inlier_fractions >= MIN_INLIER_FRACTION) & ~(
        is_on_border & ((inward_shifts > 1) | ~has_high_contrast)
    )

    def move_edges(is_moved: Mask) -> HalfPlanes:
        directions = normals * is_moved[:, None]
        moved_starts, moved_ends = starts + start_shifts[:, None] * directions, ends + end_shifts[:, None] * directions
        return build_half_planes(moved_starts, moved_ends, interior)

    # A short edge with a wrong slope would cut into the polygon far from its own ends.
    is_straight &= move_edges(is_straight).measure_distances(vertices).max(axis=0) <= inward_shifts + cell_size / 2
    return FittedEdges(move_edges(is_straight), is_straight, has_high_contrast & ~is_on_border)


def _locate_steps(
    pixels: Pixels, starts: Points, ends: Points, normals: Points, cell_size: int
) -> tuple[NDArray[np.float64], Pixels, Mask]:
    """For each edge and profile: the largest step's outward distance, its contrast, and whether it is significant."""
    search_radius, baseline = round(SEARCH_CELLS * cell_size) + 4, 3 if cell_size < 8 else 5
    distances = np.arange(-search_radius, search_radius + 1, dtype=np.float32)
    centers = (starts[:, None] + PROFILE_POSITIONS[:, None] * (ends - starts)[:, None] - 0.5).astype(np.float32)
    offsets = normals.astype(np.float32)[..., None] * distances
    x, y = ((centers[..., axis, None] + offsets[:, None, axis]).reshape(-1, len(distances)) for axis in (0, 1))
    profiles = cv2.remap(pixels, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    red, green, blue = cv2.split(cv2.absdiff(profiles[:, baseline:], profiles[:, :-baseline]))
    changes = np.asarray(cv2.max(cv2.max(red, green), blue), np.uint8)
    midpoints, contrasts = distances[baseline:] - baseline / 2, changes.max(axis=1)
    # A step gives a plateau `baseline` wide, and lies at its center.
    plateaus = np.abs(midpoints - midpoints[changes.argmax(axis=1), None]) < baseline
    plateaus &= changes >= np.float32(0.8) * contrasts[:, None]
    shifts = plateaus @ midpoints / np.count_nonzero(plateaus, axis=1)
    is_step = contrasts >= MIN_STEP_CONTRAST + 2.5 * np.sort(changes, axis=1)[:, len(midpoints) // 2]
    shape = len(starts), PROFILE_COUNT
    return shifts.reshape(shape), contrasts.reshape(shape), is_step.reshape(shape)


def _fit_lines(shifts: NDArray[np.float64], is_step: Mask, tolerance: float) -> tuple[NDArray[np.float64], ...]:
    """For each edge, the line through two of its steps that the most others agree with (exhaustive MSAC).

    Returns its shift at the edge's start, its shift at the edge's end, and its weighted fraction of inliers.
    """
    first, second = PROFILE_PAIRS
    slopes = (shifts[:, second] - shifts[:, first]) / (PROFILE_POSITIONS[second] - PROFILE_POSITIONS[first])
    intercepts = shifts[:, first] - slopes * PROFILE_POSITIONS[first]
    errors = intercepts[..., None] + slopes[..., None] * PROFILE_POSITIONS - shifts[:, None]
    scores = (np.maximum(0, 1 - np.square(errors / tolerance)) @ is_step[..., None])[..., 0]
    best = np.arange(len(shifts)), scores.argmax(axis=1)
    return intercepts[best], intercepts[best] + slopes[best], scores[best] / PROFILE_COUNT
