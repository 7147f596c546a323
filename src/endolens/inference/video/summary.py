"""The summary of a video. Each segment of consecutive frames is summarised alone, and the summaries are merged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from endolens.core.validation import FrozenModel
from endolens.inference.video.procedure import add_durations, fill_in_body, find_poor_intervals, summarise_procedure
from endolens.inference.video.tracking import Track, Tracker
from endolens.inference.video.verification import rank_frame
from endolens.results.findings import Finding
from endolens.results.packed_rows import PackedRows
from endolens.results.records import (
    CocoImage,
    FindingRecord,
    FrameRecord,
    TrackSummary,
    list_finding_records,
    make_frame_record,
    make_thumbnail,
)
from endolens.results.result import Result

MAX_INTERVAL_GAP_S = 1.0
"""A track that is absent for longer starts another interval."""
VIEWPORT_SAMPLE_INTERVAL = 25
_BEST_FRAME_FIELDS = ("best_frame", "best_s", "confidence", "area_fraction", "thumbnail")


class TrackInterval(FrozenModel):
    """One interval of a track, within one segment."""

    summary: TrackSummary
    ranking_key: tuple[bool, float]
    """Of its best frame: whether the view is usable, and the confidence."""


class SegmentSummary(FrozenModel):
    """What consecutive frames add to their video's `InputResult`."""

    findings: PackedRows[FindingRecord]
    frame_records: PackedRows[FrameRecord]
    intervals: list[TrackInterval]
    coco_images: list[CocoImage]
    viewports: list[list[float]]
    frame_aspect: float
    blanked_frame_count: int


@dataclass
class _OpenInterval:
    track: Track
    first_s: float
    last_s: float
    last_frame: int
    best_result: Result
    best_finding: Finding


class SegmentSummaryBuilder:
    """Summarises consecutive results. It keeps only the best result of each track that is in view.

    Args:
        tracker: The source of the results' track numbers.
        pixel_aspect: A pixel's width over its height.
        on_best_frame: Called with the best result of each interval.
    """

    def __init__(self, tracker: Tracker, pixel_aspect: float, on_best_frame: Callable[[Result], None]) -> None:
        self._tracker, self._pixel_aspect, self._on_best_frame = tracker, pixel_aspect, on_best_frame
        self._findings, self._frame_records = list[FindingRecord](), list[FrameRecord]()
        self._intervals, self._viewports = list[TrackInterval](), list[list[float]]()
        self._open_intervals: dict[int | None, _OpenInterval] = {}
        self._blanked_frame_count, self._frame_aspect = 0, 1.0

    def add_result(self, result: Result) -> None:
        """Add the result that `tracker` was last updated with."""
        visible_frame_count = len(self._frame_records) - self._blanked_frame_count
        if not result.is_blanked and visible_frame_count % VIEWPORT_SAMPLE_INTERVAL == 0:
            width, height = result.field.size
            fractions = np.divide((*result.field[:2], width, height), (result.buffer.width, result.buffer.height) * 2)
            self._viewports.append([*fractions, self._pixel_aspect * width / height])
        self._blanked_frame_count += result.is_blanked
        self._frame_aspect = self._pixel_aspect * result.buffer.width / result.buffer.height
        self._findings += list_finding_records(result)
        self._frame_records.append(make_frame_record(result))
        self._update_intervals(result)

    def build_summary(self, coco_images: list[CocoImage]) -> SegmentSummary:
        """Close the open intervals, and return the segment's summary, which lists `coco_images`."""
        for number in list(self._open_intervals):
            self._close_interval(number)
        return SegmentSummary(
            findings=PackedRows.pack_rows(FindingRecord, self._findings),
            frame_records=PackedRows.pack_rows(FrameRecord, self._frame_records),
            intervals=self._intervals,
            coco_images=coco_images,
            viewports=self._viewports,
            frame_aspect=self._frame_aspect,
            blanked_frame_count=self._blanked_frame_count,
        )

    def _update_intervals(self, result: Result) -> None:
        frame, time_s = result.frame, result.time_s
        assert frame is not None and time_s is not None
        tracks = {track.number: track for track in self._tracker.tracks}
        for finding in result.alarms:
            candidate = _OpenInterval(tracks[finding.track], time_s, time_s, frame, result, finding)
            interval = self._open_intervals.setdefault(finding.track, candidate)
            interval.last_s, interval.last_frame = time_s, frame
            if _get_ranking_key(candidate) > _get_ranking_key(interval):
                interval.best_result, interval.best_finding = result, finding
        for number, interval in list(self._open_intervals.items()):
            if time_s - interval.last_s > MAX_INTERVAL_GAP_S:
                self._close_interval(number)

    def _close_interval(self, number: int | None) -> None:
        interval = self._open_intervals.pop(number)
        track, result, finding = interval.track, interval.best_result, interval.best_finding
        assert number is not None and result.frame is not None and result.time_s is not None
        first_s, last_s = round(interval.first_s, 4), round(interval.last_s, 4)
        summary = TrackSummary(
            track=number,
            start_frame=track.start_frame,
            end_frame=interval.last_frame,
            start_s=round(track.start_s, 4),
            alarm_s=first_s,
            end_s=last_s,
            frames=track.hit_count,
            best_frame=result.frame,
            best_s=round(result.time_s, 4),
            confidence=round(finding.confidence, 4),
            area_fraction=round(finding.area_fraction, 6),
            class_name=finding.class_name,
            thumbnail=make_thumbnail(result, [finding], self._pixel_aspect),
        )
        self._intervals.append(TrackInterval(summary=summary, ranking_key=_get_ranking_key(interval)))
        self._on_best_frame(result)


