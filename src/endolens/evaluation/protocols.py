"""Scoring one frame under a named protocol."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from endolens.core.arrays import Box, Mask, Pixels
from endolens.core.errors import UsageError, make_unknown_name_error
from endolens.metrics import ConfusionCounts, compute_dice, is_false_alarm
from endolens.metrics.continuous import compute_continuous_metrics
from endolens.metrics.counts import compute_count_metrics, compute_e_measure, count_at_thresholds, count_pixels
from endolens.metrics.detection import RegionMatches, match_regions
from endolens.metrics.maps import ProbabilityMap, fill_boxes, resize_mask, to_plane
from endolens.metrics.shapes import compute_shape_metrics

Scores = dict[str, float | None]
Curves = dict[str, NDArray[np.float64]]
"""Each metric's (256,) values, one per threshold."""


class MetricProtocol(NamedTuple):
    name: str
    description: str
    size: int | None = None
    """The width and height that the prediction and the ground truth are resized to first."""
    normalizes: bool = False
    """Whether each map is min-max normalised, and counted at 256 thresholds."""
    is_pooled: bool = False
    """Whether Dice, IoU, recall and precision sum their counts over all frames before dividing."""


STANDARD = MetricProtocol("standard", "one threshold, at the mask's own size, averaged over frames")
_PRANET = MetricProtocol(
    "pranet", "each map stretched to 0..1, averaged over 256 thresholds and over frames", normalizes=True
)
_ENDOCAVER = MetricProtocol("endocaver", "threshold 0.5 at 224×224, counts pooled over frames", 224, is_pooled=True)
PROTOCOLS = {protocol.name: protocol for protocol in (STANDARD, _PRANET, _ENDOCAVER)}


