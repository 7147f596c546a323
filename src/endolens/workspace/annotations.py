"""People's annotations and their history. A change only appends rows, so every earlier value is kept.

An item is identified by a kind and a key, within one source and one view. Its value is JSON, and null if it is unset:

| Kind | Key | Value |
|---|---|---|
| `track` | Track number | Any of `decision`, `note`, `class_index`, `threshold`, `is_added` and `span` |
| `segments` | Empty | By track number, its `[predicted track, start frame, end frame]` ranges after merges and splits |
| `outlines` | Frame index | A list of `track`, `class_index`, `box`, `area_fraction` and base64 `mask` |
| `target_free` | Empty; `added` or `cleared` in CONSENSUS | Sorted, inclusive `[start frame, end frame]` ranges |
| `mark` | The mark's name | `time_s` |
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from endolens.core.errors import EndolensError
from endolens.workspace.store import NotFoundError, Workspace

DEFAULT_READER = "reader"
CONSENSUS = "consensus"
"""The view that combines all readers. Its own items settle their differences."""

ItemKey = tuple[str, str]
Items = dict[ItemKey, Any]


class ConflictError(EndolensError):
    """An edit was refused, because it would overwrite a change that its author has not seen."""


class Author(NamedTuple):
    """The reader who makes a change, and the view that receives it: the reader's name, or CONSENSUS."""

    reader: str
    view: str


class ChangeRecord(NamedTuple):
    """One entry of the history."""

    id: int
    time: str
    reader: str
    view: str
    source_id: int | None
    action: str
    description: str


def load_items(workspace: Workspace, source_id: int, view: str | None = None) -> dict[str, Items]:
    """Return the items that are set in `view`, or in every view, by view. The earliest view comes first."""
    sql = "SELECT view, kind, key, value FROM annotations WHERE source_id = ? AND view = coalesce(?, view) "
    items: defaultdict[str, Items] = defaultdict(dict)
    for name, kind, key, value in workspace.execute(f"{sql} AND is_current AND value != 'null'", source_id, view):
        items[name][kind, key] = json.loads(value)
    rows = workspace.execute("SELECT view FROM changes WHERE source_id = ? GROUP BY view ORDER BY min(id)", source_id)
    return {name: items[name] for (name,) in rows if name in items}


def get_revision(workspace: Workspace, source_id: int) -> int:
    """Return the id of the latest change to a source, or 0."""
    return int(workspace.execute("SELECT coalesce(max(id), 0) FROM changes WHERE source_id = ?", source_id)[0][0])


def list_readers(workspace: Workspace) -> list[str]:
    """Return the names of the readers who have made a change, the earliest first."""
    return [row[0] for row in workspace.execute("SELECT reader FROM changes GROUP BY reader ORDER BY min(id)")]


def list_changes(
    workspace: Workspace, source_id: int | None = None, view: str | None = None, limit: int = -1
) -> list[ChangeRecord]:
    """Return up to `limit` changes, the newest first. `source_id` and `view` filter them unless they are None."""
    condition = "(? IS NULL OR source_id = ?) AND view = coalesce(?, view)"
    sql = f"SELECT {', '.join(ChangeRecord._fields)} FROM changes WHERE {condition} ORDER BY id DESC LIMIT ?"
    return list(map(ChangeRecord._make, workspace.execute(sql, source_id, source_id, view, limit)))


def log_change(workspace: Workspace, author: Author, source_id: int | None, action: str, description: str) -> int:
    """Add an entry to the history, and return its id."""
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    with workspace.transaction():
        workspace.insert_rows("changes", [(None, time, *author, source_id, action, description, None, None)])
        return int(workspace.execute("SELECT last_insert_rowid()")[0][0])


def write_items(
    workspace: Workspace,
    author: Author,
    source_id: int,
    items: Mapping[ItemKey, Any],
    revision: int,
    action: str,
    description: str,
) -> int | None:
    """Store `items` as one change, and return its id, or None if they have these values already.

    Raises:
        ConflictError: If one of them was given another value after `revision`.
    """
    with workspace.transaction():
        rows = []
        for key, value in items.items():
            change_id, stored_value = _read_item(workspace, source_id, author.view, key)
            if (text := json.dumps(value, sort_keys=True)) != stored_value:
                if change_id > revision:
                    raise _make_conflict_error(workspace, change_id)
                rows.append((source_id, author.view, *key, 1, text))
        if not rows:
            return None
        change_id = log_change(workspace, author, source_id, action, description)
        sql = "UPDATE annotations SET is_current = 0 WHERE (source_id, view, kind, key, is_current) = (?, ?, ?, ?, ?)"
        for row in rows:
            workspace.execute(sql, *row[:-1])
        workspace.insert_rows("annotations", ((change_id, *row) for row in rows))
        return change_id


def get_previous_items(workspace: Workspace, source_id: int, view: str, change_id: int) -> Items:
    """Return the values that the change `change_id` replaced.

    Raises:
        NotFoundError: If that change is not an edit of this source in `view`.
        ConflictError: If one of its items has another value by now.
    """
    sql = "SELECT kind, key, value FROM annotations WHERE change_id = ? AND source_id = ? AND view = ?"
    if not (rows := workspace.execute(sql, change_id, source_id, view)):
        raise NotFoundError(f"Change {change_id} is not an edit of this source by {view}.")
    items = {}
    for kind, key, value in rows:
        latest_id, latest_value = _read_item(workspace, source_id, view, (kind, key))
        if latest_value != value:
            raise _make_conflict_error(workspace, latest_id)
        items[kind, key] = json.loads(_read_item(workspace, source_id, view, (kind, key), change_id)[1])
    return items


def _read_item(
    workspace: Workspace, source_id: int, view: str, key: ItemKey, before_id: int = 2**62
) -> tuple[int, str]:
    """Return the last change to an item before `before_id`, and the JSON text that it stored."""
    rows = workspace.execute(
        "SELECT change_id, value FROM annotations WHERE (source_id, view, kind, key) = (?, ?, ?, ?) AND change_id < ? "
        "ORDER BY change_id DESC LIMIT 1",
        *(source_id, view, *key, before_id),
    )
    return rows[0] if rows else (0, "null")


def _make_conflict_error(workspace: Workspace, change_id: int) -> ConflictError:
    ((reader, description),) = workspace.execute("SELECT reader, description FROM changes WHERE id = ?", change_id)
    return ConflictError(f"Not saved: {reader} has changed this in another tab or on another device ({description}).")
