"""Recording of a live session's overlay frames."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path

import av

from endolens.core.errors import FileError, UsageError
from endolens.core.output_directory import lock_output
from endolens.media.buffers import ImageBuffer
from endolens.media.video.writer import defragment_video, open_fragmented_writer
from endolens.results.result import Result

NOMINAL_FRAME_RATE = Fraction(30)
"""Sets only the spacing of key frames and the last frame's length: each frame is stored with its own timestamp."""


class LiveRecorder:
    """Writes a fragmented MP4 to `path`, which stays playable after a crash. `path` must not be the file `source`."""

    def __init__(self, path: Path, *, overwrite: bool = False, source: str = "") -> None:
        if path.suffix.lower() != ".mp4" or path.is_dir():
            raise UsageError(f"--record must name an MP4 file that ends in .mp4, got {path}.")
        if path.exists() and os.path.exists(source) and path.samefile(source):  # noqa: PTH110 - it may be a URL
            raise UsageError(f"{path} is the source. Record to another file.")
        with ExitStack() as stack:
            try:  # creating the lock file also shows now that the directory is writable
                stack.enter_context(lock_output(path, path.with_name(f".{path.name}.endolens-lock")))
            except OSError as error:
                raise FileError(path, f"it cannot be written ({error.strerror}); choose another directory") from error
            if path.exists() and not overwrite:
                raise UsageError(f"{path} exists. Add --overwrite, or choose another name.")
            self._lock = stack.pop_all()
        self.path, self.frame_count = path, 0
        self._writer = ExitStack()
        self._write: Callable[[ImageBuffer, float], None] | None = None

    def write_frame(self, result: Result, pixel_aspect: Fraction) -> None:
        """Append the overlay of `result`. Raise FileError if that fails; the earlier frames stay playable."""
        assert result.time_s is not None
        if self._write is None:
            self._write = self._writer.enter_context(
                open_fragmented_writer(self.path, NOMINAL_FRAME_RATE, pixel_aspect)
            )
        with self._writer:  # an error closes the writer, which discards its incomplete fragment
            self._write(result.overlay_buffer, result.time_s)
            self._writer = self._writer.pop_all()
        self.frame_count += 1

    def close(self) -> None:
        """Finish the file, rewrite it as an unfragmented MP4 and release its lock."""
        with self._lock:
            self._writer.close()
            if self.frame_count:
                with suppress(OSError, av.FFmpegError):  # without space for a copy, the fragmented file stays
                    defragment_video(self.path)
