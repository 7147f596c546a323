"""Atomic file writes, checksums, and CSV output with formula escaping."""

import csv
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-"
_BLOCK_COUNT, _BLOCK_BYTES = 8, 16 * 1024

WriteHook = Callable[[Path, Path, bool], None]
"""Receives the complete temporary file, its destination and `durable`. It may raise to prevent the rename."""

_write_hooks: dict[Path, WriteHook] = {}


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 checksum of a file as hexadecimal text."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(path: Path) -> str:
    """Hash the size and evenly spaced blocks, so that the cost does not grow with the file. Empty if unreadable."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest = hashlib.sha256(str(size).encode())
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCK_COUNT + 1)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    except OSError:
        return ""
    return digest.hexdigest()[:32]


@contextmanager
def install_write_hook(directory: Path, hook: WriteHook) -> Iterator[None]:
    """Call `hook` before `write_atomically` renames a file below `directory`, on any thread of this process."""
    key = directory.absolute()
    _write_hooks[key] = hook
    try:
        yield
    finally:
        del _write_hooks[key]


@contextmanager
def write_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. It is renamed to `path` only if the block succeeds.

    `durable` flushes the data to the disk before the rename, so that the file also survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(8)}{path.suffix}")
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        if hook := next(filter(None, map(_write_hooks.get, path.absolute().parents)), None):
            hook(partial, path, durable)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Write `data` to `path` atomically, creating its directory."""
    with write_atomically(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="replace"))


@contextmanager
def open_csv_writer(path: Path, header: Sequence[str]) -> Iterator[Callable[[Sequence[object]], None]]:
    """Yield a function that adds one row to a CSV file. None is written as an empty cell."""
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda row: writer.writerow(map(_escape_formula, row))


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
