"""Resolution of the image paths in a COCO file."""

import os
from collections import defaultdict
from functools import cached_property
from itertools import product
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from endolens.core.names import normalize_filename
from endolens.media.directories import list_image_files


class ImageFinder:
    """Tools write paths relative to the JSON `file`, to images/ or to images/SUBSET/, or paths on their own server."""

    def __init__(self, file: Path, root: Path) -> None:
        directory, subset = file.parent.resolve(), file.stem.removeprefix("instances_")
        self._export_root = base = directory.parent if directory.name.lower() == "annotations" else directory
        self._bases = [directory, base / "images" / subset, base / subset, base / "images", base, root.resolve()]

    def find_image(self, file_name: str) -> Path | None:
        """Return the file that a record's `file_name` refers to, or None if there is not exactly one."""
        name = file_name.replace("\\", "/")
        for base, spelling in product(self._bases, (name, normalize("NFC", name), normalize("NFD", name))):
            if os.path.isfile(path := os.path.normpath(base / spelling)):  # noqa: PTH113 - accepts invalid names
                return Path(path)
        parts = normalize_filename(unquote(name)).split("/")
        # One path must be a suffix of the other, so that one patient's 001.jpg never matches another's.
        candidates = self._files_by_name[parts[-1]]
        matches = [path for other, path in candidates if other[-len(parts) :] == parts[-len(other) :]]
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _files_by_name(self) -> dict[str, list[tuple[list[str], Path]]]:
        index = defaultdict(list)
        for path in list_image_files(self._export_root):
            name = normalize_filename(path.relative_to(self._export_root).as_posix()).removeprefix("images/")
            index[name.rpartition("/")[2]].append((name.split("/"), path))
        return index
