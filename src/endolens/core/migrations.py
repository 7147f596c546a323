"""The versioning of stored formats: model files, checkpoints, journals and summaries."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from endolens.core.errors import FileError

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def migrate(
    data: object, current_version: int, migrations: Mapping[int, Migration], path: str | os.PathLike[str]
) -> dict[str, Any]:
    """Convert a stored dictionary to the current version of its format.

    Args:
        data: The parsed content of the file, with the key `format_version`. Its top level is not modified.
        current_version: The version that this release writes.
        migrations: For each older version, the function that converts it to the next version.
        path: The file, for error messages.

    Returns:
        The content in `current_version`, without the key `format_version`.

    Raises:
        FileError: If the version is missing, unknown or newer than `current_version`, or a migration fails.
    """
    content = dict(data) if isinstance(data, Mapping) else {}
    version = content.pop("format_version", None)
    if isinstance(version, int) and version > current_version:
        raise FileError(path, f"its format_version {version} is from a newer release; upgrade endolens")
    if not isinstance(version, int) or version not in (current_version, *migrations):
        raise FileError(path, f"it is damaged or was not written by endolens (format_version is {version!r})")
    try:
        for source_version in range(version, current_version):
            content = migrations[source_version](content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise FileError(path, f"it is damaged: migration from format_version {version} raised {error!r}") from error
    return content
