"""The metrics of a confusion matrix, at one threshold or at all 256 at once."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Mask, Pixels
from endolens.metrics.maps import EPSILON, find_bounding_box

FALSE_ALARM_AREA_FRACTION = 0.001
"""A frame with no target is a false alarm when more than this fraction of it is predicted positive."""

Numbers = Any
"""A scalar, or an array with one element per threshold or frame."""


class ConfusionCounts(NamedTuple):
    """True and false positives and negatives, as scalars or as arrays of broadcastable shapes."""

    tp: Numbers
    fp: Numbers
    fn: Numbers
    tn: Numbers


def count_pixels(mask: Mask, truth: Mask, ignored: Mask | None = None) -> ConfusionCounts:
    """Return the confusion matrix of `mask` against `truth`, without the pixels of `ignored`. All are (H, W) bool."""
    if ignored is not None:
        mask, truth = mask[~ignored], truth[~ignored]
    tp, predicted, actual = (int(np.count_nonzero(pixels)) for pixels in (mask & truth, mask, truth))
    return ConfusionCounts(tp, predicted - tp, actual - tp, truth.size - predicted - actual + tp)


def count_at_thresholds(levels: Pixels, truth: Mask, ignored: Mask | None = None) -> ConfusionCounts:
    """Return the (256,) confusion counts of `levels >= k` for k = 0..255. `levels` is (H, W) uint8."""
    if ignored is not None:
        levels, truth = levels[~ignored][None], truth[~ignored][None]
    box = find_bounding_box(truth).slices
    foreground = np.bincount(levels[box][truth[box]], minlength=256)
    tp, fp = (np.cumsum(bins[::-1])[::-1] for bins in (foreground, _compute_histogram(levels) - foreground))
    return ConfusionCounts(tp, fp, tp[0] - tp, fp[0] - fp)


def _compute_histogram(levels: Pixels) -> NDArray[np.int64]:
    flat, chunk_size = levels.reshape(-1), 2**24  # OpenCV returns float32, which is exact up to this count
    chunks = (flat[start : start + chunk_size].reshape(1, -1) for start in range(0, flat.size, chunk_size))
    return np.sum([cv2.calcHist([chunk], [0], None, [256], [0, 256]).ravel() for chunk in chunks], 0, dtype=np.int64)


def get_overlap_fractions(counts: ConfusionCounts) -> dict[str, tuple[Numbers, Numbers]]:
    """Return the numerator and denominator of Dice, IoU, recall and precision, to divide per frame or to pool."""
    tp, fp, fn, _ = counts
    denominators = {"iou": tp + fp + fn, "recall": tp + fn, "precision": tp + fp}
    return {"dice": (2 * tp, 2 * tp + fp + fn)} | {name: (tp, total) for name, total in denominators.items()}


def compute_dice(counts: ConfusionCounts) -> Numbers:
    """Return Dice elementwise, and 1 where both masks are empty. `counts` may be fractions of a frame."""
    numerator, denominator = get_overlap_fractions(counts)["dice"]
    return np.where(denominator > 0, numerator / np.maximum(denominator, EPSILON), 1.0)


def is_false_alarm(counts: ConfusionCounts) -> Numbers:
    """Return elementwise whether the truth is empty and the false positives exceed FALSE_ALARM_AREA_FRACTION."""
    return (counts.tp + counts.fn == 0) & (counts.fp > FALSE_ALARM_AREA_FRACTION * sum(counts))


def compute_count_metrics(counts: ConfusionCounts) -> dict[str, Numbers]:
    """Return the overlap metrics, accuracy and balanced error rate (over the classes in the truth). 0/0 gives 0."""
    tp, fp, fn, tn = counts
    error_rate_sum = _divide_counts(fn, tp + fn) + _divide_counts(fp, fp + tn)
    fractions = {"ber": (error_rate_sum, np.sign(tp + fn) + np.sign(fp + tn)), "accuracy": (tp + tn, sum(counts))}
    return {name: _divide_counts(*fraction) for name, fraction in (get_overlap_fractions(counts) | fractions).items()}


def _divide_counts(numerator: Numbers, denominator: Numbers) -> Numbers:
    return numerator / np.maximum(denominator, 1)


def compute_e_measure(counts: ConfusionCounts) -> Numbers:
    """Return the enhanced alignment measure (Fan et al. 2018), whose map has one value per cell of `counts`."""
    tp, fp, fn, tn = counts
    pixel_count = sum(counts)
    p, g = (tp + fp) / pixel_count, (tp + fn) / pixel_count  # the means of the prediction and the ground truth
    if np.all(g == 0) or np.all(g == 1):
        total = tp + tn
    else:
        cells = (tp, 1 - p, 1 - g), (fp, 1 - p, -g), (fn, -p, 1 - g), (tn, -p, -g)
        total = sum(count * (1 + 2 * u * v / (u * u + v * v + EPSILON)) ** 2 / 4 for count, u, v in cells)
    return total / np.maximum(pixel_count - 1, 1)
