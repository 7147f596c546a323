"""Importing the results of `predict` with their track numbers, and adding the outlines that its tables lack."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError, UsageError
from endolens.core.manifest import is_contained
from endolens.core.names import make_unique_name
from endolens.inference.predictor import Predictor
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.images import read_image
from endolens.media.sources import Clip, MediaKind, open_clip, read_still
from endolens.results.findings import upsample_logits
from endolens.results.records import InputResult
from endolens.results.result import BACKGROUND_LOGIT, OUT_OF_BODY, Result
from endolens.workflows.predict.journal import JOURNAL_FILENAME, Journal
from endolens.workflows.review.analysis import (
    FrameWriter,
    describe_geometry,
    describe_model,
    get_final_status,
    store_summary,
)
from endolens.workspace.predictions import PredictedFinding, PredictedFrame, PredictionTables
from endolens.workspace.regions import pack_logits, pack_mask
from endolens.workspace.source_files import compute_frame_checksum
from endolens.workspace.store import SourceRecord, SourceStatus, Workspace
from endolens.workspace.uncertainty import compute_uncertainty

WARM_UP_FRAME_COUNT = 4
"""The number of analysed frames before an imported finding from which the smoother's state is rebuilt."""


def is_batch_directory(path: Path) -> bool:
    """Return whether `path` is an output directory of `predict`."""
    return (path / JOURNAL_FILENAME).is_file()


def import_batch(workspace: Workspace, directory: Path) -> list[SourceRecord]:
    """Add the inputs of the batch in `directory` that the workspace lacks. They have no path, since it stores none.

    An input that the batch did not finish is added as failed.
    """
    journal, added = Journal(directory), []
    if journal.plan is None:
        return []
    if not journal.plan.target:  # version 1 had one class, and did not store its name
        journal.plan = journal.plan.model_copy(update={"target": workspace.class_names[0]})
    settings, sources = journal.plan.settings, workspace.list_sources(include_removed=True)
    known_fingerprints = {source.fingerprint for source in sources if source.fingerprint}
    known_signatures = {(source.name, source.size, source.modified_ns) for source in sources}
    used_names = {source.name for source in sources}
    model = describe_model(
        f"imported from {directory.resolve().name}", settings["threshold"], settings["min_confidence"]
    )
    for record in journal.read_results(journal.finished):
        finished = journal.finished[record.source]
        if (
            finished.fingerprint not in known_fingerprints
            and (record.source, *finished.file_signature) not in known_signatures
        ):
            masks = record.files.get("masks", "")
            source = SourceRecord(
                name=make_unique_name(record.source, used_names),
                kind=record.kind,
                size=finished.file_signature[0],
                fingerprint=finished.fingerprint,
                modified_ns=finished.file_signature[1],
                status=SourceStatus.OUTLINING,
                is_missing=True,
                frame_count=(record.frames - 1) * settings["every"] + 1 if record.frames else 1,
                frame_rate=record.frames * settings["every"] / record.duration_s if record.duration_s else 25,
                model=model,
                imported_masks=str(directory.resolve() / masks) if is_contained(masks) else "",
                smoothing_stride=settings["every"] if settings.get("smoothing") else 0,
            )
            added.append(_store_record(workspace, source, record, settings["redact"]))
    errors = dict.fromkeys(journal.plan.locations, "`predict` did not reach it") | journal.errors
    for name, error in errors.items():
        if name not in used_names and name not in journal.finished:
            message = f"{error}; add the file itself to analyse it here"
            workspace.add_source(
                SourceRecord(name=name, kind=MediaKind.STILL, status=SourceStatus.FAILED, message=message)
            )
    return added


def _store_record(workspace: Workspace, source: SourceRecord, record: InputResult, is_redacted: bool) -> SourceRecord:
    names, is_still = workspace.class_names, record.kind is MediaKind.STILL
    if unknown_names := {finding.class_name for finding in record.findings} - set(names):
        raise UsageError(
            f"The results of {record.source} have the classes {sorted(unknown_names)}, but the model has "
            f"{list(names)}. Give the --model that made them."
        )
    with workspace.transaction():
        source = workspace.add_source(source)
        PredictionTables(workspace, source).add_findings(
            PredictedFinding(
                each.frame,
                number if is_still else each.track,
                names.index(each.class_name),
                each.confidence,
                each.area_fraction,
                Box(*each[4:8]),
                None,
            )
            for number, each in enumerate(record.findings, 1)
        )
        store_summary(workspace, source, record, is_redacted)
    return source


