"""The queue of unreviewed frames, the least certain first."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

import cv2

from endolens.modelfile.info import ClassSpec
from endolens.results.findings import to_logit
from endolens.results.result import Result
from endolens.workspace.consensus import load_review
from endolens.workspace.review import Review
from endolens.workspace.store import Workspace

QUEUE_INTERVAL_S = 2.0
"""Adjacent frames are near-duplicates, so only the least certain frame of each interval is a candidate."""
_PAGE_SIZE = 1000


class QueuedFrame(NamedTuple):
    """One entry of the queue."""

    source_id: int
    name: str
    frame: int
    time_s: float | None
    uncertainty: float


def compute_uncertainty(result: Result, classes: tuple[ClassSpec, ...]) -> float:
    """Return how near a frame is to gaining or losing a finding: 1 at `min_confidence`, and 0 far from it.

    A class without findings is scored by its most confident cell, which is an upper bound for any region.
    """
    margins = []
    for index, spec in enumerate(classes):
        scores = [to_logit(min(each.confidence, 1 - 1e-6)) for each in result.findings if each.class_index == index]
        logits = result.logits[index]
        if not scores and result.presence is not None:
            presence = cv2.resize(result.presence[index], logits.shape[::-1])
            logits = presence.clip(max=logits - to_logit(spec.threshold) + _get_boundary(spec))
        margins += [abs(score - _get_boundary(spec)) for score in scores or [float(logits.max())]]
    return round(1 - math.tanh(min(margins) / 2), 6)


def _get_boundary(spec: ClassSpec) -> float:
    return to_logit(spec.min_confidence or spec.threshold)


def iterate_queue(workspace: Workspace, view: str) -> Iterator[QueuedFrame]:
    """Yield the candidate frames that `view` has not reviewed, in descending order of uncertainty."""

    @cache
    def get_review(source_id: int) -> Review:
        return load_review(workspace, workspace.get_source(source_id), view)

    sql = "SELECT source_id, frame, uncertainty FROM predicted_frames WHERE uncertainty IS NOT NULL "
    for offset in count(0, _PAGE_SIZE):
        if not (rows := workspace.execute(f"{sql} ORDER BY uncertainty DESC LIMIT ? OFFSET ?", _PAGE_SIZE, offset)):
            return
        for source_id, index, uncertainty in rows:
            review = get_review(source_id)
            source = review.source
            is_available = source.is_finished and not (source.is_removed or source.is_missing)
            if is_available and not (frame := review.get_frame(index)).is_reviewed:
                yield QueuedFrame(source_id, source.name, index, frame.prediction.time_s, uncertainty)
