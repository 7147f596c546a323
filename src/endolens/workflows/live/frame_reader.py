"""A background thread that keeps the newest frame of a source, and reconnects when the connection is lost."""

import enum
import logging
import threading
import time
from collections.abc import Generator
from contextlib import closing

from endolens.core.errors import EndolensError
from endolens.media.video.capture import CapturedFrame, CaptureSource, SourceLostError

logger = logging.getLogger(__name__)
RETRY_INTERVAL_S = 0.5
GRACE_PERIOD_S = 10
"""The extra time for a connection attempt that started before the connect timeout."""


class ConnectionState(enum.StrEnum):
    CONNECTING = "connecting"
    LIVE = "live"
    LOST = "lost"
    ENDED = "ended"


class FrameReader:
    """Reads `source` until `stop_event` is set. With `loop`, a source that ends is opened again.

    `connect_timeout_s` applies to the first frame. After that frame, the reader reconnects without limit.
    """

    def __init__(
        self, source: CaptureSource, stop_event: threading.Event, *, connect_timeout_s: float = 10, loop: bool = False
    ) -> None:
        self.source, self._stop_event, self._connect_timeout_s, self._loop = source, stop_event, connect_timeout_s, loop
        self.state, self.cause = ConnectionState.CONNECTING, ""
        self.frame_count = 0
        self._newest_frame: CapturedFrame | None = None
        self._condition = threading.Condition()
        self._error: Exception | None = None

    def read_frames(self) -> Generator[CapturedFrame, None, None]:
        """Yield the newest frame at each iteration, until the source ends or `stop_event` is set."""
        thread = threading.Thread(target=self._read_with_retries, daemon=True)
        thread.start()
        deadline = time.monotonic() + self._connect_timeout_s + GRACE_PERIOD_S
        try:
            while not self._stop_event.is_set():
                with self._condition:
                    self._condition.wait_for(lambda: self._newest_frame, timeout=0.1)
                    capture, self._newest_frame = self._newest_frame, None
                if capture:
                    yield capture
                elif not thread.is_alive() and not self._newest_frame:
                    break
                elif not self.frame_count and time.monotonic() > deadline:
                    raise EndolensError(f"{self.source.name} sent no frame. Check the source, or raise --wait.")
        finally:
            self._stop_event.set()
            thread.join(timeout=1)  # it may be blocked in a network read
            self.state = ConnectionState.ENDED
        if self._error:
            raise self._error

    def _read_with_retries(self) -> None:
        deadline = time.monotonic() + self._connect_timeout_s
        try:
            while not self._stop_event.is_set():
                try:
                    self._read_connection()
                    if not self._loop:
                        return
                except SourceLostError as error:
                    if not self.frame_count and time.monotonic() >= deadline:
                        raise EndolensError(f"Cannot open {self.source.name}: {error}. Check the source.") from None
                    self._handle_disconnection(str(error))
                    self._stop_event.wait(RETRY_INTERVAL_S)
        except Exception as error:
            self._error = error

    def _read_connection(self) -> None:
        with closing(self.source.connect()) as captures:
            for capture in captures:
                if self._stop_event.is_set():
                    return
                if self.state is not ConnectionState.LIVE:
                    logger.info(f"{'Reconnected' if self.frame_count else 'Connected'} to {self.source.name}.")
                    self.state, self.cause = ConnectionState.LIVE, ""
                with self._condition:
                    self._newest_frame = capture
                    self.frame_count += 1
                    self._condition.notify()

    def _handle_disconnection(self, cause: str) -> None:
        if self.state is ConnectionState.LIVE:
            logger.info(f"Lost {self.source.name}: {cause}. Reconnecting.")
            self.state = ConnectionState.LOST
        elif not self.cause:
            logger.info(f"Waiting for {self.source.name}: {cause}.")
        self.cause = self.cause or cause
