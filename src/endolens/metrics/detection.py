"""Matching the regions of a predicted mask to true objects, which are outlined or have only a box."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask
from endolens.metrics.maps import find_bounding_box

MIN_DETECTION_IOU = 0.25
"""A ground-truth region is detected when one predicted region has at least this IoU with it."""
MIN_REGION_PIXELS = 10
"""Several published masks contain annotation noise: regions smaller than this."""
REGION_COUNTS = ("polyps", "polyps_found", "specks", "specks_found")
FINDING_COUNTS = ("findings", "false_findings")


class Regions(NamedTuple):
    """The N 8-connected regions of a mask."""

    window: Box
    """The mask's bounding box."""
    labels: NDArray[np.int32]
    """For each pixel of `window`, its region's index plus 1, or 0."""
    boxes: NDArray[np.int64]
    """(N, 4): x0, y0, x1, y1."""
    areas: NDArray[np.int64]

    def crop_labels(self, box: Box) -> NDArray[np.int32]:
        """Return the labels of `box`, which is in the mask's coordinates and inside `window`."""
        return self.labels[box.translate(-self.window.x0, -self.window.y0).slices]

    def count_pixels_in(self, mask: Mask) -> NDArray[np.int64]:
        """Return the number of each region's pixels that are True in the (H, W) `mask`."""
        is_inside = mask[self.window.slices]
        if len(self.areas) == 1:  # the usual case, and several times faster
            return np.array([np.count_nonzero(is_inside & (self.labels > 0))])
        return np.bincount(self.labels[is_inside], minlength=len(self.areas) + 1)[1:]


class RegionMatches(NamedTuple):
    """Which of the predicted `regions` detect which of the T true objects."""

    regions: Regions
    true_boxes: NDArray[np.int64]
    """(T, 4)."""
    is_speck: NDArray[np.bool_]
    """(T,)."""
    true_indices: NDArray[np.intp]
    region_indices: NDArray[np.intp]
    """With `true_indices`, the pairs whose IoU reaches MIN_DETECTION_IOU."""

    @property
    def is_found(self) -> NDArray[np.bool_]:
        """(T,): whether a region detects each true object."""
        return np.bincount(self.true_indices, minlength=len(self.is_speck)) > 0

    @property
    def is_false(self) -> NDArray[np.bool_]:
        """(N,): whether each region detects no true object."""
        return np.bincount(self.region_indices, minlength=len(self.regions.areas)) == 0

    def count_detections(self) -> dict[str, int]:
        """Return the REGION_COUNTS and the FINDING_COUNTS."""
        is_found, is_false = self.is_found, self.is_false
        counts = len(is_found), is_found.sum(), self.is_speck.sum(), is_found[self.is_speck].sum()
        return dict(
            zip(REGION_COUNTS + FINDING_COUNTS, map(int, (*counts, len(is_false), is_false.sum())), strict=True)
        )


def label_regions(mask: Mask) -> Regions:
    """Return the regions of an (H, W) mask."""
    window = find_bounding_box(mask)
    if not window.area:
        return Regions(window, np.zeros((0, 0), np.int32), np.zeros((0, 4), np.int64), np.zeros(0, np.int64))
    pixels = mask[window.slices].view(np.uint8)
    label_count, labels = cv2.connectedComponents(pixels, connectivity=8)
    if label_count == 2:  # the usual case. The statistics would take three times as long as the labels
        return Regions(window, np.asarray(labels, np.int32), np.array([window]), np.array([cv2.countNonZero(pixels)]))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(pixels, connectivity=8)
    stats = stats[1:].astype(np.int64)
    corners = stats[:, :2] + window[:2]
    boxes = np.hstack([corners, corners + stats[:, 2:4]])
    return Regions(window, np.asarray(labels, np.int32), boxes, stats[:, cv2.CC_STAT_AREA])


def match_regions(mask: Mask, truth: Mask, boxes: Sequence[Box] = ()) -> RegionMatches:
    """Match the regions of `mask` to those of `truth` by the IoU of their pixels. Both are (H, W) bool.

    `boxes` are further true objects, with no outline. If there are any, every IoU is that of two bounding boxes.
    """
    regions, true_regions = label_regions(mask), label_regions(truth)
    if boxes:
        true_boxes = np.vstack([true_regions.boxes, boxes])
        true_indices, indices = np.nonzero(_compute_box_ious(true_boxes, regions.boxes) >= MIN_DETECTION_IOU)
        is_speck = np.append(true_regions.areas < MIN_REGION_PIXELS, np.zeros(len(boxes), bool))
        return RegionMatches(regions, true_boxes, is_speck, true_indices, indices)
    true_indices, indices, intersections = _count_intersections(true_regions, regions)
    is_match = intersections >= MIN_DETECTION_IOU * (
        true_regions.areas[true_indices] + regions.areas[indices] - intersections
    )
    is_speck = true_regions.areas < MIN_REGION_PIXELS
    return RegionMatches(regions, true_regions.boxes, is_speck, true_indices[is_match], indices[is_match])


def _count_intersections(first: Regions, second: Regions) -> tuple[NDArray[np.intp], ...]:
    """Return the two indices and the common pixel count of each pair of regions that intersect."""
    if not (window := first.window.intersect(second.window)):
        return (np.zeros(0, np.intp),) * 3
    if len(first.areas) == len(second.areas) == 1:
        count = np.count_nonzero(first.crop_labels(window) & second.crop_labels(window))
        return np.zeros(1, np.intp), np.zeros(1, np.intp), np.array([count])
    labels = np.stack([first.crop_labels(window), second.crop_labels(window)]).reshape(2, -1)
    starts = np.append(0, np.flatnonzero((labels[:, 1:] != labels[:, :-1]).any(axis=0)) + 1)  # of constant runs
    lengths, indices = np.diff(starts, append=labels.shape[1]), labels[:, starts].astype(np.intp) - 1
    is_common, stride = (indices >= 0).all(axis=0), len(second.areas)
    pairs, inverse = np.unique(indices[0, is_common] * stride + indices[1, is_common], return_inverse=True)
    return *np.divmod(pairs, stride), np.bincount(inverse, lengths[is_common]).astype(np.intp)


def _compute_box_ious(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.float64]:
    sizes = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    intersections = sizes.clip(min=0).prod(axis=2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return np.asarray(intersections / (first_areas[:, None] + second_areas - intersections), np.float64)
