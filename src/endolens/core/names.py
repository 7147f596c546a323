"""Comparing, shortening and listing the names of files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from endolens.core.errors import UsageError


def format_list(items: Iterable[object], max_count: int = 20) -> str:
    """Join the first `max_count` of `items` with commas, and state how many remain."""
    names = [str(item) for item in items]
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def normalize_filename(name: str) -> str:
    """Return a key for `name` that ignores case and Unicode normalisation, which differ between file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with a copy number before its suffix if it is in `used_names`."""
    (stem, suffix), copy_number = os.path.splitext(name), 1  # noqa: PTH122 - `name` is text, not a path
    while name in used_names:
        copy_number += 1
        name = f"{stem} ({copy_number}){suffix}"
    return name


def get_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path, without resolving symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def get_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest trailing part of each of `paths` that is unique. Raises UsageError for a repeated path."""
    if repeated := [path for path, count in Counter(Path(path).resolve() for path in paths).items() if count > 1]:
        raise UsageError(f"{repeated[0]} is given twice.")
    all_parts = [get_absolute_path(path).parts[1:] for path in paths]

    def get_name(parts: tuple[str, ...]) -> str:
        depths = range(1, len(parts) + 1)
        depth = next((n for n in depths if sum(other[-n:] == parts[-n:] for other in all_parts) == 1), len(parts))
        return "/".join(parts[-depth:])

    return [get_name(parts) for parts in all_parts]
