"""Finding a source's file, also after it has moved, and reading any of its frames."""

import os
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Self

from endolens.core.errors import FileError
from endolens.core.files import compute_fingerprint
from endolens.core.names import get_absolute_path
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.sources import MediaKind, open_clip, read_still
from endolens.workspace.predictions import PredictionTables
from endolens.workspace.store import SourceRecord, Workspace

MAX_SEARCHED_ENTRY_COUNT = 100_000
CACHED_FRAME_COUNT = 12
MAX_FORWARD_FRAME_COUNT = 25
"""Up to this many frames are decoded in sequence instead of seeking."""


class MissingFileError(FileError):
    """A source's file is not at its recorded path, or its content has changed."""


def format_paths(workspace: Workspace, path: Path) -> list[str]:
    """Return `SourceRecord.paths` for `path`. The relative one stays valid if both are moved together."""
    path = get_absolute_path(path)
    is_same_drive = path.anchor == workspace.directory.anchor
    return [*([Path(os.path.relpath(path, workspace.directory)).as_posix()] if is_same_drive else []), str(path)]


def is_source_file(source: SourceRecord, path: Path) -> bool:
    """Return whether `path` has the content of `source`. Results of version 0.1.0 recorded only its size and name."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size == source.size:
            if source.fingerprint:
                return compute_fingerprint(path) == source.fingerprint
            return path.as_posix().endswith(f"/{source.name}") or path.as_posix() == source.name
    return False


def find_recorded_path(workspace: Workspace, source: SourceRecord) -> Path | None:
    """Return the first of `source.paths` that still has its content, or None."""
    return next((path for each in source.paths if is_source_file(source, path := workspace.directory / each)), None)


def search_files(workspace: Workspace, sources: Sequence[SourceRecord], roots: Sequence[Path] = ()) -> dict[int, Path]:
    """Return the new path of each of the moved `sources` that is found, by id.

    The search covers `roots`, the parent of each source's former directory, and the parent of the workspace.
    """
    pending, found = defaultdict(list), dict[int, Path]()
    for source in sources:
        pending[source.size].append(source)
    former_roots = (Path(source.paths[-1]).parent.parent for source in sources if source.paths)
    existing_roots = (next(filter(Path.is_dir, (each, *each.parents)), each) for each in former_roots)
    all_roots = dict.fromkeys(chain(roots, existing_roots, [workspace.directory.parent]))
    for path, size in _walk_sizes(root for root in all_roots if root != root.parent):
        if len(found) == len(sources):
            break
        for source in pending.get(size, ()):
            is_candidate = source.id not in found and is_source_file(source, path)
            if is_candidate and (source.fingerprint or path.stat().st_mtime_ns == source.modified_ns):
                found[source.id] = path
    return found


def _walk_sizes(roots: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    """Yield the files below each root, breadth first, up to MAX_SEARCHED_ENTRY_COUNT entries for each."""
    visited = set()
    for root in roots:
        directories, entry_count = [root], 0
        for directory in directories:
            if directory in visited or entry_count > MAX_SEARCHED_ENTRY_COUNT:
                continue
            visited.add(directory)
            with suppress(OSError), os.scandir(directory) as entries:
                for entry in (each for each in entries if not each.name.startswith(".")):
                    entry_count += 1
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(Path(entry))
                    elif entry.is_file():
                        yield Path(entry), entry.stat().st_size


def record_path(workspace: Workspace, source: SourceRecord, path: Path | None) -> None:
    """Store that the file of `source` is at `path`, or is missing if that is None."""
    paths = format_paths(workspace, path) if path else source.paths
    if (paths, path is None) != (source.paths, source.is_missing):
        fingerprint = source.fingerprint or (compute_fingerprint(path) if path else "")
        workspace.update_source(source.id, paths=paths, is_missing=path is None, fingerprint=fingerprint)


def locate_file(workspace: Workspace, source: SourceRecord) -> Path:
    """Return the path of `source`'s file. One that is not known to be missing is searched for if it has moved.

    Raises:
        MissingFileError: If it is not found.
    """
    path = find_recorded_path(workspace, source)
    if not (path or source.is_missing):
        path = search_files(workspace, [source]).get(source.id)
    record_path(workspace, source, path)
    if path:
        return path
    advice = "give its new directory to `endolens serve`, or drop it on the page"
    raise MissingFileError(source.name, f"the file was moved, modified or deleted; {advice}")


def compute_frame_checksum(buffer: ImageBuffer) -> int:
    """Return a CRC-32 of a sparse grid of the frame's pixels."""
    return zlib.crc32(buffer.subsample(16).tobytes())


class SourceReader:
    """Reads the frames of `source` in any order, without redaction. Ascending order is fastest. Not thread-safe."""

    def __init__(self, workspace: Workspace, source: SourceRecord) -> None:
        self._workspace, self._source = workspace, source
        self._predictions = PredictionTables(workspace, source)
        self._frames: Generator[ImageBuffer, None, None] | None = None
        self._next_index = 0
        self._cache = OrderedDict[int, ImageBuffer]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the decoder. The next read opens it again."""
        if self._frames:
            self._frames.close()
        self._frames = None

    def read_frame(self, index: int) -> ImageBuffer:
        """Return the frame with `index`, exactly as the analysis saw it. Raises FileError."""
        if index in self._cache:
            return self._cache[index]
        if self._source.kind is MediaKind.STILL:
            return self._cache.setdefault(index, RgbBuffer(read_still(self._locate_file())))
        if self._frames is None or not 0 <= index - self._next_index <= MAX_FORWARD_FRAME_COUNT:
            is_stepping_back = index + 1 in self._cache
            self.close()
            self._next_index = max(0, index + 1 - CACHED_FRAME_COUNT) if is_stepping_back else index
            self._frames = self._decode_frames(self._locate_file(), self._next_index)
        for buffer in islice(self._frames, index + 1 - self._next_index):
            self._cache[self._next_index] = buffer
            self._next_index += 1
            if len(self._cache) > CACHED_FRAME_COUNT:
                self._cache.popitem(last=False)
        if index not in self._cache:
            self.close()
            raise FileError(self._source.name, f"frame {index} cannot be decoded")
        return self._cache[index]

    def _locate_file(self) -> Path:
        return locate_file(self._workspace, self._workspace.get_source(self._source.id))

    def _decode_frames(self, path: Path, start_index: int) -> Generator[ImageBuffer, None, None]:
        """Timestamps can be absent or repeat, so a seek counts only if it yields the frame that was analysed."""
        from endolens.media.video.reader import VideoReader

        expected = self._predictions.get_frame(start_index)
        with open_clip(path) as clip:
            if start_index and expected.time_s is not None and isinstance(clip, VideoReader):
                buffers = clip.read_buffers_from(expected.time_s)
                if (first := next(buffers, None)) and expected.checksum in (None, compute_frame_checksum(first)):
                    yield from chain([first], buffers)
                    return
        with open_clip(path) as clip:
            yield from (frame.buffer for frame in islice(clip, start_index, None))
