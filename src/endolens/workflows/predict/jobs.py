"""Expanding the user's paths into one job per input, each with unique output names."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from endolens.core.errors import FileError
from endolens.core.names import get_absolute_path, normalize_filename
from endolens.media.directories import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files
from endolens.media.sources import DICOM_SUFFIXES, MediaKind, detect_media_kind, is_sidecar
from endolens.results.records import InputResult

FRAME_FILENAME = "{:06}.png"
_MEDIA_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *DICOM_SUFFIXES}
_OUTPUT_DIRECTORIES = {"coco": "images"}
"""By `--save` choice. Any other choice is the name of its directory."""
_STILL_OUTPUT_SUFFIXES = {"masks": ".png", "overlays": ".jpg", "restored": ".png", "coco": ".png"}
_VIDEO_OUTPUT_SUFFIXES = {"masks": "", "overlays": ".mp4", "restored": ".mp4", "coco": "", "clips": ""}


@dataclass(frozen=True)
class InputJob:
    """One still or video of a batch."""

    path: Path
    kind: MediaKind
    source: str
    """Its name in the tables: the path relative to the input directory. Unique in a batch."""
    name: str = ""
    """The NAME in its output paths. Unique in a batch, also on a case-insensitive file system."""

    def get_output_paths(self, save_choices: Collection[str]) -> dict[str, str]:
        """Return each choice's path relative to the output directory. A video's images are in directories."""
        suffixes = _VIDEO_OUTPUT_SUFFIXES if self.kind is MediaKind.VIDEO else _STILL_OUTPUT_SUFFIXES
        choices = (choice for choice in suffixes if choice in save_choices)
        return {
            choice: f"{_OUTPUT_DIRECTORIES.get(choice, choice)}/{self.name}{suffixes[choice]}" for choice in choices
        }

    def read_file_signature(self) -> list[int]:
        """Return the input's size and modification time, or an empty list if it cannot be accessed."""
        try:
            status = self.path.stat()
        except OSError:
            return []
        return [status.st_size, status.st_mtime_ns]

    def make_failed_result(self, error: Exception) -> InputResult:
        """Return this input's result if processing it raises `error`."""
        if isinstance(error, FileError):
            cause = error.cause
        elif isinstance(error, OSError):
            cause = f"its results cannot be written ({error.strerror})"
        else:
            cause = f"it cannot be processed ({type(error).__name__}: {error})"
        return InputResult(source=self.source, kind=self.kind, error=cause)


def find_jobs(inputs: Sequence[Path], output_directory: Path, is_output: Callable[[Path], bool]) -> list[InputJob]:
    """Return a job for each file in `inputs`, and for each image or video in its directories.

    `output_directory` and files for which `is_output` is true are skipped. A warning names each skipped file that
    could be an image in an unsupported format.
    """
    jobs_by_path: dict[str, tuple[InputJob, Path]] = {}
    for input_path in inputs:
        if input_path.is_dir():
            paths = (path for path in walk_files(input_path, skip=[output_directory]) if not is_output(path))
            kinds = [(path, detect_media_kind(path)) for path in paths]
            for path in (path for path, kind in kinds if not kind and not is_sidecar(path)):
                logging.getLogger(__name__).warning("Skipped %s: no supported image or video was found in it.", path)
            jobs = [InputJob(path, kind, path.relative_to(input_path).as_posix()) for path, kind in kinds if kind]
        else:
            jobs = [InputJob(input_path, detect_media_kind(input_path) or MediaKind.STILL, input_path.name)]
        root = get_absolute_path(input_path if input_path.is_dir() else input_path.parent)
        for job in jobs:
            jobs_by_path.setdefault(os.fspath(root / job.source), (job, root))
    return assign_output_names(_make_sources_unique(list(jobs_by_path.values())))


def _make_sources_unique(entries: list[tuple[InputJob, Path]]) -> list[InputJob]:
    """If two (job, root) `entries` have the same source, prefix every source with the distinct part of its root."""
    if len({job.source for job, _ in entries}) == len(entries):
        return [job for job, _ in entries]
    depth = len(os.path.commonprefix([root.parts for _, root in entries]))  # noqa: RUF071 - of parts, not text
    return [replace(job, source=PurePosixPath(*root.parts[depth:], job.source).as_posix()) for job, root in entries]


def assign_output_names(jobs: list[InputJob]) -> list[InputJob]:
    """NAME drops the suffix unless that collides: a.jpg and a.png give masks/a.jpg.png and masks/a.png.png."""
    stems = [_remove_suffix(job.source) for job in jobs]
    counts = Counter(map(normalize_filename, stems))
    directories = {normalize_filename(str(parent)) for job in jobs for parent in PurePosixPath(job.source).parents}
    used_names, named_jobs = set(), []
    for job, stem in zip(jobs, stems, strict=True):
        key, copy_number = normalize_filename(stem), 1
        has_collision = counts[key] > 1 or (job.kind is MediaKind.VIDEO and key in directories)
        name = base_name = job.source if has_collision else stem
        while normalize_filename(name) in used_names:
            copy_number += 1
            name = f"{base_name}-{copy_number}"
        used_names.add(normalize_filename(name))
        named_jobs.append(replace(job, name=name))
    return named_jobs


def _remove_suffix(source: str) -> str:
    stem, suffix = os.path.splitext(source)  # noqa: PTH122 - `source` is text with forward slashes on every system
    return stem if suffix.lower() in _MEDIA_SUFFIXES else source
