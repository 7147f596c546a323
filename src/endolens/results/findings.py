"""Connected regions from a network's logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, FloatMap, Mask
from endolens.modelfile.info import ClassSpec


@dataclass(frozen=True)
class Finding:
    """One connected region, in the input's pixel coordinates."""

    box: Box
    confidence: float
    """The model's presence score for the region or, without a presence head, the region's peak probability."""
    area: int
    area_fraction: float
    """`area` divided by the area of the field of view's bounding box."""
    region: Mask = field(repr=False, compare=False)
    """The region's mask within `box`."""
    track: int | None = None
    """In a video, the track number, from the frame on which the persistence rule confirms the track."""
    class_index: int = 0
    """The index of its class in `Result.class_names`."""
    class_name: str = "polyp"
    is_carried: bool = False
    """In a video, whether smoothing carried it from earlier frames, and this frame alone would not have it."""

    @property
    def outlines(self) -> list[NDArray[np.int32]]:
        """Closed polygons, each an (N, 2) array of x and y. Each hole has its own polygon."""
        mask = self.region.view(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=self.box[:2])
        return [np.asarray(contour[:, 0], np.int32) for contour in contours]


def to_logit(probability: float) -> float:
    """Return the inverse sigmoid of a `probability` in [0, 1)."""
    return math.log(probability / (1 - probability)) if probability else -math.inf


def upsample_logits(logits: FloatMap, field_of_view: Box, columns: slice = slice(None)) -> FloatMap:
    """Resize (h, w) `logits` bilinearly to `field_of_view`, one axis at a time, and return only `columns`."""
    width, height = field_of_view.size
    full_width = cv2.resize(logits, (width, len(logits)))[:, columns]
    return np.asarray(cv2.resize(full_width, (full_width.shape[1], height)), np.float32)


def may_have_findings(logits: FloatMap, presence: FloatMap | None, min_confidence: float) -> bool:
    """Return False if no threshold can give a region whose confidence reaches `min_confidence`."""
    return bool((logits if presence is None else presence).max() >= to_logit(min_confidence))


def find_regions(
    logits: FloatMap, field_of_view: Box, threshold: float, min_confidence: float, presence: FloatMap | None = None
) -> list[Finding]:
    """Return the 8-connected regions above `threshold` that reach `min_confidence`, the most confident first.

    Args:
        logits: (h, w) float32, covering `field_of_view`.
        field_of_view: The box that the maps cover, in the input's pixels.
        threshold: The probability above which a pixel belongs to a region.
        min_confidence: The lowest confidence of a returned region.
        presence: Presence logits of any (h, w). A region's confidence is the sigmoid of its mean presence logit or,
            without this map, of its peak logit.
    """
    threshold_logit = to_logit(threshold)
    if logits.max() < threshold_logit or not may_have_findings(logits, presence, min_confidence):
        return []  # most frames of a procedure end here, with no full-resolution work
    window = _compute_search_window(logits > threshold_logit, field_of_view)
    rows, columns = window.slices
    upsampled = upsample_logits(logits, field_of_view, columns)[rows]
    scores = upsampled if presence is None else upsample_logits(presence, field_of_view, columns)[rows]
    foreground = (upsampled > threshold_logit).view(np.uint8)
    contours, hierarchy = cv2.findContours(foreground, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    findings = []
    for index, contour in enumerate(contours):
        if hierarchy[0, index, 3] >= 0:  # the contour of a hole
            continue
        x, y, width, height = cv2.boundingRect(contour)
        slices = Box.from_rect(x, y, width, height).slices
        labels = foreground[slices].copy()  # the box can contain parts of other regions
        area = cv2.floodFill(labels, None, (contour[0, 0] - (x, y)).tolist(), (2,), flags=8)[0]
        region = labels == 2
        selection = scores[slices], region.view(np.uint8)
        score = cv2.minMaxLoc(*selection)[1] if presence is None else cv2.mean(*selection)[0]
        if score >= to_logit(min_confidence):
            box = Box.from_rect(x + window.x0 + field_of_view.x0, y + window.y0 + field_of_view.y0, width, height)
            findings.append(Finding(box, 0.5 + math.tanh(score / 2) / 2, area, area / field_of_view.area, region))
    return sorted(findings, key=lambda finding: -finding.confidence)


def find_class_regions(
    logits: FloatMap, field_of_view: Box, classes: Sequence[ClassSpec], presence: FloatMap | None = None
) -> list[Finding]:
    """Run `find_regions` on each plane of (C, h, w) `logits` and `presence`, with its class's operating point.

    Returns:
        The findings of all classes, the most confident first. Those of different classes can overlap.
    """
    findings = []
    for index, spec in enumerate(classes):
        class_presence = None if presence is None else presence[index]
        regions = find_regions(logits[index], field_of_view, spec.threshold, spec.min_confidence, class_presence)
        findings += [replace(region, class_index=index, class_name=spec.name) for region in regions]
    return sorted(findings, key=lambda finding: -finding.confidence)


def _compute_search_window(foreground: Mask, field_of_view: Box) -> Box:
    """Return the box, relative to `field_of_view`, that contains the (h, w) `foreground` after upsampling."""
    x, y, width, height = cv2.boundingRect(foreground.view(np.uint8))
    scale_x, scale_y = field_of_view.size[0] / foreground.shape[1], field_of_view.size[1] / foreground.shape[0]
    x0, y0 = int(max(x - 1, 0) * scale_x), int(max(y - 1, 0) * scale_y)
    return Box(x0, y0, math.ceil((x + width + 1) * scale_x), math.ceil((y + height + 1) * scale_y))
