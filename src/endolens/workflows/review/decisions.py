"""Importing decisions.csv, which the report of `predict` exports, or a reviewed tracks.csv."""

import csv
import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from endolens.core.errors import UsageError
from endolens.core.names import normalize_filename
from endolens.core.validation import FrozenModel, validate_model
from endolens.workspace.annotations import DEFAULT_READER, Author
from endolens.workspace.consensus import load_review
from endolens.workspace.editing.apply import apply_edit
from endolens.workspace.editing.edits import SetTrack
from endolens.workspace.review import Review
from endolens.workspace.store import SourceRecord, SourceStatus, Workspace

MAX_TIME_DIFFERENCE_S = 0.051
"""Allows for a spreadsheet that rounds to one decimal."""
_REQUIRED_COLUMNS = ("source", "track", "decision")
_logger = logging.getLogger(__name__)

_Row = tuple[int, dict[str, str]]
"""A line number, and the cells by column."""


class DecisionImport(FrozenModel):
    """The number of decisions that were stored, and the cause for each row that was not."""

    imported_count: int
    skipped: list[str]


def import_decisions(workspace: Workspace, author: Author, data: bytes) -> DecisionImport:
    """Store the decisions in the CSV file `data`, all in one transaction. No existing decision is replaced.

    A row applies only if its source, track number and times match a track.
    """
    return _import_rows(workspace, author, _read_rows(data))


class DecisionImporter:
    """Imports files for DEFAULT_READER and logs the result. A row is deferred until its source has been analysed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._deferred_rows = defaultdict[int, dict[Path, list[_Row]]](dict)
        """By source id and file. The workspace's transactions serialise the access."""

    def import_file(self, path: Path) -> None:
        """Import the rows of the CSV file at `path`, and defer those whose source is waiting for its analysis."""
        rows, ready_rows = list(_read_rows(path.read_bytes())), list[_Row]()
        with self._workspace.transaction():
            for row, sources in _match_sources(self._workspace, rows):
                if len(sources) == 1 and sources[0].status in (SourceStatus.QUEUED, SourceStatus.ANALYSING):
                    self._deferred_rows[sources[0].id].setdefault(path, []).append(row)
                else:
                    ready_rows.append(row)
            if deferred_count := len(rows) - len(ready_rows):
                _logger.info("%s: rows deferred until their analysis ends: %d.", path, deferred_count)
            if ready_rows or not rows:
                self._import_and_log(path, ready_rows)

    def import_deferred_rows(self, source_id: int) -> None:
        """Import the rows that were deferred for a source, if its analysis has ended."""
        with self._workspace.transaction():
            if self._workspace.get_source(source_id).status not in (SourceStatus.QUEUED, SourceStatus.ANALYSING):
                for path, rows in self._deferred_rows.pop(source_id, {}).items():
                    self._import_and_log(path, rows)

    def close(self) -> None:
        """Log a warning for each file that still has deferred rows."""
        for path in sorted({path for files in self._deferred_rows.values() for path in files}):
            _logger.warning("%s was not fully imported: the analysis did not finish. Give it as an INPUT again.", path)

    def _import_and_log(self, path: Path, rows: Iterable[_Row]) -> None:
        result = _import_rows(self._workspace, Author(DEFAULT_READER, DEFAULT_READER), rows)
        _logger.info("%s: decisions imported under the name %r: %d.", path, DEFAULT_READER, result.imported_count)
        for cause in result.skipped:
            _logger.warning("%s: %s", path, cause)


def _match_sources(workspace: Workspace, rows: Iterable[_Row]) -> Iterator[tuple[_Row, list[SourceRecord]]]:
    """Yield each row with the sources that have the name in its `source` column."""
    sources = defaultdict[str, list[SourceRecord]](list)
    for source in workspace.list_sources():
        sources[normalize_filename(source.name)].append(source)
    for row in rows:
        yield row, sources[normalize_filename(_unescape_formula(row[1]["source"]))]


def _import_rows(workspace: Workspace, author: Author, rows: Iterable[_Row]) -> DecisionImport:
    imported_count, skipped = 0, []
    with workspace.transaction():
        for (line_number, row), matches in _match_sources(workspace, rows):
            try:
                if len(matches) != 1 or not matches[0].is_editable:
                    raise UsageError(f"the workspace needs one analysed file named {row['source']!r}.")
                imported_count += _import_row(load_review(workspace, matches[0], author.view), author, row)
            except ValueError as error:
                skipped.append(f"line {line_number}: {error}")
    return DecisionImport(imported_count=imported_count, skipped=skipped)


def _import_row(review: Review, author: Author, row: dict[str, str]) -> bool:
    fields = {"track": row["track"], "decision": row["decision"].lower(), "revision": review.revision}
    edit = validate_model(SetTrack, fields | ({"note": _unescape_formula(row["note"])} if row.get("note") else {}))
    if (track := review.tracks.get(edit.track)) is None:
        raise UsageError(f"{review.source.name} has no track {edit.track}.")
    for name in ("start_s", "end_s"):
        time_s = getattr(track.row, name)
        if row.get(name) and abs(float(row[name].replace(",", ".")) - (time_s or 0)) > MAX_TIME_DIFFERENCE_S:
            raise UsageError(
                f"{name} is {row[name]}, but track {edit.track} has {time_s}: it is from another analysis."
            )
    if track.decision == edit.decision:
        return False
    if track.decision or (track.note and edit.note):
        raise UsageError(f"{author.view} has already reviewed track {edit.track} of {review.source.name}.")
    apply_edit(review.workspace, review.source, author, edit)
    return True


def _read_rows(data: bytes) -> Iterator[_Row]:
    """Yield the line number and the cells by column of each row that has a decision."""
    try:
        text = data.decode("utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            rows = ([cell.strip() for cell in row] for row in reader)
            headers = ([cell.lower() for cell in row] for row in rows)
            if header := next((names for names in headers if set(_REQUIRED_COLUMNS) <= set(names)), None):
                cells = (dict.fromkeys(header, "") | dict(zip(header, row, strict=False)) for row in rows)
                yield from ((reader.line_num, row) for row in cells if row["decision"])
                return
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"The decisions cannot be read ({error}). Save the file as CSV UTF-8.") from None
    raise UsageError(f"The decisions need a CSV file with the columns {', '.join(_REQUIRED_COLUMNS)}.")


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(tuple("=+-@")) else cell
