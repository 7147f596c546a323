"""The hidden file in an output directory that records a batch's settings, inputs and finished results.

It has one JSON object per line: a `plan` for each start or resume, and a `record` for each finished input.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import Field

from endolens.core.errors import FileError
from endolens.core.migrations import migrate
from endolens.core.validation import FrozenModel
from endolens.results.records import InputResult

JOURNAL_FILENAME = ".endolens-run.jsonl"
FORMAT_VERSION = 2


class BatchPlan(FrozenModel):
    """The settings and inputs of one start or resume."""

    settings: dict[str, Any]
    outputs: list[str]
    """The files and directories that this start may write."""
    locations: dict[str, str] = Field(default_factory=dict)
    """By source, the hash of the input's path. Empty in version 1."""
    invalidated: list[str] = Field(default_factory=list)
    """The sources whose earlier records are stale."""
    target: str = ""
    """The class name of version 1 records, which stored none."""
    version_1_report_id: str = ""
    """The key under which a browser stores the decisions made in the report of a version 1 run."""

    @property
    def is_version_1(self) -> bool:
        """Whether the plan was migrated from version 1."""
        return not self.locations


class FinishedInput(NamedTuple):
    """The fields of a record that a resume compares. `fingerprint` is empty in version 1."""

    file_signature: list[int]
    files: dict[str, str]
    fingerprint: str


class Journal:
    """Reads the journal of `output_directory`, if it has one, and appends to it."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / JOURNAL_FILENAME
        self.plan: BatchPlan | None = None
        """The latest plan."""
        self.outputs: set[str] = set()
        """The outputs of all plans."""
        self.finished: dict[str, FinishedInput] = {}
        """By source, the inputs that were processed without an error."""
        self.errors: dict[str, str] = {}
        """By source, the cause of its last failure."""
        self._first_sources: dict[str, str] = {}
        self._offsets, self._version_1_offsets = dict[str, int](), dict[str, int]()
        self._end_offset = 0
        if self.path.exists():
            with self._convert_parse_errors():
                for entry, length in self.read_entries():
                    self._index_entry(entry, length)

    def add_plan(self, plan: BatchPlan) -> None:
        """Append `plan`, after removing the incomplete last line that a killed process can leave."""
        with self.path.open("ab") as file:
            file.truncate(self._end_offset)
        self._append_entry({"plan": {"format_version": FORMAT_VERSION} | plan.model_dump()})

    def add_result(self, result: InputResult, fingerprint: str) -> None:
        """Append `result`, with the `fingerprint` of the input's content."""
        record = {"format_version": FORMAT_VERSION} | result.model_dump()
        self._append_entry({"record": record, "fingerprint": fingerprint})

    def read_results(self, sources: Iterable[str]) -> Iterator[InputResult]:
        """Yield the latest result of each source, with one in memory at a time."""
        with self.path.open("rb") as file:
            for source in sources:
                result = self._read_result(file, self._offsets[source])
                keys = self._get_decision_keys(file, result) if result.tracks else {}
                yield result.model_copy(update={"decision_keys": keys})

    def read_entries(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each complete line without migration, and its length in bytes."""
        with self.path.open("rb") as file:
            yield from ((json.loads(line), len(line)) for line in file if line.endswith(b"\n"))

    def _get_decision_keys(self, file: BinaryIO, result: InputResult) -> dict[str, str]:
        """A source is renamed when an input of the same name is added, so decisions use its first name."""
        assert self.plan is not None
        source = self._first_sources.get(self.plan.locations.get(result.source, ""), result.source)
        offset = self._version_1_offsets.get(source)
        has_version_1_results = offset is not None and self._read_result(file, offset).findings == result.findings
        return {"source": source, "report": self.plan.version_1_report_id if has_version_1_results else ""}

    def _read_result(self, file: BinaryIO, offset: int) -> InputResult:
        file.seek(offset)
        with self._convert_parse_errors():
            return InputResult.model_validate(self._migrate_record(json.loads(file.readline())["record"]))

    def _migrate_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Version 1 stored `format_version` in plans only."""
        migration = partial(_migrate_version_1_record, class_name=self.plan.target if self.plan else "")
        return migrate({"format_version": 1} | record, FORMAT_VERSION, {1: migration}, self.path)

    def _append_entry(self, entry: dict[str, Any]) -> None:
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        with self.path.open("ab") as file:
            file.write(line)
        self._index_entry(entry, len(line))

    @contextmanager
    def _convert_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FileError(self.path, "this journal is damaged; delete it to start over") from error

    def _index_entry(self, entry: dict[str, Any], length: int) -> None:
        if "plan" in entry:
            plan = migrate(entry["plan"], FORMAT_VERSION, {1: _migrate_version_1_plan}, self.path)
            self._index_plan(BatchPlan.model_validate(plan))
        else:
            self._index_record(self._migrate_record(entry["record"]), entry.get("fingerprint"))
        self._end_offset += length

    def _index_plan(self, plan: BatchPlan) -> None:
        previous_locations, self.plan = self.plan.locations if self.plan else {}, plan
        self.outputs.update(plan.outputs)
        for source in plan.invalidated:
            self.finished.pop(source, None)
        for source, location in plan.locations.items():
            moved_source = self._first_sources.get(previous_locations.get(source, ""), source)
            self._first_sources.setdefault(location, moved_source)

    def _index_record(self, record: dict[str, Any], fingerprint: str | None) -> None:
        source = record["source"]
        self._offsets[source] = self._end_offset
        if fingerprint is None:
            self._version_1_offsets[source] = self._end_offset
        if record["error"]:
            self.errors[source] = record["error"]
            self.finished.pop(source, None)
        else:
            self.finished[source] = FinishedInput(record["file_signature"], record["files"], fingerprint or "")


def _migrate_version_1_plan(plan: dict[str, Any]) -> dict[str, Any]:
    per_class_settings = {key: [plan["settings"][key]] for key in ("threshold", "min_confidence")}
    return plan | {"settings": plan["settings"] | per_class_settings | {"redact": False}}


def _migrate_version_1_record(record: dict[str, Any], class_name: str) -> dict[str, Any]:
    """Version 1 stored each finding as comma-separated text, each COCO image as JSON text, and no class."""
    record["findings"] = [[*(cell or None for cell in row.split(",")), class_name] for row in record.pop("rows")]
    images = map(json.loads, record.pop("coco"))
    record["coco_images"] = [dict(zip(("path", "size", "annotations"), image, strict=True)) for image in images]
    record["file_signature"], record["viewport"] = record.pop("stamp"), record.pop("player")
    record["tracks"] = [
        track | {"class_name": class_name, "intervals": [(track["start_s"], track["end_s"])]}
        for track in record["tracks"]
    ]
    record["procedure"] = {"duration_s": record["duration_s"]} if record["frames"] else None
    for thumbnail in filter(None, (owner["thumbnail"] for owner in (record, *record["tracks"]))):
        thumbnail["outlines"] = [thumbnail.pop("outline")]
    return record
