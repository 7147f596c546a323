"""Checks on the output directory of a batch that recorded no checksums, and the key of its report's decisions."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from endolens.core.output_directory import make_protected_file_error
from endolens.workflows.predict.journal import Journal

_ANNOTATION_KEYS = ("segmentation", "area", "bbox", "iscrowd", "score")


def read_report_id(report_path: Path) -> str:
    """Return the key of the decisions made in a version 1 report, or "" if the file has none."""
    match = report_path.is_file() and re.search(rb'"run": "([0-9a-f]{16})"', report_path.read_bytes())
    return match[1].decode() if match else ""


def require_unedited_tables(journal: Journal) -> None:
    """Raise UsageError if a table's entries are not those of the journal at the end of any start or resume."""
    for name, (read_table, list_entries) in _TABLES.items():
        if not (path := journal.path.parent / name).is_file():
            continue
        try:
            is_unedited = _hash_entries(read_table(path)) in _hash_each_start(journal, list_entries)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, csv.Error):
            is_unedited = False
        if not is_unedited:
            raise make_protected_file_error(path)


def _hash_entries(entries: Iterable[object]) -> int:
    """The hash of a multiset: it does not depend on the order, and those of its parts add up."""
    return sum(hash(json.dumps(entry)) for entry in entries)


def _hash_each_start(journal: Journal, list_entries: Callable[[dict[str, Any]], Iterable[object]]) -> Iterator[int]:
    hashes: dict[str, int] = {}
    for entry, _ in journal.read_entries():
        if record := entry.get("record"):
            hashes[record["source"]] = _hash_entries(list_entries(record))
        elif hashes:
            yield sum(hashes.values())
    yield sum(hashes.values())


def _read_csv_rows(path: Path) -> Iterator[object]:
    """Without the header and the source column, whose text is escaped."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        next(rows, None)
        yield from (row[1:] for row in rows)


def _read_coco_images(path: Path) -> Iterator[object]:
    coco, annotations = json.loads(path.read_bytes()), defaultdict(list)
    for annotation in coco["annotations"]:
        annotations[annotation["image_id"]].append(annotation)
    return (_describe_image(image["file_name"], annotations[image["id"]]) for image in coco["images"])


def _list_coco_images(record: dict[str, Any]) -> Iterator[object]:
    return (_describe_image(name, annotations) for name, _, annotations in map(json.loads, record["coco"]))


def _describe_image(name: str, annotations: list[dict[str, Any]]) -> object:
    return name, [[annotation.get(key) for key in _ANNOTATION_KEYS] for annotation in annotations]


def _list_finding_rows(record: dict[str, Any]) -> Iterator[object]:
    return (row.split(",") for row in record["rows"])


def _list_track_rows(record: dict[str, Any]) -> Iterator[object]:
    return ([str(value) for key, value in track.items() if key != "thumbnail"] for track in record["tracks"])


_TABLES = {
    "coco.json": (_read_coco_images, _list_coco_images),
    "findings.csv": (_read_csv_rows, _list_finding_rows),
    "tracks.csv": (_read_csv_rows, _list_track_rows),
}
