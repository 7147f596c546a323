"""Streaming of a multipart request's files to disk."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import BinaryIO

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser

_USAGE = "Send multipart/form-data with the file in a field named `file`. Options go in the query string."


def check_size(byte_count: int, max_mb: int) -> None:
    """Raise HTTP 413 if `byte_count` exceeds `max_mb` megabytes."""
    if byte_count > max_mb * 10**6:
        advice = "Use `endolens predict`, or start the server with a higher --max-upload."
        raise HTTPException(413, f"The upload is over the limit of {max_mb} MB. {advice}")


async def stream_body(request: Request, max_mb: int, timeout_s: float) -> AsyncGenerator[bytes, None]:
    """Yield the chunks of the body. Raise HTTP 413 beyond `max_mb`, and 408 if no chunk arrives for `timeout_s`."""
    chunks, byte_count = request.stream(), 0
    try:
        while chunk := await asyncio.wait_for(anext(chunks), timeout_s):
            check_size(byte_count := byte_count + len(chunk), max_mb)
            yield chunk
    except TimeoutError:
        raise HTTPException(408, f"The upload stalled for {timeout_s:g} seconds.") from None


class UploadParser(MultiPartParser):
    """Starlette's parser, with each file written directly to its final path.

    `Request.form` would keep all files open, need a second copy of each, and report a video only after its body.
    """

    _file: BinaryIO | None = None

    async def save_files(self, directory: Path, max_count: int, on_file: Callable[[Path], None]) -> dict[Path, str]:
        """Save at most `max_count` files in `directory`, and return the client's file name for each path.

        `on_file` receives each path before its content is read, and may reject it by raising.
        """
        self._directory, self._max_count, self._on_file, self._is_complete = directory, max_count, on_file, False
        self._names: dict[Path, str] = {}
        self.max_files = self.max_fields = max_count + 1  # Starlette's error for these limits would be 400, not 413
        try:
            await (await self.parse()).close()
        except (KeyError, MultiPartException, FormParserError):  # KeyError: no Content-Type header
            raise HTTPException(400, f"The form is malformed. {_USAGE}") from None
        finally:
            self.on_part_end()
        if not self._is_complete or not self._names:
            raise HTTPException(400, f"The form is empty or truncated. {_USAGE}")
        return self._names

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        part = self._current_part
        if part.field_name != "file":
            raise HTTPException(400, _USAGE)
        if len(self._names) == self._max_count:
            raise HTTPException(413, f"Too many files: this request takes {self._max_count} at most.")
        name = (part.file and part.file.filename) or "upload"
        self._on_file(path := _make_unique_path(self._directory, name))
        self._file, self._names[path] = path.open("xb"), name

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        assert self._file
        self._file.write(memoryview(data)[start:end])

    def on_part_end(self) -> None:
        if self._file:
            self._file.close()

    def on_end(self) -> None:
        self._is_complete = True


def _make_unique_path(directory: Path, name: str) -> Path:
    """Return an unused path whose name is as close to `name` as all file systems allow. Outputs are named after it."""
    safe_name = Path(re.sub(r'[\x00-\x1f/\\<>:"|?*]', "_", name).strip(". ") or "upload")
    stem, suffix = safe_name.stem.encode()[:160].decode(errors="ignore"), safe_name.suffix[:12]
    path, copy_number = directory / f"{stem}{suffix}", 1
    while path.exists():
        copy_number += 1
        path = directory / f"{stem} ({copy_number}){suffix}"
    return path
