"""The scores at every minimum confidence, from one pass that records each finding and its confidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask
from endolens.evaluation.protocols import STANDARD, ScoredFrame
from endolens.evaluation.score_table import ScoreTable
from endolens.evaluation.statistics import Column
from endolens.metrics.counts import ConfusionCounts, compute_count_metrics, is_false_alarm
from endolens.metrics.detection import match_regions
from endolens.metrics.maps import ProbabilityMap
from endolens.results.findings import Finding

MIN_CONFIDENCES = (*(percent / 100 for percent in range(100)), 0.995, 0.998, 0.999, 0.9995, 0.9999)
"""Denser near 1, where peak probabilities lie."""
OPERATING_METRICS = (
    *("polyp_sensitivity", "polyp_sensitivity_without_specks", "false_alarm_rate", "false_findings_per_frame"),
    *("finding_precision", "dice", "iou"),
)


class FrameFindings(NamedTuple):
    """The N findings of one class in one frame, whatever their confidence, and the T true objects."""

    confidences: Column
    boxes: NDArray[np.int64]
    """(N, 4): x0, y0, x1, y1."""
    areas: NDArray[np.int64]
    true_areas: NDArray[np.int64]
    """The number of each finding's pixels that are in the truth."""
    is_false: NDArray[np.bool_]
    is_reported: NDArray[np.bool_]
    """Whether each finding reaches the run's own minimum confidence."""
    detection_confidences: Column
    """(T,): the highest confidence of a finding that detects each object, or -1."""
    is_speck: NDArray[np.bool_]
    """(T,)."""


class OperatingCurve(NamedTuple):
    """The OPERATING_METRICS of one class. An undefined value is None."""

    min_confidences: list[float]
    metrics: dict[str, list[float | None]]
    """For each metric, a value for each of `min_confidences`."""


def match_findings(
    frame: ScoredFrame, findings: Sequence[Finding], truth: Mask, boxes: Sequence[Box], ignored: Mask | None
) -> FrameFindings:
    """Record a model's `findings`, which include those that the mask of `frame` omits for their confidence.

    `truth`, `boxes` and `ignored` are as for `score_boxes`. A finding that ignored pixels divide counts once per part.
    """
    if sum(finding.area for finding in findings) != frame.matches.regions.areas.sum():
        mask = np.zeros_like(truth)
        for finding in findings:
            mask[finding.box.slices] |= finding.region
        frame = frame._replace(matches=match_regions(mask if ignored is None else mask & ~ignored, truth, boxes))
    regions = frame.matches.regions
    confidences = np.zeros(len(regions.areas) + 1)
    for finding in findings:
        if window := finding.box.intersect(regions.window):
            region = finding.region[window.translate(-finding.box.x0, -finding.box.y0).slices]
            labels = regions.crop_labels(window)[region]
            confidences[labels if ignored is not None else labels[:1]] = finding.confidence
    return _record_findings(frame, confidences[1:])


def match_map_regions(frame: ScoredFrame, probability: ProbabilityMap) -> FrameFindings:
    """Record the regions of the mask of `frame`. Each has its peak `probability` as its confidence."""
    regions, probability = frame.matches.regions, probability.resize_to(*frame.mask.shape[::-1])
    is_inside, peaks = regions.labels > 0, np.zeros(len(regions.areas) + 1, probability.values.dtype)
    np.maximum.at(peaks, regions.labels[is_inside], probability.values[regions.window.slices][is_inside])
    return _record_findings(frame, peaks[1:].astype(np.float64) / probability.max_value)


def _record_findings(frame: ScoredFrame, confidences: Column) -> FrameFindings:
    matches, regions = frame.matches, frame.matches.regions
    detection_confidences = np.full(len(matches.is_speck), -1.0)
    np.maximum.at(detection_confidences, matches.true_indices, confidences[matches.region_indices])
    true_areas, reported_areas = (regions.count_pixels_in(mask) for mask in (frame.truth, frame.mask))
    return FrameFindings(
        confidences,
        regions.boxes,
        regions.areas,
        true_areas,
        matches.is_false,
        reported_areas > 0,
        detection_confidences,
        matches.is_speck,
    )


def compute_operating_curve(
    table: ScoreTable, frames: Sequence[FrameFindings], own_confidence: float
) -> OperatingCurve:
    """Return the scores that a whole evaluation would give at each of MIN_CONFIDENCES and at `own_confidence`.

    Args:
        table: The scores of one class.
        frames: The findings of each row of `table`.
        own_confidence: The run's own minimum confidence.
    """
    every = FrameFindings(*map(np.concatenate, zip(*frames, strict=True)))
    finding_rows = np.repeat(np.arange(len(frames)), [len(frame.areas) for frame in frames])
    object_rows = np.repeat(np.arange(len(frames)), [len(frame.is_speck) for frame in frames])
    true_count, pixel_count = table["tp"] + table["fn"], table.pixel_count
    has_outline, is_negative = table.has_outline, ~np.isnan(table["false_alarm"])
    table = replace(table, values=table.values.copy())
    min_confidences, rows = sorted({*MIN_CONFIDENCES, own_confidence}), list[list[float | None]]()
    dropped_counts = np.searchsorted(np.sort(every.confidences), min_confidences)
    for min_confidence, is_new in zip(min_confidences, np.diff(dropped_counts, prepend=-1), strict=True):
        if not is_new:  # the same findings as at the previous minimum confidence
            rows.append(rows[-1])
            continue
        is_kept, is_found = every.confidences >= min_confidence, every.detection_confidences >= min_confidence
        area, tp, finding_count, false_count = (
            np.bincount(finding_rows, is_kept * weights, len(frames))
            for weights in (every.areas, every.true_areas, 1, every.is_false)
        )
        counts = ConfusionCounts(tp, area - tp, true_count - tp, pixel_count - true_count - area + tp)
        overlaps = compute_count_metrics(counts)
        columns = {
            **{name: np.where(has_outline, overlaps[name], np.nan) for name in ("dice", "iou")},
            "false_alarm": np.where(is_negative, is_false_alarm(counts), np.nan),
            "findings": finding_count,
            "false_findings": false_count,
            "polyps_found": np.bincount(object_rows, is_found, len(frames)),
            "specks_found": np.bincount(object_rows, is_found & every.is_speck, len(frames)),
        }
        for name, column in columns.items():
            table[name][:] = column
        rows.append(table.compute_values(STANDARD, OPERATING_METRICS))
    metrics = {name: [row[index] for row in rows] for index, name in enumerate(OPERATING_METRICS)}
    return OperatingCurve(min_confidences, metrics)