def outline_source(writer: FrameWriter, path: Path, predictor: Predictor) -> None:
    """Index the frames of an imported source, and outline its findings. The network runs only near their frames."""
    source, tables = writer.source, PredictionTables(writer.workspace, writer.source)
    blanked_stretches = [stretch for stretch in source.poor_stretches if stretch[2] == OUT_OF_BODY]
    finding_frames, predictor = set(tables.list_finding_frames()), predictor.copy_with_redaction(False)
    smoothed_results = _SmoothedResults(predictor, finding_frames, source.smoothing_stride)
    for index, time_s, buffer, clip in _read_frames(path, source.kind):
        is_blanked = any(start_s <= (time_s or 0) < end_s for start_s, end_s, _ in blanked_stretches)
        is_blanked = is_blanked if clip else bool(source.blanked_frame_count)
        checksum, findings = compute_frame_checksum(buffer) if clip else None, []
        field, problem = Box.from_size(buffer.width, buffer.height), OUT_OF_BODY if is_blanked else None
        frame = PredictedFrame(index, time_s, checksum, field, None, is_blanked, problem)
        result = None if time_s is None else smoothed_results.add_frame(index, time_s, buffer)
        if index in finding_frames or not (clip or is_blanked):
            result = result or predictor(buffer, restore=False, alone=False)
            saved_mask = _read_saved_mask(source, index, buffer) if len(predictor.classes) == 1 else None
            for finding in tables.list_findings(index):
                mask = None if saved_mask is None else saved_mask[finding.box.slices]
                if mask is None or not mask.any():
                    mask = _estimate_mask(result, finding)
                findings.append(finding._replace(mask=pack_mask(_select_largest_component(mask))))
            frame = frame._replace(
                field=result.field,
                problem=result.problem,
                uncertainty=compute_uncertainty(result, predictor.classes),
                logits=pack_logits(result.logits) if findings else None,
            )
        writer.source_fields |= describe_geometry(buffer.width, buffer.height, clip)
        writer.source_fields["frame_count"] = max(source.frame_count, index + 1)
        writer.add_frame(frame, findings)
    writer.source_fields["status"] = get_final_status("", source.message)
    writer.commit()


class _SmoothedResults:
    """Repeats the smoothing of `predict` on `finding_frames` and their warm-up frames. A `stride` of 0 selects none."""

    def __init__(self, predictor: Predictor, finding_frames: Iterable[int], stride: int) -> None:
        offsets = [stride * count for count in range(WARM_UP_FRAME_COUNT + 1)] if stride else []
        self._indices = {index - offset for index in finding_frames for offset in offsets if offset <= index}
        self._predictor, self._stride = predictor, stride
        self._pending_frames: list[tuple[ImageBuffer, float]] = []
        self._stream: Iterator[Result] = iter(())

    def add_frame(self, index: int, time_s: float, buffer: ImageBuffer) -> Result | None:
        """Return the smoothed result of the video's next frame, or None if that frame is not selected."""
        if index not in self._indices:
            return None
        if index - self._stride not in self._indices:
            self._stream = self._predictor.stream(iter(self._pending_frames.pop, None), restore=False)
        self._pending_frames.append((buffer, time_s))
        return next(self._stream)


def _read_frames(path: Path, kind: MediaKind) -> Iterator[tuple[int, float | None, ImageBuffer, "Clip | None"]]:
    if kind is MediaKind.STILL:
        yield 0, None, RgbBuffer(read_still(path)), None
        return
    with open_clip(path) as clip:
        yield from ((frame.index, round(frame.time_s, 4), frame.buffer, clip) for frame in clip)


def _read_saved_mask(source: SourceRecord, index: int, buffer: ImageBuffer) -> Mask | None:
    """Return the mask that `predict` saved for a frame, if it is still there."""
    if source.imported_masks:
        with suppress(FileError):
            path = Path(source.imported_masks)
            pixels = read_image(path if source.kind is MediaKind.STILL else path / f"{index:06}.png")
            return pixels[..., 0] > 0 if pixels.shape[:2] == (buffer.height, buffer.width) else None
    return None


def _estimate_mask(result: Result, finding: PredictedFinding) -> Mask:
    """Return the most probable pixels of the finding's box, as many as its recorded area."""
    logits = np.full((result.buffer.height, result.buffer.width), BACKGROUND_LOGIT, np.float32)
    logits[result.field.slices] = upsample_logits(result.logits[finding.class_index], result.field)
    fraction = min(1, finding.area_fraction * result.field.area / finding.box.area)
    return np.asarray(logits[finding.box.slices] >= np.quantile(logits[finding.box.slices], 1 - fraction))


def _select_largest_component(mask: Mask) -> Mask:
    """A finding's box can contain parts of other findings."""
    _, labels = cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8))
    return np.asarray(labels == 1 + np.bincount(labels.ravel(), minlength=2)[1:].argmax())
