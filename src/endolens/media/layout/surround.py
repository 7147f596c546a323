"""Modelling the background around the scope area: a solid color or a gradient, with or without noise."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, FloatMap, Mask, Pixels
from endolens.media.layout.cells import (
    dilate_mask,
    erode_mask,
    make_square_kernel,
    remove_thin_features,
    select_component,
)

SEED_SIZE, SMALL_SEED_SIZE = 5, 3
"""In cells. The small seed fits beside a tightly rounded corner, but is too small to measure noise."""
MIN_TOLERANCE = np.array([4, 3, 3], np.float32)
"""In Y, Cr and Cb levels, as are the next four. It covers quantization and mild compression artifacts."""
MIN_DARK_TOLERANCE = np.array([7, 3, 3], np.float32)
BLANK_TOLERANCE = np.array([24, 6, 6], np.float32)
RINGING_TOLERANCE = np.array([64, 8, 8], np.float32)
MIN_BOUNDARY_CONTRAST = np.array([16, 16, 16], np.float32)
MIN_TEXT_CONTRAST = 60
MAX_NOISE = 25
MAX_DARK_LUMA = 44
NEUTRAL_CHROMA, MAX_NEUTRAL_OFFSET = 128, 3
MIN_EXACT_FRACTION = 0.6
"""How much of a background matches its model to within the noise. Smooth tissue spreads over the whole tolerance."""
SOLID_EXACT_FRACTION = 0.95
MIN_SHARP_FRACTION = 0.5
FIT_ITERATIONS, FIT_STRIDE = 8, 3
RIDGE_PENALTY = np.diag(np.array([1e-4, 3e-3, 3e-3, 0.1, 0.1, 0.1], np.float32))

Tolerance = NDArray[np.floating[Any]]


class Surround(NamedTuple):
    """One background. Each mask has a value per cell."""

    mask: Mask
    """The cells that match the model."""
    blank_mask: Mask
    """The cells that are too close to the model to be text or graphics."""
    color: FloatMap
    """Y, Cr and Cb at the seed."""

    def covers_seed(self, seed: Box, fraction: float = 0.5) -> bool:
        """Return whether more than `fraction` of the cells in `seed` match the model."""
        cells = self.mask[seed.slices]
        return bool(np.count_nonzero(cells) > fraction * cells.size)


def is_dark_color(color: FloatMap) -> bool:
    """Return whether the YCrCb `color` is black or dark gray."""
    return bool(color[0] < MAX_DARK_LUMA and np.abs(color[1:] - NEUTRAL_CHROMA).max() <= MAX_NEUTRAL_OFFSET)


def get_corner_seeds(box: Box, seed_size: int = SEED_SIZE) -> list[Box]:
    """Return a square of `seed_size` cells in each of the four corners of `box`."""
    corners = product((box.x0, box.x1 - seed_size), (box.y0, box.y1 - seed_size))
    return [Box.from_rect(x, y, seed_size, seed_size) for x, y in corners]


def find_surrounds(cells: Pixels, box: Box, known_surrounds: Sequence[Surround] = ()) -> list[Surround]:
    """Return `known_surrounds` and each other background in a corner of `box`. `cells` is (H, W, 3) YCrCb."""
    surrounds = list(known_surrounds)
    for seed in (*get_corner_seeds(box), *get_corner_seeds(box, SMALL_SEED_SIZE)):
        if any(surround.covers_seed(seed) for surround in surrounds):
            continue
        if seed.area < SEED_SIZE**2:
            luma = np.sort(cells[seed.slices][..., 0], axis=None)
            if luma[-1] - luma[0] > 1 and luma[len(luma) // 2] > MIN_TOLERANCE[0]:  # neither solid nor mostly black
                continue
        if surround := fit_surround(cells, seed):
            surrounds.append(surround)
    return surrounds


def fit_surround(cells: Pixels, seed: Box, *, skip_dark: bool = False) -> Surround | None:
    """Return the background that contains the patch `seed` of the (H, W, 3) YCrCb array `cells`.

    Returns None if the patch is tissue, or if it is dark and `skip_dark` is true.
    """
    patch = cells[seed.slices].astype(np.float32)
    color = _compute_median(patch)
    is_dark = is_dark_color(color)
    if is_dark and skip_dark:
        return None
    # Mixed second differences cancel a gradient. For white noise, their median magnitude is 1.35 standard deviations.
    noise = _compute_median(np.abs(patch[1:, 1:] - patch[1:, :-1] - patch[:-1, 1:] + patch[:-1, :-1])) / 1.35
    if color[1] > NEUTRAL_CHROMA + MAX_NEUTRAL_OFFSET + noise[1]:  # reddish like tissue, so only a solid fill counts
        if _compute_median(np.abs(patch - color)).any():
            return None
        tolerance, model = MIN_TOLERANCE / 2, np.full_like(cells, color)
    elif noise[0] > MAX_NOISE:
        return None
    else:
        tolerance = np.maximum(MIN_DARK_TOLERANCE if is_dark else MIN_TOLERANCE, 3 * noise)
        model = _grow_model(cells, seed, color, tolerance)
    deviation = np.asarray(cv2.absdiff(cells, model), np.uint8)
    luma_deviation = np.ascontiguousarray(deviation[..., 0])
    mask, blank_mask = _is_within(deviation, tolerance), _is_within(deviation, tolerance + BLANK_TOLERANCE)
    if noise[0] > MIN_TOLERANCE[0]:  # the tolerance is then wide enough to admit tissue, but not in a 3x3 mean
        mean_deviation = np.asarray(cv2.absdiff(cv2.blur(cells, (3, 3)), model), np.uint8)
        mask &= _is_within(mean_deviation, np.maximum(MIN_TOLERANCE, tolerance / 2))
    region = select_component(mask, seed)
    is_exact = luma_deviation <= max(1, int(1.5 * noise[0]))
    exact_fraction = np.count_nonzero(region & is_exact) / max(1, int(np.count_nonzero(region)))
    is_smooth_dark = is_dark and noise[0] < 1
    if exact_fraction < MIN_EXACT_FRACTION and not is_smooth_dark:  # analogue video has bands in its black
        return None
    # Compression leaves ringing around text, which would join its letters into a solid block.
    local_peaks = cv2.dilate(luma_deviation, make_square_kernel(3))
    ringing = (local_peaks > MIN_TEXT_CONTRAST) & (luma_deviation < local_peaks // 2)
    ringing &= _is_within(deviation, tolerance + RINGING_TOLERANCE)
    surround = Surround(mask | ringing, blank_mask, color)
    if is_smooth_dark and exact_fraction >= MIN_EXACT_FRACTION:  # dark tissue can meet it with no contrast
        return surround
    is_sharp = ~_is_within(deviation, np.maximum(1.3 * tolerance, MIN_BOUNDARY_CONTRAST))
    if exact_fraction > SOLID_EXACT_FRACTION:
        if ringing.any() and not remove_thin_features(~surround.mask).any():  # a screen of text
            return surround
        is_sharp = dilate_mask(is_sharp, 5)  # a block of chroma artifacts can lie along a solid fill's border
    return surround if _has_sharp_boundary(select_component(surround.mask, seed), is_sharp) else None


def _grow_model(cells: Pixels, seed: Box, color: FloatMap, tolerance: Tolerance) -> Pixels:
    """Fit a quadratic surface to the matching cells around `seed`, until their count stops growing."""
    basis = _build_basis(*cells.shape[:2])
    sparse_basis = np.ascontiguousarray(basis[::FIT_STRIDE, ::FIT_STRIDE])
    offsets = cells[::FIT_STRIDE, ::FIT_STRIDE] - color
    sparse_seed = Box(*(-(-edge // FIT_STRIDE) for edge in seed))
    coefficients, residuals, inlier_count = np.zeros((len(RIDGE_PENALTY), 3), np.float32), offsets, 0
    for _ in range(FIT_ITERATIONS):
        inliers = select_component(_is_within(np.abs(residuals), tolerance), sparse_seed)
        if (current_count := int(np.count_nonzero(inliers))) <= 1.05 * inlier_count:
            break
        if not inlier_count and np.count_nonzero(offsets[inliers].any(axis=1)) < current_count / 3:
            break  # a solid fill, which a surface would overfit
        design, inlier_count = sparse_basis[inliers], current_count
        coefficients[:] = np.linalg.solve(design.T @ design + RIDGE_PENALTY, design.T @ offsets[inliers])
        residuals = offsets - sparse_basis @ coefficients
    coefficients[0] += color
    return np.asarray(cv2.convertScaleAbs(basis @ coefficients), np.uint8)


@lru_cache(maxsize=8)
def _build_basis(height: int, width: int) -> FloatMap:
    """(height, width, 6): the monomials of x and y up to degree 2."""
    x, y = np.meshgrid(np.linspace(-1, 1, width, dtype=np.float32), np.linspace(-1, 1, height, dtype=np.float32))
    return np.dstack([np.ones_like(x), x, y, x * x, x * y, y * y])


def _has_sharp_boundary(region: Mask, is_sharp: Mask) -> bool:
    """Smooth tissue also fits a model, but departs from it gradually."""
    without_text = erode_mask(dilate_mask(region, 9), 9)
    ring = dilate_mask(without_text, 5) & ~dilate_mask(without_text, 3)
    return bool(np.count_nonzero(is_sharp & ring) > MIN_SHARP_FRACTION * np.count_nonzero(ring))


def _is_within(deviation: Pixels | FloatMap, tolerance: Tolerance) -> Mask:
    return np.greater(cv2.inRange(deviation, np.zeros(3), tolerance.astype(float)), 0)


def _compute_median(patch: FloatMap) -> FloatMap:
    """Return the median of each channel. On a patch this small, `np.median` is mostly overhead."""
    rows = np.sort(patch.reshape(-1, 3), axis=0)
    return np.asarray(rows[len(rows) // 2], np.float32)
