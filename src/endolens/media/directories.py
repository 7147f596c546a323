"""Listing the media files in a directory tree."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".avif"}
    | {".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".ppm", ".pgm", ".pbm", ".pnm"}
)
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".jxl", ".psd", ".exr", ".tga", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".m2v", ".ts", ".mts", ".m2ts", ".vob", ".wmv"}
    | {".asf", ".flv", ".mxf", ".dv", ".mjpg", ".mjpeg", ".h264", ".h265", ".hevc", ".ogv", ".3gp", ".y4m"}
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", "System Volume Information")


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that orders "frame2" before "frame10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def walk_files(root: Path, skip: Collection[Path] = ()) -> Iterator[Path]:
    """Yield each file under `root` in natural order, except in hidden, system or `skip` directories."""
    visited = {path.resolve() for path in skip} | {root.resolve()}

    def walk_directory(directory: Path) -> Iterator[Path]:
        for entry in sorted(os.scandir(directory), key=lambda entry: get_natural_sort_key(entry.name)):
            path = directory / entry.name
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if not entry.is_dir():
                yield path
            elif (resolved_path := path.resolve()) not in visited:  # symbolic links can form a cycle
                visited.add(resolved_path)
                yield from walk_directory(path)

    return walk_directory(root)


def list_image_files(directory: Path, skip: Collection[Path] = ()) -> list[Path]:
    """Return the files of `walk_files(directory, skip)` that have an image suffix."""
    return [path for path in walk_files(directory, skip) if path.suffix.lower() in IMAGE_SUFFIXES]