def _get_ranking_key(interval: _OpenInterval) -> tuple[bool, float]:
    return rank_frame(interval.best_result, interval.best_finding)


def merge_segments(segments: Iterable[SegmentSummary], period_s: float, *, keep_frames: bool) -> dict[str, Any]:
    """Return a video's fields of `InputResult`.

    Args:
        segments: All of the video's segments, in order. There is at least one.
        period_s: The frame period, times the stride if frames are skipped.
        keep_frames: Whether to include `frame_records`.
    """
    findings, frame_records = PackedRows(FindingRecord), PackedRows(FrameRecord)
    tracks, coco_images, viewports, blanked_frame_count = dict[int, TrackInterval](), [], [], 0
    for segment in segments:
        findings, frame_records = findings + segment.findings, frame_records + segment.frame_records
        coco_images += segment.coco_images
        viewports += segment.viewports
        blanked_frame_count += segment.blanked_frame_count
        for interval in segment.intervals:
            number = interval.summary.track
            tracks[number] = _merge_interval(tracks.get(number), interval, MAX_INTERVAL_GAP_S + period_s)
    frame_records = PackedRows.pack_rows(FrameRecord, fill_in_body(frame_records))
    end_s = max(record.time_s or 0 for record in segment.frame_records) + period_s
    procedure = summarise_procedure(add_durations(frame_records, end_s))
    viewport = np.median(viewports or [[0, 0, 1, 1, segment.frame_aspect]], axis=0).round(4).tolist()
    return {
        "findings": findings,
        "frame_records": frame_records if keep_frames else [],
        "coco_images": coco_images,
        "frames": len(frame_records),
        "blanked_frame_count": blanked_frame_count,
        "duration_s": procedure.duration_s,
        "procedure": procedure,
        "tracks": [tracks[number].summary for number in sorted(tracks)],
        "poor_stretches": find_poor_intervals(add_durations(frame_records, end_s)),
        "viewport": dict(zip(("x", "y", "width", "height", "aspect"), viewport, strict=True)),
    }


def _merge_interval(earlier: TrackInterval | None, later: TrackInterval, max_gap_s: float) -> TrackInterval:
    """Return the track so far, with the best frame and all intervals in its summary."""
    summary, best = later.summary, later
    if earlier is None:
        values: dict[str, Any] = {"intervals": [(summary.start_s, summary.end_s)]}
    else:
        *intervals, (start_s, end_s) = earlier.summary.intervals
        if summary.alarm_s - end_s > max_gap_s:
            intervals, start_s = earlier.summary.intervals, summary.alarm_s
        best = max(earlier, later, key=lambda interval: interval.ranking_key)
        values = {name: getattr(best.summary, name) for name in _BEST_FRAME_FIELDS}
        values |= {"alarm_s": earlier.summary.alarm_s, "intervals": [*intervals, (start_s, summary.end_s)]}
    return TrackInterval(summary=summary.model_copy(update=values), ranking_key=best.ranking_key)
