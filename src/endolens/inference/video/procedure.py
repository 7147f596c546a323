"""A procedure's in-body, usable, cecum and withdrawal times and its intervals of poor view, from frame records."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from endolens.results.records import FrameRecord, ProcedureSummary
from endolens.results.result import OUT_OF_BODY

MIN_POOR_INTERVAL_S = 0.5
"""Shorter low-quality intervals are dropped, and intervals with a shorter gap are merged."""
CECUM_BASELINE = 0.5
"""Evidence is the time integral of `cecum_probability` minus this value, so 10 s at 0.9 give 4 s of evidence."""
MIN_EVIDENCE_S, STRONG_EVIDENCE_S = 0.75, 4.0
MIN_EVIDENCE_RATIO = 2
"""Evidence below STRONG_EVIDENCE_S must be this multiple of the next largest, which measures the video's noise."""


class TimedFrame(NamedTuple):
    """A frame, and the time until the next analysed one."""

    record: FrameRecord
    duration_s: float


def fill_in_body(records: Iterable[FrameRecord]) -> Iterator[FrameRecord]:
    """Give each frame without a field of view the previous frame's `in_body`. A video starts out-of-body."""
    is_in_body = False
    for record in records:
        is_in_body = is_in_body if record.in_body is None else record.in_body
        yield record._replace(in_body=is_in_body, problem=record.problem if is_in_body else OUT_OF_BODY)


def add_durations(records: Iterable[FrameRecord], end_s: float) -> Iterator[TimedFrame]:
    """Pair each of a video's `records` with its duration. The last frame lasts until `end_s`."""
    for record, following in pairwise(chain(records, [None])):
        assert record is not None
        yield TimedFrame(record, (end_s if following is None else _get_time_s(following)) - _get_time_s(record))


def summarise_procedure(frames: Iterable[TimedFrame]) -> ProcedureSummary:
    """Return the times of a video, from one pass over its `frames`."""
    detector, duration_s, in_body_s, usable_s = _CecumDetector(), 0.0, 0.0, 0.0
    for frame in frames:
        detector.add_frame(frame, in_body_s)
        duration_s = _get_time_s(frame.record) + frame.duration_s
        in_body_s += frame.duration_s if frame.record.in_body else 0
        usable_s += 0 if frame.record.problem else frame.duration_s
    visit = detector.select_visit()
    return ProcedureSummary(
        duration_s=round(duration_s, 4),
        in_body_s=round(in_body_s, 4),
        usable_s=round(usable_s, 4),
        cecum_s=visit.start_s if visit else None,
        withdrawal_s=round(in_body_s - visit.earlier_in_body_s, 4) if visit else None,
    )


@dataclass
class _Visit:
    """A candidate visit to the cecum: an interval over which evidence accumulates."""

    start_s: float
    earlier_in_body_s: float
    evidence_s: float = 0
    peak_evidence_s: float = 0


class _CecumDetector:
    """A CUSUM test. A visit lasts from the frame at which the sum leaves 0 until it returns to 0."""

    def __init__(self) -> None:
        self._current = _Visit(0, 0)
        self._best_visits = [_Visit(0, 0), _Visit(0, 0)]

    def add_frame(self, frame: TimedFrame, earlier_in_body_s: float) -> None:
        if self._current.peak_evidence_s >= STRONG_EVIDENCE_S:  # the first strong visit is the arrival
            return
        if self._current.evidence_s <= 0:
            self._rank_current_visit()
            self._current = _Visit(_get_time_s(frame.record), earlier_in_body_s)
        # One frame is never enough, however long it is shown: a stride or a pause adds no evidence.
        weight_s = min(frame.duration_s, MIN_EVIDENCE_S)
        self._current.evidence_s += (frame.record.cecum_probability - CECUM_BASELINE) * weight_s
        self._current.peak_evidence_s = max(self._current.peak_evidence_s, self._current.evidence_s)

    def select_visit(self) -> _Visit | None:
        self._rank_current_visit()
        best, second = self._best_visits
        required_s = min(STRONG_EVIDENCE_S, max(MIN_EVIDENCE_S, MIN_EVIDENCE_RATIO * second.peak_evidence_s))
        return best if best.peak_evidence_s >= required_s else None

    def _rank_current_visit(self) -> None:
        self._best_visits = sorted([*self._best_visits, self._current], key=lambda visit: -visit.peak_evidence_s)[:2]


def find_poor_intervals(frames: Iterable[TimedFrame]) -> list[tuple[float, float, str]]:
    """Return the start time, end time and most frequent problem of each low-quality or out-of-body interval.

    The two kinds are never merged, and an out-of-body interval never spans an in-body frame.
    """
    intervals, problem_counts, start_s, end_s = [], Counter[str](), 0.0, 0.0

    def close_interval() -> None:
        if problem_counts and end_s - start_s >= MIN_POOR_INTERVAL_S:
            intervals.append((start_s, end_s, problem_counts.most_common()[0][0]))
        problem_counts.clear()

    for record, duration_s in frames:
        time_s = _get_time_s(record)
        is_other_kind = (record.problem == OUT_OF_BODY) != (OUT_OF_BODY in problem_counts)
        if is_other_kind or time_s - end_s > MIN_POOR_INTERVAL_S:
            close_interval()
        if record.problem:
            start_s, end_s = start_s if problem_counts else time_s, round(time_s + duration_s, 4)
            problem_counts[record.problem] += 1
    close_interval()
    return intervals


def _get_time_s(record: FrameRecord) -> float:
    assert record.time_s is not None
    return record.time_s
