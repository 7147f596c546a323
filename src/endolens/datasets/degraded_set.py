"""Detection of a dataset that `endolens degrade` did not finish."""

import json
from contextlib import suppress
from pathlib import Path

from endolens.core.errors import FileError

MANIFEST_FILENAME = "degradation.json"


def is_subdirectory(name: str) -> bool:
    """Whether `degrade` writes frames to a directory called `name`."""
    return name in ("images", "clean", "masks") or name.startswith("masks_")


def require_complete(path: Path) -> None:
    """Raise FileError if `path` is a degraded dataset, or part of one, that lacks frames which its manifest lists.

    `degrade` writes the manifest before any frame, and a frame's image after its mask and its clean target.
    """
    path = path.resolve()
    for root in (path, *(each.parent for each in (path, *path.parents) if is_subdirectory(each.name))):
        names = _read_frame_names(root / MANIFEST_FILENAME)
        if missing_count := sum(not (root / "images" / f"{name}.png").is_file() for name in names):
            cause = f"incomplete: {missing_count} of the {len(names)} frames in {MANIFEST_FILENAME} are missing"
            remedy = f"Run `endolens degrade` again with --overwrite, or move {MANIFEST_FILENAME} out to use the rest"
            raise FileError(root, f"this degraded dataset is {cause}. {remedy}")


def _read_frame_names(manifest_path: Path) -> list[str]:
    """Return no names if the file is absent, or is another program's file of that name."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(manifest_path.read_bytes()):
            case {"format": int(), "settings": dict(), "frames": dict(frames)}:
                return list(frames)
    return []
