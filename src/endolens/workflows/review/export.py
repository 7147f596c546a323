"""Exporting one view of a workspace, from the same `Review` that the page shows. No model runs on the findings."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from endolens.core.errors import FileError
from endolens.core.files import open_csv_writer, write_bytes
from endolens.media.buffers import RgbBuffer
from endolens.media.images import write_image
from endolens.media.sources import MediaKind
from endolens.reports.pages import write_page
from endolens.reports.predictions import MAX_THUMBNAILS
from endolens.results.coco_writer import AddImage, create_region_annotation, open_coco_writer
from endolens.results.mask_file import encode_mask
from endolens.results.overlay import get_class_color
from endolens.results.records import FINDING_COLUMNS, PROCEDURE_COLUMNS, TRACK_COLUMNS, make_outline_paths
from endolens.results.result import Result
from endolens.workflows.predict.jobs import FRAME_FILENAME, InputJob, assign_output_names
from endolens.workflows.review.study import Study
from endolens.workspace.annotations import CONSENSUS, list_changes
from endolens.workspace.consensus import load_review
from endolens.workspace.review import MARK_NAMES, Review, ReviewedFrame, ReviewedTrack
from endolens.workspace.store import SourceRecord, SourceStatus

MAX_STRETCH_FRAME_COUNT = 30
"""An hour that is marked as free of the target would otherwise give 3,600 images."""
POLYGON_TOLERANCE = 0.01
"""The largest distance of a polygon from its region's edge, as a fraction of the square root of its area."""
_COLUMNS = {
    "findings": (*FINDING_COLUMNS, "decision", "drawn"),
    "tracks": (*TRACK_COLUMNS, "decision", "note", "added"),
    "procedures": (*PROCEDURE_COLUMNS, "confirmed_count", "rejected_count", "cecum_origin", "withdrawal_origin"),
    "sources": ("source", "kind", "status", "message", "reviewed", "model"),
    "history": ("time", "reader", "view", "source", "action", "description"),
}


def export_workspace(study: Study, directory: Path, view: str = CONSENSUS, threshold: float | None = None) -> None:
    """Write the tables, the report, the masks and coco.json to the empty `directory`.

    Args:
        study: The workspace. Its images are redacted if the study's are.
        directory: Receives the files.
        view: A reader's name or, by default, all readers combined.
        threshold: Redraws the outlines of the tracks that are not confirmed.
    """
    workspace, sources = study.workspace, study.workspace.list_sources()
    jobs = assign_output_names([InputJob(Path(), source.kind, _make_safe_path(source.name)) for source in sources])
    with ExitStack() as stack:
        tables = {
            name: stack.enter_context(open_csv_writer(directory / f"{name}.csv", columns))
            for name, columns in _COLUMNS.items()
        }
        coco_path, description = directory / "coco.json", "Reviewed in endolens"
        add_image = stack.enter_context(open_coco_writer(coco_path, *workspace.class_names, description=description))
        exporter = _Exporter(study, directory, tables, add_image)
        for source, job in zip(sources, jobs, strict=True):
            exporter.add_source(load_review(workspace, source, view, threshold), job.name)
        names = {source.id: source.name for source in workspace.list_sources(include_removed=True)}
        for change in reversed(list_changes(workspace, view=None if view == CONSENSUS else view)):
            tables["history"]((*change[1:4], names.get(change.source_id or 0), *change[5:]))
    colors = [get_class_color(index) for index in range(len(workspace.class_names))]
    settings = {"view": view, "threshold": threshold, "is_redacted": study.predictor.redact, "colors": colors}
    tracks = [card["track"] for entry in exporter.entries for card in entry["tracks"]]
    write_page(
        directory / "report.html",
        "review.html",
        tracks=tracks,
        entries=exporter.entries,
        failures=exporter.failures,
        **settings,
    )


def encode_frame_mask(frame: ReviewedFrame, class_names: tuple[str, ...]) -> bytes:
    """Return the PNG file of the regions of `frame` that are not rejected, in the format of `predict`."""
    buffer = RgbBuffer(np.broadcast_to(np.uint8(0), (*frame.size[::-1], 3)))
    empty = Result.make_empty(buffer, class_names, 1, restore=False)
    return encode_mask(replace(empty, findings=list(frame.kept_regions)))


