"""Analysing one source with the code of `predict`, and storing its results as they arrive."""

import base64
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from endolens.inference.predictor import Predictor
from endolens.media.sources import Clip, MediaKind
from endolens.results.records import InputResult
from endolens.results.result import Result
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.processing import InputProcessor
from endolens.workflows.predict.settings import BatchSettings
from endolens.workspace.predictions import PredictedFinding, PredictedFrame, PredictionTables, TrackRow, find_intervals
from endolens.workspace.regions import pack_logits, pack_mask
from endolens.workspace.source_files import compute_frame_checksum
from endolens.workspace.store import SourceRecord, SourceStatus, StorageError, Workspace
from endolens.workspace.uncertainty import QUEUE_INTERVAL_S, compute_uncertainty

COMMIT_INTERVAL_S = 1.0


class AnalysisInterrupted(BaseException):
    """The study is closing, or a write failed. Not an Exception, which `InputProcessor` records as a failed input."""


@dataclass
class FrameWriter:
    """Stores the frames of `source` in batches, and keeps one candidate of the queue per QUEUE_INTERVAL_S."""

    workspace: Workspace
    source: SourceRecord
    stop_event: threading.Event
    source_fields: dict[str, Any] = field(default_factory=dict)
    """Changes to the source, which the next commit stores."""
    _frames: dict[int, PredictedFrame] = field(default_factory=dict)
    _findings: list[PredictedFinding] = field(default_factory=list)
    _candidate: PredictedFrame | None = None
    _commit_time_s: float = field(default_factory=time.monotonic)

    def add_frame(self, frame: PredictedFrame, findings: Sequence[PredictedFinding]) -> None:
        """Add the next frame. Raises AnalysisInterrupted if `stop_event` is set or a commit fails."""
        if self.stop_event.is_set():
            raise AnalysisInterrupted
        if frame.uncertainty is not None:
            loser, candidate = None, self._candidate
            if candidate and _get_interval_index(candidate) == _get_interval_index(frame):
                loser = candidate if frame.uncertainty > (candidate.uncertainty or 0) else frame
                self._frames[loser.frame] = loser._replace(uncertainty=None)
            self._candidate = candidate if loser is frame else frame
        self._frames.setdefault(frame.frame, frame)
        self._findings += findings
        if time.monotonic() - self._commit_time_s > COMMIT_INTERVAL_S and frame.time_s is not None:
            try:
                self.commit()
            except StorageError as error:
                raise AnalysisInterrupted from error

    def commit(self) -> None:
        """Store the pending frames. Their findings replace any that were imported."""
        tables = PredictionTables(self.workspace, self.source)
        with self.workspace.transaction():
            tables.add_frames(self._frames.values())
            tables.delete_findings({finding.frame for finding in self._findings})
            tables.add_findings(self._findings)
            if self.workspace.update_source(self.source.id, **self.source_fields).is_removed:
                raise AnalysisInterrupted
        self._frames, self._findings, self._commit_time_s = {}, [], time.monotonic()


def _get_interval_index(frame: PredictedFrame) -> int:
    return int((frame.time_s or 0) / QUEUE_INTERVAL_S)


