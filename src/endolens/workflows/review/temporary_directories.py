"""The private temporary directories of a server, and the removal of those that a killed one left."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from endolens.core.errors import UsageError
from endolens.core.output_directory import lock_output

_PREFIX = "endolens-upload-"


class TemporaryDirectories:
    """A pool of directories. Each is locked while in use, so any server's unlocked ones can be deleted."""

    def __init__(self) -> None:
        self._root = Path(tempfile.gettempdir())
        self._idle_directories: list[Path] = []  # creating and removing one adds a quarter to a small image's time
        for directory in {path.with_suffix("") for path in self._root.glob(f"{_PREFIX}*")}:
            with suppress(UsageError, OSError), _lock_directory(directory):  # skips those in use, and other users'
                shutil.rmtree(directory)

    @contextmanager
    def acquire(self) -> Iterator[Path]:
        """Yield an empty directory, and empty it afterwards."""
        idle = self._idle_directories
        directory = idle.pop() if idle else self._root / f"{_PREFIX}{secrets.token_hex(8)}"
        with _lock_directory(directory, blocking=True):
            if not directory.is_dir():
                directory.mkdir(0o700)
            try:
                yield directory
            finally:
                for path in directory.iterdir():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                idle.append(directory)

    def close(self) -> None:
        """Delete the idle directories."""
        for directory in self._idle_directories:
            shutil.rmtree(directory, ignore_errors=True)


def _lock_directory(directory: Path, *, blocking: bool = False) -> AbstractContextManager[None]:
    return lock_output(directory, directory.with_suffix(".lock"), blocking=blocking)