def get_protocol(name: str) -> MetricProtocol:
    """Return the protocol `name`, or raise a UsageError that lists the valid names."""
    if name not in PROTOCOLS:
        raise make_unknown_name_error("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


class ScoredFrame(NamedTuple):
    """A frame's scores, the predicted and true masks as they were compared, and the protocol's curves, if any."""

    scores: Scores
    mask: Mask
    truth: Mask
    curves: Curves
    matches: RegionMatches


def score(
    prediction: ArrayLike, truth: ArrayLike, *, protocol: str = "standard", mask: ArrayLike | None = None
) -> Scores:
    """Compute every segmentation metric of one frame.

    Args:
        prediction: (H, W) floats in 0..1, booleans, or uint8 in 0..255.
        truth: (H, W) booleans, or numbers that are 0 and 1 or 0 and 255.
        protocol: "standard", "pranet" or "endocaver".
        mask: (H, W), in the form of `truth`. Under "standard", it replaces `prediction > 0.5`.

    Returns:
        Each metric and count by name. An undefined value is None.
    """
    values, true_mask = to_plane(prediction, "prediction"), _to_binary_mask(truth, "truth")
    predicted_mask = None if mask is None else _to_binary_mask(mask, "mask")
    for role, other in (("prediction", values), ("mask", predicted_mask)):
        if other is not None and other.shape != true_mask.shape:
            raise UsageError(f"the {role} is {other.shape} but the truth is {true_mask.shape}; resize the {role} first")
    if values.dtype.kind == "u" and values.max() == 1:
        raise UsageError(
            f"a {values.dtype} prediction of 0 and 1 could be a mask or a low-probability map; "
            "pass `prediction.astype(bool)` for a mask, or floats in 0..1"
        )
    return score_frame(ProbabilityMap.from_array(values), true_mask, get_protocol(protocol), predicted_mask).scores


def _to_binary_mask(array: ArrayLike, role: str) -> Mask:
    values = to_plane(array, role)
    maximum = values.max()
    if not (values.min() >= 0 and (maximum <= 1 or 128 < maximum <= 255)):
        raise UsageError(f"the {role} must be 0 and 1 or 0 and 255; select its classes first, as in `{role} > 0`")
    return values > (0.5 if maximum <= 1 else 128)


def score_frame(
    probability: ProbabilityMap,
    truth: Mask,
    protocol: MetricProtocol,
    mask: Mask | None = None,
    ignored: Mask | None = None,
) -> ScoredFrame:
    """Score one class of one frame.

    Args:
        probability: The prediction, at any size. It is resized to that of `truth`.
        truth: (H, W) bool.
        protocol: How to resize, normalise and threshold.
        mask: (H, W) bool. Under the standard protocol only, it replaces `probability > 0.5`.
        ignored: (H, W) bool. No score depends on these pixels.
    """
    if ignored is not None:  # cleared before the protocol's resizing, which would blend them into their neighbours
        probability, truth = probability.resize_to(*truth.shape[::-1]).fill_pixels(ignored), truth & ~ignored
    if protocol.size:
        truth = resize_mask(truth, protocol.size, protocol.size)
        if ignored is not None:
            ignored = resize_mask(ignored, protocol.size, protocol.size)
            truth &= ~ignored
    if ignored is not None and ignored.all():
        matches = match_regions(truth, truth)
        no_counts: Scores = {**dict.fromkeys(ConfusionCounts._fields, 0), **matches.count_detections()}
        return ScoredFrame(no_counts, truth, truth, {}, matches)
    probability, has_target, curves = probability.resize_to(*truth.shape[::-1]), truth.any(), {}
    if protocol.normalizes and has_target:  # normalising the map of a frame with no target would create one
        if ignored is not None:
            probability = probability.fill_pixels(ignored, probability.values[~ignored].min())
        probability, levels = _normalize_range(probability)
        curve_counts = count_at_thresholds(levels, truth, ignored)
        curves = compute_count_metrics(curve_counts) | {"e_measure": compute_e_measure(curve_counts)}
    probability = probability.fill_pixels(ignored)
    if mask is None or protocol is not STANDARD:
        mask = probability.is_above(0.5)
    elif ignored is not None:
        mask = mask & ~ignored

    counts = count_pixels(mask, truth, ignored)
    if curves:
        metrics = {name: curve.mean() for name, curve in curves.items()}
    else:
        adaptive_mask = probability.is_at_least(min(2 * probability.sum_values() / sum(counts), 1))
        e_measure = compute_e_measure(count_pixels(adaptive_mask, truth, ignored))
        metrics = compute_count_metrics(counts) | {"e_measure": e_measure}
    metrics |= compute_continuous_metrics(probability, truth, ignored)
    scores: Scores = {name: float(value) for name, value in metrics.items()}
    matches = match_regions(mask, truth)
    scores |= compute_shape_metrics(mask, truth) | matches.count_detections() | counts._asdict() | {"false_alarm": None}
    if not has_target:
        dice = float(compute_dice(counts))
        scores |= {"dice": dice, "iou": dice, "recall": None, "precision": 0.0 if counts.fp else None}
        scores["false_alarm"] = int(is_false_alarm(counts))
    return ScoredFrame(scores, mask, truth, curves, matches)


def score_boxes(mask: Mask, truth: Mask, boxes: Sequence[Box], ignored: Mask | None = None) -> ScoredFrame:
    """Score the regions of `mask` as detections of `boxes` and of the regions of `truth`. The arrays are (H, W) bool.

    There is no segmentation metric. The pixel counts, which give the target's size, are against the filled boxes.
    """
    if ignored is not None:
        mask = mask & ~ignored
    matches, filled = match_regions(mask, truth, boxes), fill_boxes(truth, boxes)
    scores = matches.count_detections() | count_pixels(mask, filled, ignored)._asdict() | {"boxes": len(boxes)}
    return ScoredFrame(scores, mask, filled, {}, matches)


def _normalize_range(probability: ProbabilityMap) -> tuple[ProbabilityMap, Pixels]:
    """PraNet's two min-max normalisations: on saving as 8 bits, and again on loading. Also returns floor(255 P)."""
    values = probability.values
    if values.dtype != np.uint8:
        low, high, *_ = cv2.minMaxLoc(values)
        values = cv2.convertScaleAbs(values - values.dtype.type(low), alpha=255 / (high - low + 1e-8))
    minimum, maximum = int(values.min()), int(values.max())
    if minimum == maximum:
        return ProbabilityMap(values, 255), values
    # The same floating-point operations as PySODMetrics, so that a value equal to a threshold compares the same.
    levels = np.arange(256) / 255
    table = ((levels - levels[minimum]) / (levels[maximum] - levels[minimum]) * 255).clip(0, 255).astype(np.uint8)
    return ProbabilityMap(values - np.uint8(minimum), maximum - minimum), np.asarray(cv2.LUT(values, table), np.uint8)