def analyse_source(writer: FrameWriter, path: Path, predictor: Predictor, scratch_directory: Path) -> None:
    """Analyse the file at `path` from its first frame, and store the predictions and the final status."""
    workspace, source = writer.workspace, writer.source
    tables = PredictionTables(workspace, source)
    with workspace.transaction():
        tables.delete_all()
        values = ([getattr(spec, name) for spec in predictor.classes] for name in ("threshold", "min_confidence"))
        model = describe_model(predictor.info.architecture, *values)
        workspace.update_source(source.id, status=SourceStatus.ANALYSING, frame_count=0, message="", model=model)

    def store_result(result: Result, clip: "Clip | None") -> None:
        index = result.frame or 0
        findings = [
            PredictedFinding(
                index,
                each.track if clip else number,
                each.class_index,
                round(each.confidence, 4),
                round(each.area_fraction, 6),
                each.box,
                pack_mask(each.region),
            )
            for number, each in enumerate(result.findings, 1)
        ]
        frame = PredictedFrame(
            index,
            None if result.time_s is None else round(result.time_s, 4),
            compute_frame_checksum(result.buffer) if clip else None,
            result.field,
            result.in_body_box,
            result.is_blanked,
            result.problem,
            None if result.is_blanked else compute_uncertainty(result, predictor.classes),
            pack_logits(result.logits) if findings else None,
        )
        writer.source_fields |= describe_geometry(result.buffer.width, result.buffer.height, clip)
        writer.source_fields |= {"frame_count": index + 1, "duration_s": frame.time_s or 0}
        writer.add_frame(frame, findings)

    settings = BatchSettings(save=(), redact=predictor.redact)
    processor = InputProcessor(predictor, scratch_directory, settings, on_frame=store_result)
    record = processor(InputJob(path, source.kind, source.name, str(source.id)))
    with workspace.transaction():
        writer.commit()
        store_summary(workspace, source, record, predictor.redact)
        workspace.update_source(source.id, status=get_final_status(record.error, record.damage))


def describe_model(name: str, thresholds: Sequence[float], min_confidences: Sequence[float]) -> str:
    """Return `SourceRecord.model`, given the values of each class."""
    texts = ("/".join(f"{value:.3g}" for value in values) for values in (thresholds, min_confidences))
    return "{}, threshold {}, minimum confidence {}".format(name, *texts)


def describe_geometry(width: int, height: int, clip: "Clip | None") -> dict[str, Any]:
    """Return the fields of `SourceRecord` that a decoded frame and its `clip` determine."""
    fields: dict[str, Any] = {"width": width, "height": height}
    if clip:
        fields |= {"pixel_aspect": float(clip.pixel_aspect), "frame_rate": float(clip.frame_rate)}
        fields["expected_frame_count"] = clip.frame_count or 0
    return fields


def get_final_status(error: str, damage: str) -> SourceStatus:
    """Return the status of a source whose `InputResult` has these fields."""
    return SourceStatus.FAILED if error else SourceStatus.PARTIAL if damage else SourceStatus.DONE


def store_summary(workspace: Workspace, source: SourceRecord, record: InputResult, is_redacted: bool) -> None:
    """Store the tracks and totals of `record`, and its thumbnails if they are redacted."""
    tables, source = PredictionTables(workspace, source), workspace.get_source(source.id)
    tables.add_tracks(_make_track_rows(record, workspace.class_names, source.frame_rate))
    thumbnails = {0: record.thumbnail} | {track.best_frame: track.thumbnail for track in record.tracks}
    urls = {frame: thumbnail.original for frame, thumbnail in thumbnails.items() if thumbnail and is_redacted}
    tables.add_thumbnails({frame: base64.b64decode(url.partition(",")[2]) for frame, url in urls.items()})
    workspace.update_source(
        source.id,
        message=record.error or record.damage,
        procedure=record.procedure.model_dump() if record.procedure else {},
        **record.model_dump(include={"blanked_frame_count", "duration_s", "poor_stretches"}),
    )


def _make_track_rows(record: InputResult, class_names: Sequence[str], frame_rate: float) -> Iterator[TrackRow]:
    if record.kind is MediaKind.STILL:
        for number, each in enumerate(record.findings, 1):
            scores = each.confidence, each.area_fraction, class_names.index(each.class_name)
            yield TrackRow(number, 0, 0, None, None, None, 1, 0, None, *scores, [[0, 0]])
    frames = {track.track: [track.start_frame] for track in record.tracks}
    for finding in record.findings:
        if finding.track:
            frames[finding.track].append(finding.frame)
    for track in record.tracks:
        columns = (getattr(track, name) for name in TrackRow._fields[:-2])
        intervals = find_intervals(((frame, frame) for frame in frames[track.track]), frame_rate)
        yield TrackRow._make((*columns, class_names.index(track.class_name), intervals))
