"""The accuracy and the flicker of a video's outlines."""

from collections.abc import Sequence

import cv2
import numpy as np

from endolens.core.arrays import Box, Mask
from endolens.evaluation.video.ground_truth import FrameGroundTruth
from endolens.media.motion import Motion
from endolens.metrics.counts import compute_dice, count_pixels
from endolens.results.findings import Finding

FLICKER_GRID_SIZE = (256, 256)


class OutlineScores:
    """Collects the per-frame values of one video."""

    def __init__(self) -> None:
        self.dice_scores: list[float] = []
        """One for each frame whose ground truth has an outline."""
        self.changes: list[float] = []
        """1 - Dice between a mask and the previous one moved along the flow, except at cuts and if both are empty."""
        self._previous: Mask | None = None

    def add_frame(self, findings: Sequence[Finding], motion: Motion | None, truth: FrameGroundTruth) -> None:
        """Add the next frame's `findings` of one class, and its `motion` from the previous frame."""
        mask = np.zeros(truth.size[::-1], bool)
        for finding in findings:
            mask[finding.box.slices] |= finding.region
        if truth.mask is not None and truth.mask.any():
            self.dice_scores.append(float(compute_dice(count_pixels(mask, truth.mask, truth.ignored))))
        if motion and not motion.is_cut and self._previous is not None:
            previous, current = (
                _resample_mask(self._previous, motion.previous_field),
                _resample_mask(mask, motion.field),
            )
            moved = motion.warp_map(previous.astype(np.float32)) > 0.5
            if moved.any() or current.any():
                self.changes.append(1 - float(compute_dice(count_pixels(current, moved))))
        self._previous = mask


def _resample_mask(mask: Mask, field: Box) -> Mask:
    crop = mask[field.slices].view(np.uint8)
    return np.asarray(cv2.resize(crop, FLICKER_GRID_SIZE, interpolation=cv2.INTER_NEAREST_EXACT), bool)
