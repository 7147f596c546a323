"""Smoothing one class's outlines: an EMA of the logits along the optical flow, with hysteresis."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, FloatMap, Pixels
from endolens.media.motion import Motion, warp_by_flow
from endolens.modelfile.info import ClassSpec
from endolens.results.findings import Finding, find_regions, to_logit

DECAY = 0.88
"""Of the EMA, per analysed frame, where the two frames match."""
EMA_SIMILARITY_RANGE, LOCAL_MATCH_RANGE = (0.75, 0.92), (0.5, 0.9)
"""Across these ranges of `Motion.similarity` and `Motion.local_match`, the decay rises from 0 to DECAY."""
HYSTERESIS_SIMILARITY_RANGE = (0.9, 0.97)
"""Across this range, both hysteresis margins rise from 0 to their full value."""
OUTLINE_MARGIN = 0.7
"""An output logit only follows the flow while the EMA stays within this distance of it."""
CONFIDENCE_MARGIN = 0.75
"""A finding is kept down to this many logits below the minimum confidence."""
ONSET_HIT_COUNT, MAX_HIT_COUNT = 3, 6
IMMEDIATE_ONSET_MARGIN = 3.0
"""A region this many logits above the minimum confidence does not wait for ONSET_HIT_COUNT."""
MIN_CONTINUOUS_SIMILARITY = 0.85
"""Below it, a region may not be in the next frame, so the frame's most confident region does not wait either."""
MAX_ONSET_WEIGHT = 4
_ONSET_KERNEL = np.ones((5, 5), np.uint8)


class OutlineHistory(NamedTuple):
    """The state of one class, as (h, w) maps on the grid of its logits."""

    logits: FloatMap
    """The output: `mean_logits` after hysteresis."""
    mean_logits: FloatMap
    mean_presence: FloatMap
    weight: FloatMap
    """The effective number of frames in the means."""
    hit_count: Pixels
    """Rises on each frame that has a region here, and falls on each that has none."""
    is_shown: Pixels
    """1 inside the frame's findings."""

    @classmethod
    def from_frame(cls, logits: FloatMap, presence: FloatMap) -> Self:
        """Return the history of a first frame, before its regions are counted."""
        counters = np.zeros((2, *logits.shape), np.uint8)
        return cls(logits.copy(), logits.copy(), presence.copy(), np.ones_like(logits), *counters)


def smooth_outlines(
    logits: FloatMap,
    presence: FloatMap | None,
    field: Box,
    spec: ClassSpec,
    motion: Motion | None,
    history: OutlineHistory | None,
) -> tuple[list[Finding], FloatMap, OutlineHistory | None]:
    """Return one class's findings in a frame, its smoothed (h, w) logits, and the `history` for the next frame.

    Args:
        logits: The network's (h, w) output, covering `field`.
        presence: Its presence logits on any grid, if it has a presence head.
        field: The field of view.
        spec: The class's operating point.
        motion: From the previous frame. None if there is none, or after a cut.
        history: The previous call's. None while the class has no region.
    """
    grid = Box.from_size(*logits.shape[::-1])
    history = history if motion else None
    hysteresis = float(_normalise(motion.similarity, HYSTERESIS_SIMILARITY_RANGE)) if motion and history else 0
    keep_confidence = _offset_confidence(spec.min_confidence, -CONFIDENCE_MARGIN * hysteresis)
    scores = logits if presence is None else np.asarray(cv2.resize(presence, grid.size), np.float32)
    if motion and history:
        hits = find_regions(logits, grid, spec.threshold, keep_confidence, None if presence is None else scores)
        if not (hits or history.is_shown.any()):
            return [], logits, None
        history = _blend_history(history, logits, scores, motion, hysteresis)
        hit_labels = _count_hits(history, hits, logits, scores, spec, motion)
        presence = None if presence is None else history.mean_presence
        regions = find_regions(history.logits, field, spec.threshold, keep_confidence, presence)
    elif regions := find_regions(logits, field, spec.threshold, spec.min_confidence, presence):
        history = OutlineHistory.from_frame(logits, scores)
        hits = [_project_region(region, field, logits, spec.threshold) for region in regions]
        hit_labels = _count_hits(history, hits, logits, scores, spec, motion)
    else:
        return [], logits, None
    is_allowed, findings = (history.is_shown > 0) & (history.hit_count > 0), []
    history.is_shown.fill(0)
    matched_labels = {0}
    for region in regions:
        cells = _project_region(region, field, history.logits, spec.threshold)
        if is_allowed[cells.box.slices][cells.region].any():
            history.is_shown[cells.box.slices] |= cells.region
            labels = set(np.unique(hit_labels[cells.box.slices][cells.region]).tolist())
            is_carried = labels <= matched_labels  # also the less confident parts of a hit that the EMA has split
            matched_labels |= labels
            findings.append(
                replace(region, confidence=max(region.confidence, spec.min_confidence), is_carried=is_carried)
            )
    return findings, history.logits, history


