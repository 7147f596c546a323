"""The connection to a workspace's database, with its settings and its list of sources."""

import enum
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.core.output_directory import WORKSPACE_FILENAME
from endolens.core.validation import FrozenModel
from endolens.media.sources import MediaKind
from endolens.workspace.schema import FORMAT_VERSION, read_version, upgrade_schema

BUSY_TIMEOUT_S = 30


class StorageError(FileError):
    """The database cannot be read or written. The transaction was rolled back."""


class NotFoundError(EndolensError):
    """A source, frame, track or change does not exist."""


class SourceStatus(enum.StrEnum):
    """The state of a source's analysis."""

    QUEUED = "queued"
    ANALYSING = "analysing"
    OUTLINING = "outlining"
    """Its findings were imported from `predict`, which stores boxes only."""
    DONE = "done"
    PARTIAL = "partial"
    FAILED = "failed"


class SourceRecord(FrozenModel):
    """One still or video of a workspace. A still has one frame."""

    id: int = 0
    name: str
    kind: MediaKind
    paths: list[str] = Field(default_factory=list)
    """Where the file was last seen: relative to the workspace, and absolute."""
    size: int = 0
    fingerprint: str = ""
    """From `compute_fingerprint`. Empty until the file of a result of version 0.1.0 has been found."""
    modified_ns: int = 0
    """The modification time that an imported result recorded."""
    status: SourceStatus = SourceStatus.QUEUED
    message: str = ""
    """The cause, if `status` is FAILED or PARTIAL."""
    is_missing: bool = False
    is_removed: bool = False
    width: int = 0
    height: int = 0
    pixel_aspect: float = 1
    frame_rate: float = 25
    frame_count: int = 0
    """The number of frames analysed so far."""
    expected_frame_count: int = 0
    blanked_frame_count: int = 0
    duration_s: float = 0
    poor_stretches: list[tuple[float, float, str]] = Field(default_factory=list)
    procedure: dict[str, float | None] = Field(default_factory=dict)
    """A video's row of procedures.csv, as `predict` computes it."""
    model: str = ""
    """The model and the operating point of the predictions, as text."""
    imported_masks: str = ""
    """The mask file, or the directory of masks, in the imported results."""
    smoothing_stride: int = 0
    """The frame stride of imported results that were smoothed, and otherwise 0."""

    @property
    def is_finished(self) -> bool:
        """Whether every readable frame has its predictions."""
        return self.status in (SourceStatus.DONE, SourceStatus.PARTIAL)

    @property
    def is_editable(self) -> bool:
        """Whether the predicted tracks are final, so that annotations can refer to them."""
        return self.is_finished or self.status is SourceStatus.OUTLINING

    def check_frame(self, frame: int) -> None:
        """Raise NotFoundError unless `frame` has been analysed."""
        if not 0 <= frame < self.frame_count:
            raise NotFoundError(f"{self.name} has no frame {frame}: its frame_count is {self.frame_count}.")


def is_workspace(directory: Path) -> bool:
    """Return whether `directory` holds a workspace."""
    return (directory / WORKSPACE_FILENAME).is_file()


class Workspace:
    """The store in `directory`. It is thread-safe, and other processes may open it at the same time.

    Args:
        directory: An existing directory.
        class_names: The classes of the model that will add predictions. If given, a missing store is created.
    """

    def __init__(self, directory: Path, class_names: Sequence[str] | None = None) -> None:
        self.directory, self._path, self._mutex = directory.resolve(), directory / WORKSPACE_FILENAME, threading.RLock()
        if class_names is None and not is_workspace(directory):
            raise FileError(directory, f"it is not a workspace: it has no {WORKSPACE_FILENAME}")
        with self._lock_connection():
            self._connection = sqlite3.connect(
                self._path, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
        try:
            self.class_names = self._initialize(class_names)
        except BaseException:
            self._connection.close()
            raise

    def _initialize(self, class_names: Sequence[str] | None) -> tuple[str, ...]:
        for pragma in ("synchronous = FULL", "fullfsync = ON", "foreign_keys = ON"):
            self.execute(f"PRAGMA {pragma}")
        if read_version(self._connection) != FORMAT_VERSION:
            with self.transaction():
                upgrade_schema(self._connection, self._path)
        self.execute("PRAGMA journal_mode = WAL")
        if (stored_names := self.get_setting("class_names")) is None and class_names:
            self.set_setting("class_names", stored_names := list(class_names))
        if class_names is not None and stored_names != list(class_names):
            raise UsageError(
                f"The workspace {self.directory} has the classes {stored_names}, but the model has "
                f"{list(class_names)}. Choose another --model or another --workspace."
            )
        return tuple(stored_names or ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._connection.close()

    @contextmanager
    def _lock_connection(self) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
                raise
            except sqlite3.DatabaseError as error:
                raise StorageError(self._path, str(error)) from error

    @contextmanager
    def transaction(self, *, is_read_only: bool = False) -> Iterator[None]:
        """Make the block atomic and isolated. Its writes are flushed to the disk before the outermost block exits."""
        with self._lock_connection():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN" if is_read_only else "BEGIN IMMEDIATE")
            try:
                yield
                self._connection.commit()
            except BaseException:
                self._connection.rollback()
                raise

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement, and return its rows as tuples."""
        with self._lock_connection():
            return self._connection.execute(sql, parameters).fetchall()

    def insert_rows(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        """Add `rows`, each with a value for every column of `table`. A row with the same primary key is replaced."""
        if rows := list(rows):
            with self.transaction():
                placeholders = ", ".join("?" * len(rows[0]))
                self._connection.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({placeholders})", rows)

    def get_setting(self, name: str) -> Any:
        """Return the value of the setting `name`, or None."""
        rows = self.execute("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_setting(self, name: str, value: object) -> None:
        """Store `value` as JSON under `name`."""
        self.insert_rows("settings", [(name, json.dumps(value))])

    def list_sources(self, *, include_removed: bool = False) -> list[SourceRecord]:
        """Return the sources in the order in which they were added."""
        sources = (_parse_source(*row) for row in self.execute("SELECT id, record FROM sources ORDER BY id"))
        return [source for source in sources if include_removed or not source.is_removed]

    def get_source(self, source_id: int) -> SourceRecord:
        """Return the source with `source_id`, even if it is removed. Raises NotFoundError."""
        if rows := self.execute("SELECT id, record FROM sources WHERE id = ?", source_id):
            return _parse_source(*rows[0])
        raise NotFoundError(f"There is no source with id {source_id}.")

    def add_source(self, source: SourceRecord) -> SourceRecord:
        """Store `source`, and return it with its `id`."""
        with self.transaction():
            self.execute("INSERT INTO sources (record) VALUES (?)", _format_source(source))
            return source.model_copy(update={"id": self.execute("SELECT last_insert_rowid()")[0][0]})

    def update_source(self, source_id: int, **changes: object) -> SourceRecord:
        """Set the fields `changes` of a source, and return it."""
        with self.transaction():
            source = self.get_source(source_id).model_copy(update=changes)
            self.execute("UPDATE sources SET record = ? WHERE id = ?", _format_source(source), source_id)
            return source


def _parse_source(source_id: int, text: str) -> SourceRecord:
    return SourceRecord(id=source_id, **json.loads(text))


def _format_source(source: SourceRecord) -> str:
    return json.dumps(source.model_dump(exclude={"id"}))