class _Exporter:
    def __init__(
        self, study: Study, directory: Path, tables: dict[str, Callable[[Sequence[object]], None]], add_image: AddImage
    ) -> None:
        self._study, self._directory, self._tables, self._add_image = study, directory, tables, add_image
        self._class_names = study.workspace.class_names
        self._track_ids: dict[tuple[int, int | None], int] = {}
        self._thumbnail_count = 0
        self.entries, self.failures = list[dict[str, Any]](), list[tuple[str, str]]()

    def add_source(self, review: Review, name: str) -> None:
        source = review.source
        cause = _describe_problem(source)
        if source.is_editable:
            self._add_rows(review)
            tracks = [self._describe_track(review, track) for track in review.tracks.values()]
            procedure = self._add_procedure(review) if source.kind is MediaKind.VIDEO else None
            self.entries.append({"source": source, "tracks": tracks, "procedure": procedure})
            try:
                self._save_images(review, name)
            except FileError as error:
                cause = f"its images are not exported: {error.cause}"
        if cause:
            self.failures.append((source.name, cause))
        is_reviewed = int(source.is_editable and review.is_complete)
        self._tables["sources"]((source.name, source.kind, source.status, cause, is_reviewed, source.model))

    def _add_rows(self, review: Review) -> None:
        name = review.source.name
        for index in sorted({*review.predictions.list_finding_frames(), *review.outlines}):
            frame = review.get_frame(index)
            for each in frame.regions:
                position = name, index, frame.prediction.time_s, each.track, None if each.is_drawn else each.confidence
                cells = *each.box, each.area_fraction, each.class_name, each.decision, int(each.is_drawn)
                self._tables["findings"]((*position, *cells))
        for track in review.tracks.values():
            decision = "disputed" if track.is_disputed else track.decision
            class_name = self._class_names[track.row.class_index]
            self._tables["tracks"]((name, *track.row[:-2], class_name, decision, track.note, int(not track.segments)))

    def _add_procedure(self, review: Review) -> dict[str, Any]:
        """The reader's marks replace the model's estimates."""
        decisions = [track.decision for track in review.tracks.values()]
        row: dict[str, Any] = {"source": review.source.name, "duration_s": review.source.duration_s}
        row |= review.source.procedure | {"track_count": len(decisions)}
        row |= {f"{decision}_count": decisions.count(decision) for decision in ("confirmed", "rejected")}
        for name, marked_s in (("cecum", review.marks[MARK_NAMES[0]]), ("withdrawal", review.withdrawal_s)):
            estimate_s = row.get(f"{name}_s")
            row[f"{name}_s"] = estimate_s if marked_s is None else marked_s
            row[f"{name}_origin"] = "marked" if marked_s is not None else None if estimate_s is None else "estimate"
        self._tables["procedures"]([row.get(column) for column in _COLUMNS["procedures"]])
        return {column: row.get(column) for column in _COLUMNS["procedures"]}

    def _describe_track(self, review: Review, track: ReviewedTrack) -> dict[str, Any]:
        entry = {"track": track, "class_name": self._class_names[track.row.class_index], "jpeg": None}
        if self._thumbnail_count >= MAX_THUMBNAILS or track.decision == "rejected":
            return entry
        try:
            jpeg = self._study.images.encode_thumbnail(review.source, track.row.best_frame)
        except FileError:  # `add_source` lists it
            return entry
        self._thumbnail_count += 1
        frame = review.get_frame(track.row.best_frame)
        regions = [region for region in frame.regions if region.track == track.row.track]
        return entry | {
            "jpeg": jpeg,
            "paths": make_outline_paths(regions, frame.prediction.field, len(self._class_names)),
        }

    def _save_images(self, review: Review, name: str) -> None:
        indices = review.list_reviewed_frames(max_stretch_frame_count=MAX_STRETCH_FRAME_COUNT)
        is_still = review.source.kind is MediaKind.STILL
        if is_still and review.source.is_finished and not indices:
            mask = encode_frame_mask(review.get_frame(0), self._class_names)
            write_bytes(self._directory / "unreviewed" / f"{name}.png", mask)
        for index in indices:
            frame, filename = (
                review.get_frame(index),
                f"{name}.png" if is_still else f"{name}/{FRAME_FILENAME.format(index)}",
            )
            image_path = self._directory / "images" / filename
            write_image(image_path, self._study.images.render_frame(review.source, index).rgb)
            write_bytes(self._directory / "masks" / filename, encode_frame_mask(frame, self._class_names))
            self._add_image(image_path, frame.size, self._make_annotations(review.source, frame))

    def _make_annotations(self, source: SourceRecord, frame: ReviewedFrame) -> Iterator[dict[str, Any]]:
        for each in frame.kept_regions:
            track_id = self._track_ids.setdefault((source.id, each.track), len(self._track_ids) + 1)
            tolerance = max(0.5, POLYGON_TOLERANCE * each.area**0.5)
            record = create_region_annotation(each.region, each.box[:2], frame.size, None, each.class_index, tolerance)
            yield record | {"track": each.track, "track_id": track_id, "attributes": {"track_id": track_id}}


def _describe_problem(source: SourceRecord) -> str:
    if source.status is SourceStatus.FAILED:
        return source.message
    causes = [f"{source.message}; what could be read was analysed"] if source.status is SourceStatus.PARTIAL else []
    causes += [] if source.is_finished else [f"its analysis has not finished (status: {source.status})"]
    return "; ".join(causes + ["its file was not found"] * source.is_missing)


def _make_safe_path(name: str) -> str:
    """Return `name` as a relative path that every file system accepts."""
    parts = (re.sub(r'[\x00-\x1f\\<>:"|?*]', "_", part).strip(". ") for part in name.split("/"))
    return "/".join(part.encode()[:200].decode(errors="ignore") for part in parts if part) or "file"
