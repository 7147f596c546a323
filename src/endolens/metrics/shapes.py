"""The metrics that compare two masks as shapes: Hausdorff distances."""

import math
from itertools import permutations
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Mask
from endolens.metrics.maps import find_bounding_box, pad_box

_KD_TREE: dict[str, Any] = {"algorithm": 4, "leaf_max_size": 16}
"""FLANN_INDEX_KDTREE_SINGLE. It is faster than SciPy's tree, whose import alone takes half a second."""
_EXACT_SEARCH: dict[str, Any] = {"checks": -1, "eps": 0.0}
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def compute_shape_metrics(mask: Mask, truth: Mask) -> dict[str, float]:
    """Return `hd`, `hd95` and `row_hd` of two (H, W) bool masks."""
    diagonal = math.hypot(*truth.shape)
    window = pad_box(find_bounding_box(mask | truth), 1, truth.shape).slices  # the margin keeps an empty row
    mask, truth = mask[window], truth[window]
    if mask.any() and truth.any():
        distances = _compute_boundary_distances(mask, truth)
        hd, hd95 = float(distances.max()), float(np.percentile(distances, 95))
    else:
        hd = hd95 = diagonal if mask.any() or truth.any() else 0
    return {"hd": hd, "hd95": hd95, "row_hd": _compute_row_distance(mask, truth)}


def _find_boundary(mask: Mask) -> NDArray[np.int32]:
    eroded = cv2.erode(mask.view(np.uint8), _CROSS, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    return cv2.findNonZero((mask & (eroded == 0)).view(np.uint8)).reshape(-1, 2)


def _compute_boundary_distances(mask: Mask, truth: Mask) -> NDArray[np.float64]:
    """Each boundary pixel's distance to the other boundary, in both directions."""
    boundaries = _find_boundary(mask), _find_boundary(truth)
    offsets = []
    for points, queries in permutations(boundaries):
        tree = cv2.flann.Index(points.astype(np.float32), _KD_TREE)
        indices, _ = tree.knnSearch(queries.astype(np.float32), 1, params=_EXACT_SEARCH)
        offsets.append(points[indices[:, 0].astype(np.intp)] - queries)
    return np.sqrt(np.square(np.concatenate(offsets), dtype=np.float64).sum(axis=1))


def _compute_row_distance(mask: Mask, truth: Mask) -> float:
    """The Hausdorff distance when each row is taken as one point, as PFNet's tables seem to."""
    rows = [_pack_distinct_rows(pixels) for pixels in (mask, truth)]
    nearest = (cv2.batchDistance(a, b, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=1)[0] for a, b in permutations(rows))
    return math.sqrt(max(distances.max() for distances in nearest))


def _pack_distinct_rows(mask: Mask) -> NDArray[np.uint8]:
    """Return the rows as bits, without those that repeat the row above, padded to the width of OpenCV's SIMD loop."""
    rows = np.packbits(mask, axis=1)
    rows = rows[np.append(True, (rows[1:] != rows[:-1]).any(axis=1))]
    return np.asarray(cv2.copyMakeBorder(rows, 0, 0, 0, -rows.shape[1] % 32, cv2.BORDER_CONSTANT, value=0), np.uint8)
