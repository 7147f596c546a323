"""The model's frames, findings and tracks of one source. No edit changes them."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from endolens.core.arrays import Box
from endolens.inference.video.tracking import MAX_GAP_S
from endolens.workspace.frame_ranges import merge_ranges
from endolens.workspace.store import SourceRecord, Workspace

_TABLES = ("predicted_frames", "predicted_findings", "predicted_tracks", "thumbnails")


class PredictedFrame(NamedTuple):
    """One analysed frame."""

    frame: int
    time_s: float | None
    checksum: int | None
    """From `compute_frame_checksum`, to verify a seek."""
    field: Box
    in_body_box: Box | None = None
    """As in `Result`. None if the analysis did not classify the frame."""
    is_blanked: bool = False
    problem: str | None = None
    uncertainty: float | None = None
    """From 0 to 1 for a candidate of the queue, and otherwise None."""
    logits: bytes | None = None
    """From `pack_logits`, if the frame has findings."""


class PredictedFinding(NamedTuple):
    """One finding. In a still, each has its own `track`."""

    frame: int
    track: int | None
    class_index: int
    confidence: float
    area_fraction: float
    box: Box
    mask: bytes | None
    """From `pack_mask`. None for an imported finding that has no outline yet."""


class TrackRow(NamedTuple):
    """The columns of tracks.csv. Times are None in a still."""

    track: int
    start_frame: int
    end_frame: int
    start_s: float | None
    alarm_s: float | None
    end_s: float | None
    frames: int
    best_frame: int
    best_s: float | None
    confidence: float | None
    area_fraction: float | None
    class_index: int
    intervals: list[list[int]]
    """From `find_intervals`: the inclusive frame range of each period in view."""


def find_intervals(ranges: Iterable[Sequence[int]], frame_rate: float) -> list[list[int]]:
    """Return the inclusive frame `ranges` of a track, joined across the dropouts that the tracker bridges."""
    return merge_ranges(ranges, math.ceil(MAX_GAP_S * frame_rate))


class PredictionTables:
    """Reads and writes the predictions of `source`."""

    def __init__(self, workspace: Workspace, source: SourceRecord) -> None:
        self._workspace, self._source = workspace, source

    def _select(self, columns: str, table: str, clause: str = "", *parameters: object) -> list[tuple]:
        sql = f"SELECT {columns} FROM {table} WHERE source_id = ? {clause}"
        return self._workspace.execute(sql, self._source.id, *parameters)

    def delete_all(self) -> None:
        """Delete the rows of an analysis that did not finish."""
        for table in _TABLES:
            self._workspace.execute(f"DELETE FROM {table} WHERE source_id = ?", self._source.id)

    def add_frames(self, frames: Iterable[PredictedFrame]) -> None:
        """Store `frames`."""
        rows = ((self._source.id, *each[:3], *map(json.dumps, each[3:5]), *each[5:]) for each in frames)
        self._workspace.insert_rows("predicted_frames", rows)

    def add_findings(self, findings: Iterable[PredictedFinding]) -> None:
        """Store `findings`."""
        rows = ((self._source.id, *each[:5], *each.box, each.mask) for each in findings)
        self._workspace.insert_rows("predicted_findings", rows)

    def delete_findings(self, frames: Iterable[int]) -> None:
        """Delete the findings of `frames`."""
        sql = "DELETE FROM predicted_findings WHERE source_id = ? AND frame = ?"
        for frame in frames:
            self._workspace.execute(sql, self._source.id, frame)

    def add_tracks(self, tracks: Iterable[TrackRow]) -> None:
        """Store `tracks`."""
        self._workspace.insert_rows(
            "predicted_tracks", ((self._source.id, *track[:-1], json.dumps(track.intervals)) for track in tracks)
        )

    def add_thumbnails(self, thumbnails: dict[int, bytes]) -> None:
        """Store redacted JPEG `thumbnails` by frame."""
        self._workspace.insert_rows("thumbnails", ((self._source.id, *item) for item in thumbnails.items()))

    def get_thumbnail(self, frame: int) -> bytes | None:
        """Return the stored thumbnail of `frame`, if any."""
        return next((row[0] for row in self._select("jpeg", "thumbnails", "AND frame = ?", frame)), None)

    def get_frame(self, frame: int) -> PredictedFrame:
        """Return `frame`. If an import has not reached it yet, its time is estimated from the frame rate."""
        for row in self._select(", ".join(PredictedFrame._fields), "predicted_frames", "AND frame = ?", frame):
            field, in_body_box = (box and Box(*box) for box in map(json.loads, row[3:5]))
            return PredictedFrame(row[0], row[1], row[2], field, in_body_box, bool(row[5]), *row[6:])
        time_s = round(frame / self._source.frame_rate, 4) if self._source.duration_s else None
        return PredictedFrame(frame, time_s, None, Box.from_size(self._source.width or 1, self._source.height or 1))

    def find_frame(self, time_s: float) -> int:
        """Return the index of the frame that is displayed at `time_s`."""
        rows = self._select("frame", "predicted_frames", "AND time_s <= ? ORDER BY time_s DESC LIMIT 1", time_s + 1e-4)
        return rows[0][0] if rows else 0

    def list_findings(self, frame: int) -> list[PredictedFinding]:
        """Return the findings of `frame`, in the order in which they were added."""
        columns = "frame, track, class_index, confidence, area_fraction, x0, y0, x1, y1, mask"
        rows = self._select(columns, "predicted_findings", "AND frame = ? ORDER BY rowid", frame)
        return [PredictedFinding._make((*row[:5], Box(*row[5:9]), row[9])) for row in rows]

    def list_finding_frames(self) -> list[int]:
        """Return the indices of the frames that have findings, in ascending order."""
        return [row[0] for row in self._select("DISTINCT frame", "predicted_findings", "ORDER BY frame")]

    def list_track_findings(self, track: int, start_frame: int, end_frame: int) -> list[tuple[int, float, float]]:
        """Return the frame, confidence and area fraction of the findings of `track` in an inclusive range."""
        clause = "AND track = ? AND frame BETWEEN ? AND ? ORDER BY frame"
        columns = "frame, confidence, area_fraction"
        return self._select(columns, "predicted_findings", clause, track, start_frame, end_frame)

    def list_tracks(self) -> list[TrackRow]:
        """Return the tracks by number."""
        rows = self._select(", ".join(TrackRow._fields), "predicted_tracks", "ORDER BY track")
        return [TrackRow._make((*row[:-1], json.loads(row[-1]))) for row in rows]
