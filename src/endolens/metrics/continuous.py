"""The threshold-free metrics: MAE, soft Dice, S-measure and weighted F."""

import math
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask
from endolens.metrics.maps import EPSILON, ProbabilityMap, compute_centroid, find_bounding_box, pad_box

_SMOOTHING_KERNEL = cv2.getGaussianKernel(7, 5)
_RADIUS = len(_SMOOTHING_KERNEL) // 2
_MAX_OFFSET = math.isqrt(2 * _RADIUS**2)
_OFFSETS = np.array(sorted(product(range(-_MAX_OFFSET, _MAX_OFFSET + 1), repeat=2), key=lambda xy: np.dot(xy, xy)))
"""The (x, y) of each pixel that can be the nearest true one within the kernel. Ties are in SciPy's order."""
_CHUNK_PIXELS = 1 << 14
_HALF_WEIGHT_DISTANCE_PX = 5
_MAX_DISTANCE_PX = 26 * _HALF_WEIGHT_DISTANCE_PX
"""Beyond this distance from the truth, weighted F's weight is within 2e-8 of its limit."""


def compute_continuous_metrics(
    probability: ProbabilityMap, truth: Mask, ignored: Mask | None = None
) -> dict[str, float]:
    """Return the four metrics of one (H, W) frame. `probability` and `truth` must be 0 on the pixels of `ignored`."""
    pixel_count = _count_scored_pixels(Box.from_size(*truth.shape[::-1]), ignored)
    box = find_bounding_box(truth)
    inside = probability.crop_values(box)[truth[box.slices]]
    total, soft_tp = probability.sum_values(), float(inside.sum())
    soft_fp = max(total - soft_tp, 0)
    scores = {
        "mae": (inside.size - soft_tp + soft_fp) / pixel_count,
        "soft_dice": 2 * soft_tp / (total + inside.size) if total + inside.size else 1,
        "weighted_f": _compute_weighted_f(probability, truth, box, soft_fp) if inside.size else 0,
    }
    if inside.size in (0, pixel_count):
        return scores | {"s_measure": 1 - scores["mae"]}

    squares, outside = float(np.square(inside).sum()), pixel_count - inside.size
    object_term = _compute_object_term(soft_tp / inside.size, soft_tp, squares, inside.size)
    quadrants = _split_quadrants(truth)
    outside_squares = sum(map(probability.sum_squares, quadrants)) - squares
    object_term += _compute_object_term(1 - soft_fp / outside, soft_fp, outside_squares, outside)
    region_term = sum(_compute_region_term(probability, truth, box, region, ignored) for region in quadrants)
    return scores | {"s_measure": max(0, (object_term + region_term) / (2 * pixel_count))}


def _count_scored_pixels(box: Box, ignored: Mask | None) -> int:
    return box.area - (0 if ignored is None else int(np.count_nonzero(ignored[box.slices])))


def _compute_variance(total: float, squares: float, count: int) -> float:
    return max(squares - total**2 / count, 0) / max(count - 1, 1)


def _compute_object_term(mean: float, total: float, squares: float, area: int) -> float:
    """The object-aware term of the S-measure (Fan et al. 2017), times `area`."""
    return area * 2 * mean / (mean**2 + 1 + math.sqrt(_compute_variance(total, squares, area)) + EPSILON)


def _split_quadrants(truth: Mask) -> list[Box]:
    (height, width), (x, y) = truth.shape, (round(mean) + 1 for mean in compute_centroid(truth))
    return [Box(x0, y0, x1, y1) for (x0, x1), (y0, y1) in product(((0, x), (x, width)), ((0, y), (y, height)))]


def _compute_region_term(
    probability: ProbabilityMap, truth: Mask, box: Box, region: Box, ignored: Mask | None
) -> float:
    """The region-aware term of the S-measure, times the area of `region`. `box` bounds the truth."""
    values, area = probability.values[region.slices], _count_scored_pixels(region, ignored)
    if not area:
        return 0
    window = (region.intersect(box) or Box(0, 0, 0, 0)).slices
    inside = probability.values[window][truth[window]]
    if inside.size in (0, area):  # no covariance: the score is 0 or 1, so test exactly for a constant map
        low, high, *_ = cv2.minMaxLoc(values if ignored is None else values[~ignored[region.slices]])
        return area * float(low == high)
    total, soft_tp = probability.sum_values(region), float(inside.sum(dtype=np.float64)) / probability.max_value
    x, y = total / area, inside.size / area
    covariance = (soft_tp - total * y) / (area - 1)
    variances = _compute_variance(total, probability.sum_squares(region), area)
    variances += _compute_variance(inside.size, inside.size, area)
    return area * 4 * x * y * covariance / ((x * x + y * y) * variances + EPSILON)


def _compute_weighted_f(probability: ProbabilityMap, truth: Mask, box: Box, soft_fp: float) -> float:
    """Margolin et al. 2014. `box` bounds the truth, and `soft_fp` is the summed probability outside the truth."""
    window = pad_box(box, _RADIUS, truth.shape)
    inside, error = truth[window.slices], 1 - probability.crop_values(window)
    _extend_outwards(error, inside)
    smoothed = cv2.sepFilter2D(error, -1, _SMOOTHING_KERNEL, _SMOOTHING_KERNEL, borderType=cv2.BORDER_CONSTANT)
    soft_recall = 1 - np.minimum(error, smoothed)[inside]
    true_weight, recall = float(soft_recall.sum()), float(soft_recall.mean())
    false_weight = 2 * soft_fp - _compute_distance_discount(probability, truth, box)
    precision = true_weight / (true_weight + false_weight + EPSILON)
    return 2 * precision * recall / (precision + recall + EPSILON)


def _extend_outwards(values: NDArray[np.float64], inside: Mask) -> None:
    """Give each pixel within the kernel's reach of `inside` the value of the nearest pixel of `inside`, in place."""
    is_near = cv2.dilate(inside.view(np.uint8), np.ones((2 * _RADIUS + 1,) * 2, np.uint8)) > inside
    padded = np.pad(inside, _MAX_OFFSET)
    indices, strides = np.flatnonzero(is_near), (1, padded.shape[1])
    for start in range(0, len(indices), _CHUNK_PIXELS):
        y, x = np.divmod(indices[start : start + _CHUNK_PIXELS], inside.shape[1])
        centres = (y + _MAX_OFFSET) * padded.shape[1] + x + _MAX_OFFSET
        dx, dy = _OFFSETS[padded.take(centres[:, None] + _OFFSETS @ strides).argmax(axis=1)].T
        values[y, x] = values[y + dy, x + dx]


def _compute_distance_discount(probability: ProbabilityMap, truth: Mask, box: Box) -> float:
    """Sum the discounts: a false positive weighs 2, minus a discount that halves with each 5 pixels from the truth."""
    window = pad_box(box, _MAX_DISTANCE_PX, truth.shape).slices
    values, inside = probability.values[window], truth[window]
    nonzero = find_bounding_box((values > 0) | inside).slices
    values, outside = values[nonzero], ~inside[nonzero]
    distances = cv2.distanceTransform(outside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    np.divide(distances, np.float32(-_HALF_WEIGHT_DISTANCE_PX), out=distances)
    discounts = np.exp2(distances, out=distances) * values
    return cv2.norm(discounts, cv2.NORM_L1, outside.view(np.uint8)) / probability.max_value
