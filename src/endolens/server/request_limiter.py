"""The limits on concurrent requests, and the lifetime of one request: admission, upload, job, response, cleanup."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from endolens.core.errors import FileError, UsageError
from endolens.core.validation import FrozenModel
from endolens.media.directories import VIDEO_SUFFIXES
from endolens.server.uploads import UploadParser, check_size, stream_body
from endolens.workflows.review.temporary_directories import TemporaryDirectories
from endolens.workspace.store import StorageError


class RequestLimits(FrozenModel):
    """The limits of `serve`. The field names are the keys of `limits` in `/api/health`."""

    upload_mb: int = 2000
    requests: int = 8
    """Concurrent requests: uploading, waiting for a core or running."""
    videos: int = 2
    """Concurrent requests with a video, so that long jobs cannot starve requests for images."""
    files: int = 1000
    stall_s: float = 60


class RequestCancelled(BaseException):
    """The client has disconnected. Not an Exception, which a batch would record as one failed input."""


class RequestLimiter:
    """The resources that all requests share. `core_count` images are analysed at once."""

    def __init__(self, limits: RequestLimits, core_count: int) -> None:
        self.limits, self.active_count = limits, 0
        self.core_slots, self.video_slots = threading.Semaphore(core_count), threading.Semaphore(limits.videos)
        self.executor, self.directories = ThreadPoolExecutor(limits.requests), TemporaryDirectories()

    @contextmanager
    def admit_request(self) -> Iterator[Path]:
        """Yield a private, empty directory, or raise HTTP 503. Call it on the event loop only."""
        if self.active_count >= self.limits.requests:
            raise _make_busy_error(f"{self.limits.requests} requests", retry_s=1)
        self.active_count += 1
        try:
            with self.directories.acquire() as directory:
                yield directory
        finally:
            self.active_count -= 1

    def close(self) -> None:
        """Wait for the running jobs, and delete the upload directories."""
        self.executor.shutdown()
        self.directories.close()


def _make_busy_error(limit: str, retry_s: int) -> HTTPException:
    detail = f"The server is busy: it takes {limit} at once. Try again."
    return HTTPException(503, detail, {"Retry-After": f"{retry_s}"})


@dataclass
class RequestContext:
    """The state of one request, for its worker thread."""

    limiter: RequestLimiter
    directory: Path
    exit_stack: ExitStack
    send_chunk: Callable[[bytes], None]
    """Sends part of the response body, and blocks while the client is behind."""
    uploads: dict[Path, str] = field(default_factory=dict)
    """The client's file name for each saved file, in upload order."""
    is_cancelled: bool = False
    _has_video_slot: bool = False

    def reserve_video_slot(self) -> None:
        """Count this request against `limits.videos` until it ends, or raise HTTP 503."""
        if not self._has_video_slot:
            if not self.limiter.video_slots.acquire(blocking=False):
                raise _make_busy_error(f"{self.limiter.limits.videos} videos", retry_s=5)
            self.exit_stack.callback(self.limiter.video_slots.release)
            self._has_video_slot = True

    def raise_if_cancelled(self) -> None:
        """Raise RequestCancelled if the client has disconnected."""
        if self.is_cancelled:
            raise RequestCancelled

    def strip_directory(self, text: str) -> str:
        """Return `text` without the server-side directory of the uploads."""
        return text.replace(f"{self.directory}{os.sep}", "")


class StreamingJobResponse(Response):
    """Reads the upload itself, so that one `with` block covers the request from admission to the last byte.

    `job` runs in a worker thread, and returns the body, or the rest of it after its calls of `send_chunk`.
    """

    def __init__(
        self, limiter: RequestLimiter, job: Callable[[RequestContext], bytes], headers: dict[str, str], max_files: int
    ) -> None:
        super().__init__()
        self._limiter, self._job, self._max_files, self._has_started = limiter, job, max_files, False
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, limits, loop = Request(scope, receive), self._limiter.limits, asyncio.get_running_loop()
        check_size(int(request.headers.get("content-length", 0)), limits.upload_mb)

        def send_chunk(chunk: bytes) -> None:
            context.raise_if_cancelled()
            coroutine = asyncio.wait_for(self._send_body(send, chunk, more_body=True), limits.stall_s)
            try:
                asyncio.run_coroutine_threadsafe(coroutine, loop).result()
            except TimeoutError:
                context.is_cancelled = True
                raise RequestCancelled from None

        with suppress(RequestCancelled, ClientDisconnect):
            with self._limiter.admit_request() as directory, ExitStack() as exit_stack:
                context = RequestContext(self._limiter, directory, exit_stack, send_chunk)
                body = await self._run_job(context, request)
            await self._send_body(send, body, more_body=False)

    async def _run_job(self, context: RequestContext, request: Request) -> bytes:
        def check_video_limit(path: Path) -> None:
            if path.suffix.lower() in VIDEO_SUFFIXES:
                context.reserve_video_slot()

        async def wait_for_disconnect() -> None:
            await request.receive()  # after the body, the only message is http.disconnect
            context.is_cancelled = True

        limits = self._limiter.limits
        parser = UploadParser(request.headers, stream_body(request, limits.upload_mb, limits.stall_s))
        try:
            context.uploads = await parser.save_files(context.directory, self._max_files, check_video_limit)
            context.exit_stack.callback(asyncio.create_task(wait_for_disconnect()).cancel)
            return await asyncio.get_running_loop().run_in_executor(self._limiter.executor, self._job, context)
        except StorageError:
            raise
        except FileError as error:
            first_name = next(iter(context.uploads.values()))
            raise HTTPException(422, f"{first_name}: {context.strip_directory(error.cause)}") from None
        except UsageError as error:
            raise HTTPException(400, context.strip_directory(str(error))) from None
        except OSError as error:
            raise HTTPException(507, f"The server cannot store its working files ({error.strerror}).") from None

    async def _send_body(self, send: Send, body: bytes, *, more_body: bool) -> None:
        if not self._has_started:
            self._has_started = True
            length = [] if more_body else [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers + length})
        await send({"type": "http.response.body", "body": body, "more_body": more_body})