def _blend_history(
    history: OutlineHistory, logits: FloatMap, presence: FloatMap, motion: Motion, hysteresis: float
) -> OutlineHistory:
    """Move `history` to this frame and add the frame's outputs. Where the frames differ, the outputs replace it."""
    warped = OutlineHistory(*warp_by_flow(history, motion.flow))
    local_match = _normalise(motion.local_match, LOCAL_MATCH_RANGE)
    match = cv2.resize(local_match * _normalise(motion.similarity, EMA_SIMILARITY_RANGE), logits.shape[::-1])
    weight = DECAY * match * warped.weight + 1
    mean_logits = warped.mean_logits + (logits - warped.mean_logits) / weight
    mean_presence = warped.mean_presence + (presence - warped.mean_presence) / weight
    margin = OUTLINE_MARGIN * hysteresis * match
    output = np.clip(warped.logits, mean_logits - margin, mean_logits + margin)
    return warped._replace(logits=output, mean_logits=mean_logits, mean_presence=mean_presence, weight=weight)


def _count_hits(
    history: OutlineHistory,
    hits: list[Finding],
    logits: FloatMap,
    presence: FloatMap,
    spec: ClassSpec,
    motion: Motion | None,
) -> NDArray[np.int32]:
    """Add `hits`, this frame's own regions on the grid, to `history` in place, and show those that have their onset.

    Returns:
        A map with a distinct label for each hit that reaches the minimum confidence, and 0 elsewhere.
    """
    previous_counts, was_shown = history.hit_count.copy(), history.is_shown > 0
    history.hit_count[previous_counts > 0] -= 1
    labels, is_onset = np.zeros(logits.shape, np.int32), np.zeros(logits.shape, bool)
    immediate_confidence = _offset_confidence(spec.min_confidence, IMMEDIATE_ONSET_MARGIN)
    for label, hit in enumerate(hits, 1):
        window, is_confident = hit.box.slices, hit.confidence >= spec.min_confidence
        is_new = not was_shown[window][hit.region].any()
        if is_new and not is_confident:
            continue
        count = min(int(previous_counts[window][hit.region].max()) + 1, MAX_HIT_COUNT)
        history.hit_count[window][hit.region] = count
        labels[window][hit.region] = label if is_confident else 0
        is_urgent = motion is None or (label == 1 and motion.similarity < MIN_CONTINUOUS_SIMILARITY)
        if is_new and (is_urgent or count >= ONSET_HIT_COUNT or hit.confidence >= immediate_confidence):
            is_onset[window] |= hit.region
    if is_onset.any():  # the EMA of the frames without this region must not delay it further
        history.is_shown[is_onset] = 1
        nearby = cv2.dilate(is_onset.view(np.uint8), _ONSET_KERNEL).view(bool)
        for mean, current in zip(history[:3], (logits, logits, presence), strict=True):
            np.maximum(mean, current, out=mean, where=nearby)
        np.minimum(history.weight, MAX_ONSET_WEIGHT, out=history.weight, where=nearby)
    return labels


def _project_region(region: Finding, field: Box, logits: FloatMap, threshold: float) -> Finding:
    """Return `region`, which is in the input's pixels, with the box and the mask of its cells in `logits`."""
    scale = np.divide(logits.shape[::-1], field.size)
    start, end = (np.reshape(region.box, (2, 2)) - field[:2]) * scale
    box = Box(*np.floor(start).astype(int).tolist(), *np.ceil(end - 1e-6).astype(int).tolist())
    cells = cv2.resize(region.region.view(np.uint8), box.size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
    cells &= logits[box.slices] > to_logit(threshold)
    return replace(region, box=box, region=cells if cells.any() else ~cells)


def _offset_confidence(confidence: float, logit_offset: float) -> float:
    odds = confidence / (1 - confidence) * math.exp(logit_offset)
    return odds / (1 + odds) if logit_offset else confidence


def _normalise(value: FloatMap | float, value_range: tuple[float, float]) -> FloatMap:
    """Map `value_range` linearly to 0..1, and clip."""
    low, high = value_range
    return np.asarray(np.clip((value - low) / (high - low), 0, 1), np.float32)
