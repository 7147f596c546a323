"""The tables of a workspace's SQLite database, and its format version."""

import sqlite3
from pathlib import Path

from endolens.core.migrations import Migration, migrate

FORMAT_VERSION = 1
MIGRATIONS: dict[int, Migration] = {}
"""Each receives and returns `{"connection": connection}`, and runs inside one transaction."""

_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE sources (id INTEGER PRIMARY KEY, record TEXT NOT NULL);

CREATE TABLE predicted_frames (
    source_id INTEGER NOT NULL REFERENCES sources, frame INTEGER NOT NULL, time_s REAL, checksum INTEGER,
    field TEXT NOT NULL, in_body_box TEXT, is_blanked INTEGER NOT NULL, problem TEXT, uncertainty REAL, logits BLOB,
    PRIMARY KEY (source_id, frame)
);
CREATE INDEX frames_by_time ON predicted_frames (source_id, time_s, frame);
CREATE INDEX frames_by_uncertainty ON predicted_frames (uncertainty, source_id, frame) WHERE uncertainty IS NOT NULL;
CREATE TABLE predicted_findings (
    source_id INTEGER NOT NULL REFERENCES sources, frame INTEGER NOT NULL, track INTEGER, class_index INTEGER NOT NULL,
    confidence REAL NOT NULL, area_fraction REAL NOT NULL, x0 INTEGER, y0 INTEGER, x1 INTEGER, y1 INTEGER, mask BLOB
);
CREATE INDEX findings_by_frame ON predicted_findings (source_id, frame);
CREATE INDEX findings_by_track ON predicted_findings (source_id, track, frame, confidence, area_fraction);
CREATE TABLE predicted_tracks (
    source_id INTEGER NOT NULL REFERENCES sources, track INTEGER NOT NULL, start_frame INTEGER, end_frame INTEGER,
    start_s REAL, alarm_s REAL, end_s REAL, frames INTEGER, best_frame INTEGER, best_s REAL, confidence REAL,
    area_fraction REAL, class_index INTEGER, intervals TEXT NOT NULL,
    PRIMARY KEY (source_id, track)
) WITHOUT ROWID;
CREATE TABLE thumbnails (
    source_id INTEGER NOT NULL REFERENCES sources, frame INTEGER NOT NULL, jpeg BLOB NOT NULL,
    PRIMARY KEY (source_id, frame)
);

CREATE TABLE changes (
    id INTEGER PRIMARY KEY, time TEXT NOT NULL, reader TEXT NOT NULL, view TEXT NOT NULL,
    source_id INTEGER REFERENCES sources, action TEXT NOT NULL, description TEXT NOT NULL,
    request_id TEXT UNIQUE, track INTEGER
);
CREATE INDEX changes_by_source ON changes (source_id);
CREATE TABLE annotations (
    change_id INTEGER NOT NULL REFERENCES changes, source_id INTEGER NOT NULL REFERENCES sources, view TEXT NOT NULL,
    kind TEXT NOT NULL, key TEXT NOT NULL, is_current INTEGER NOT NULL, value TEXT NOT NULL
);
CREATE INDEX annotations_by_item ON annotations (source_id, view, kind, key, change_id);
CREATE INDEX annotations_by_change ON annotations (change_id)
"""


def upgrade_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Create the tables of an empty database, or migrate an older one. Call it inside a transaction.

    Raises:
        FileError: If the database at `path` is from a newer release or from another program.
    """
    if connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        migrate(
            {"format_version": read_version(connection), "connection": connection}, FORMAT_VERSION, MIGRATIONS, path
        )
    else:
        for statement in _SCHEMA.split(";"):  # `executescript` would commit the transaction
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def read_version(connection: sqlite3.Connection) -> int:
    """Return the database's format version, which is 0 for an empty file."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
