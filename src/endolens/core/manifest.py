"""The SHA-256 checksums of the files that one command has written to an output directory.

Each process appends to its own shard in `.endolens-manifest/`, because appends from several machines to one file are
not atomic on NFS. A line is the JSON array `[name, checksum]`, and is written before the file is renamed to `name`, so
a kill never leaves a file without its checksum. A null checksum marks a file from a run that recorded none.
"""

import json
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from endolens.core.names import normalize_filename

MANIFEST_DIRECTORY = ".endolens-manifest"
FORMAT_VERSION = 1

Entry = tuple[str, str | None]
"""A POSIX path relative to the output directory, and a checksum."""


class Manifest:
    """The checksums of `command` in `output_directory`. Thread-safe."""

    def __init__(self, output_directory: Path, command: str) -> None:
        self._directory = output_directory / MANIFEST_DIRECTORY
        self._shard_prefix = f"{command}.v{FORMAT_VERSION}."
        self._shard = self._directory / f"{self._shard_prefix}{secrets.token_hex(8)}.jsonl"
        self._mutex = threading.Lock()
        self._checksums: defaultdict[str, set[str | None]] = defaultdict(set)
        self._unsaved_entries: list[Entry] = []
        self.names: set[str] = set()

    def list_shards(self) -> list[Path]:
        """Return the shard files of this command."""
        return list(self._directory.glob(f"{self._shard_prefix}*.jsonl"))

    def load_entries(self) -> None:
        """Merge the entries of all shards. A line that a kill or a full disk truncated is ignored."""
        for shard in self.list_shards():
            with self._mutex, shard.open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError, RecursionError):
                        name, checksum = json.loads(line)
                        if is_contained(name):
                            self._index_entry(name, checksum)

    def get_checksums(self, name: str) -> set[str | None]:
        """Return the checksum of each version of the file that was written."""
        return self._checksums.get(normalize_filename(name), set())

    def add_entries(self, entries: Iterable[Entry]) -> None:
        """Add entries in memory. `save_entries` appends them to this process's shard."""
        with self._mutex:
            for entry in entries:
                self._index_entry(*entry)
                self._unsaved_entries.append(entry)

    def save_entries(self, *, durable: bool = False) -> None:
        """Append the unsaved entries to this process's shard. `durable` also flushes them to the disk."""
        with self._mutex:
            if not self._unsaved_entries:
                return
            self._directory.mkdir(exist_ok=True)
            with self._shard.open("ab") as file:
                # The newline comes first, so that a truncated line cannot corrupt the next one.
                file.write("".join(f"\n{json.dumps(entry)}" for entry in self._unsaved_entries).encode())
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self._unsaved_entries.clear()

    def clear_entries(self) -> None:
        """Delete all entries, in memory and on disk."""
        for shard in self.list_shards():
            shard.unlink()
        self._checksums.clear()
        self._unsaved_entries.clear()
        self.names.clear()

    def _index_entry(self, name: str, checksum: str | None) -> None:
        self._checksums[normalize_filename(name)].add(checksum)
        self.names.add(name)


def is_contained(name: str) -> bool:
    """Return whether the relative path `name` stays inside the directory that it is joined to."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts
