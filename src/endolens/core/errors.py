"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import os
from collections.abc import Iterable


class EndolensError(Exception):
    """The base class. The message gives the cause and, if there is one, the fix."""


class UsageError(EndolensError, ValueError):
    """An argument or a setting is invalid."""


class FileError(EndolensError):
    """The file at `path` cannot be read or written, because of `cause`."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UsageError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match suggested."""
    choices = list(valid_names)
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, choices, n=1))
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
