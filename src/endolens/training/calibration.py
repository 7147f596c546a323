"""Selection of the threshold and the minimum confidence from validation frames."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import FloatMap, Pixels


class OperatingPoint(NamedTuple):
    threshold: float
    min_confidence: float


THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
CONFIDENCES = (0.0, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
OPERATING_POINTS = [OperatingPoint(threshold, confidence) for threshold in THRESHOLDS for confidence in CONFIDENCES]
DEFAULT_INDEX = OPERATING_POINTS.index(OperatingPoint(0.5, 0.9))
STANDARD_ERRORS = 2.0
MIN_FRAME_COUNT = 5
MIN_FRAME_COUNT_FOR_THRESHOLD = 50
"""With fewer frames, only the minimum confidence can change."""


def count_predicted_pixels(probability: FloatMap, truth: Pixels, ignored: Pixels) -> NDArray[np.float64]:
    """Return (2, operating points): the number of predicted pixels, and of true positives.

    The maps are (H, W); `truth` and `ignored` run from 0 to 255. Ignored pixels belong to regions, as in prediction,
    but are not counted.
    """
    counts = []
    for threshold in THRESHOLDS:
        is_positive = probability > threshold
        region_count, labels = cv2.connectedComponents(is_positive.view(np.uint8))
        regions, peaks = labels[is_positive].astype(np.intp), np.zeros(region_count, np.float32)
        np.maximum.at(peaks, regions, probability[is_positive])
        sums = np.stack([np.bincount(regions, plane[is_positive], region_count) for plane in (255 - ignored, truth)])
        counts.append(sums / 255 @ (peaks[:, None] >= CONFIDENCES))
    return np.concatenate(counts, axis=1)


def select_operating_point(dice: NDArray[np.float64]) -> int:
    """Return an index into `OPERATING_POINTS`, given `dice` of shape (frames, operating points).

    The default is kept unless another raises mean Dice by more than `STANDARD_ERRORS` standard errors.
    """
    if len(dice) < MIN_FRAME_COUNT:
        return DEFAULT_INDEX
    gains = dice - dice[:, [DEFAULT_INDEX]]
    lower_bounds = gains.mean(0) - STANDARD_ERRORS * gains.std(0, ddof=1) / np.sqrt(len(gains))
    if len(dice) < MIN_FRAME_COUNT_FOR_THRESHOLD:
        lower_bounds *= [point.threshold == OPERATING_POINTS[DEFAULT_INDEX].threshold for point in OPERATING_POINTS]
    best_indices = np.flatnonzero(lower_bounds == lower_bounds.max())  # the default's bound is 0
    return int(min(best_indices, key=lambda index: abs(index - DEFAULT_INDEX)))
