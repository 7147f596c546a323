"""The lock and the overwrite policy of every command that writes an output directory.

A file is replaced or deleted only if its content is what the same command wrote. While `open_output_directory` is
active, every file that this process writes below the directory through `endolens.core.files` is checked and recorded.
"""

import logging
import os
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from endolens.core.errors import UsageError
from endolens.core.files import PARTIAL_PREFIX, compute_sha256, install_write_hook
from endolens.core.manifest import Manifest, is_contained

LOCK_FILE = ".endolens-lock"
BACKUP_DIRECTORY = ".endolens-backup"
WORKSPACE_FILENAME, UPLOAD_DIRECTORY = "workspace.sqlite", "uploads"


@contextmanager
def lock_output(output: Path, lock_path: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold the exclusive lock on `output`, or raise UsageError. The OS releases it if the process is killed."""
    created_directories = list(takewhile(lambda directory: not directory.exists(), lock_path.parents))
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, thread_local=False)
    try:
        lock.acquire(blocking=blocking)
    except Timeout as error:
        raise UsageError(
            f"{output} is in use by another endolens process. Wait for it to exit, or choose another output."
        ) from error
    try:
        yield
    finally:
        # On Unix, filelock rejects a lock on an unlinked inode. On Windows, this fails and `release` deletes the file.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
        _remove_empty_directories(created_directories)


@contextmanager
def open_output_directory(
    path: Path, command: str, *, resume: bool | None = None, overwrite: bool = False
) -> Iterator["OutputDirectory"]:
    """Lock `path` for one run of `command`. `resume` is None for a command that has no --resume option."""
    if resume and overwrite:
        raise UsageError("Give --resume or --overwrite, not both.")
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file. Give a directory to -o.")
    _refuse_workspace(path)
    output = OutputDirectory(path, command, resume=resume, overwrite=overwrite)
    with lock_output(path, path / LOCK_FILE), install_write_hook(path, output.record_write):
        output.manifest.load_entries()
        yield output


def _refuse_workspace(path: Path) -> None:
    """Raise UsageError if `path` is a workspace, or lies among its dropped files."""
    real_path = path.resolve()
    upload_parents = (each.parent for each in (real_path, *real_path.parents) if each.name == UPLOAD_DIRECTORY)
    for directory in (real_path, *upload_parents):
        if (directory / WORKSPACE_FILENAME).exists():
            raise UsageError(f"{directory} is a review workspace, which no other command changes. Choose another -o.")


class OutputDirectory:
    """A `name` is the POSIX path of a file, relative to `path`."""

    def __init__(self, path: Path, command: str, *, resume: bool | None = None, overwrite: bool = False) -> None:
        self.path, self.command, self.resume, self.overwrite = path, command, resume, overwrite
        self.manifest = Manifest(path, command)
        self._backup_directory = path / BACKUP_DIRECTORY / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    @property
    def has_manifest(self) -> bool:
        """False for a new directory, for one from version 0.1, and for a copy without the hidden files."""
        return bool(self.manifest.list_shards())

    def adopt_files(self, names: Iterable[str]) -> None:
        """Declare files that an earlier run wrote without a checksum. They are backed up instead of deleted."""
        self.manifest.add_entries((name, None) for name in names if is_contained(name) and (self.path / name).is_file())

    def list_files(self) -> list[str]:
        """Return the names of the existing files that this command has written, whether modified since or not."""
        return sorted(name for name in self.manifest.names if os.path.lexists(self.path / name))

    def check_files(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Raise UsageError unless this run may write `names` and, with `overwrite`, delete the earlier run's files."""
        earlier_names = self.list_files()
        if earlier_names and not (self.resume or self.overwrite):
            raise self.make_earlier_run_error()
        affected_names = {*names, *(earlier_names if self.overwrite else ())}
        existing_names = sorted(name for name in affected_names if os.path.lexists(self.path / name))
        real_paths = {(self.path / name).resolve() for name in existing_names}
        for path in inputs if real_paths else ():
            if path.resolve() in real_paths:
                raise UsageError(f"{path} is an input, and this run would replace it. Choose another output directory.")
        for name in existing_names:
            self._require_replaceable(name)

    def prepare_files(
        self, names: Collection[str], inputs: Iterable[Path] = (), stale_names: Collection[str] = ()
    ) -> None:
        """Run `check_files`, then `remove_stale_files`."""
        self.check_files([*names, *stale_names], inputs)
        self.remove_stale_files(names, stale_names)

    def remove_stale_files(self, names: Iterable[str], stale_names: Collection[str] = ()) -> None:
        """After `check_files`, delete temporary files and `stale_names` or, with `overwrite`, the earlier run."""
        self.manifest.save_entries()
        self.remove_partial_files(names)
        self._delete_files(self.list_files() if self.overwrite else stale_names)
        if self.overwrite:
            self.manifest.clear_entries()

    def remove_unmodified(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are as this command wrote them."""
        self._delete_files([name for name in names if self._is_replaceable(name)])

    def remove_partial_files(self, names: Iterable[str] = ()) -> None:
        """Delete the temporary files of a killed process, in the directories of `names` and of the recorded files."""
        for directory in {"", *(name.rpartition("/")[0] for name in (*names, *self.manifest.names))}:
            for path in (self.path / directory).glob(f"{PARTIAL_PREFIX}*"):
                path.unlink()

    def record_write(self, partial: Path, path: Path, durable: bool) -> None:
        """The hook of `write_atomically`. It checks `path` again, since a user can edit a file during a long run."""
        name = path.absolute().relative_to(self.path.absolute()).as_posix()
        if os.path.lexists(path):
            self._require_replaceable(name)
            if self._is_adopted(name):
                self._back_up(name)
        self.manifest.add_entries([(name, compute_sha256(partial))])
        self.manifest.save_entries(durable=durable)

    def make_earlier_run_error(self) -> UsageError:
        """Return the error for a directory that holds an earlier run."""
        options = "--overwrite" if self.resume is None else "--resume or --overwrite"
        return UsageError(f"{self.path} holds an earlier run. Add {options}, or choose another output directory.")

    def _is_adopted(self, name: str) -> bool:
        return self.manifest.get_checksums(name) == {None}

    def _is_replaceable(self, name: str) -> bool:
        path, checksums = self.path / name, self.manifest.get_checksums(name)
        return bool(checksums) and path.is_file() and (self._is_adopted(name) or compute_sha256(path) in checksums)

    def _require_replaceable(self, name: str) -> None:
        if self._is_replaceable(name):
            return
        self.manifest.load_entries()  # a cluster worker may have written the file since the last load
        if not self._is_replaceable(name):
            if self.manifest.get_checksums(name):
                raise make_protected_file_error(self.path / name)
            raise make_protected_file_error(self.path / name, f"was not written by `endolens {self.command}`")

    def _delete_files(self, names: Collection[str]) -> None:
        for name in names:
            if self._is_adopted(name) and (self.path / name).exists():
                self._back_up(name)
            (self.path / name).unlink(missing_ok=True)
        for directory in {Path(name).parent for name in names}:
            _remove_empty_directories(self.path / parent for parent in (directory, *directory.parents)[:-1])

    def _back_up(self, name: str) -> None:
        if not self._backup_directory.exists():
            logging.getLogger(__name__).warning(
                "The earlier run recorded no checksums, so the files that this run replaces are moved to %s. "
                "Delete that directory if you edited none of them, and before you share the results.",
                self._backup_directory,
            )
        (backup_path := self._backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(backup_path)


def make_protected_file_error(path: Path, cause: str = "was modified after endolens wrote it") -> UsageError:
    """Return the error for a file that must not be replaced because of `cause`."""
    return UsageError(f"{path} {cause}, so it is not replaced or deleted. Move it, or choose another output directory.")


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    """Remove `directories` in order, up to the first that is not empty."""
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
