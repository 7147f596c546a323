"""A queue between a stream and its decoder. It drops packets when the decoder lags, which bounds the latency."""

import threading
import time
from collections import deque
from collections.abc import Iterator

import av

MAX_KEYFRAME_LAG_S = 0.25
MAX_LAG_S = 10
"""The limit for streams that have no keyframes."""


class PacketBuffer:
    """An iterable that reads `packets` on its own thread, so that none accumulate in the socket's buffer."""

    def __init__(self, packets: Iterator[av.Packet]) -> None:
        self.arrival_time_s = 0.0
        """When the most recently yielded packet was received, by `time.monotonic`."""
        self._queue: deque[tuple[av.Packet, float]] = deque()
        self._condition = threading.Condition()
        self._is_closed = False
        self._error: Exception | None = None
        self._reader = threading.Thread(target=self._read_packets, args=(packets,), daemon=True)
        self._reader.start()

    def __iter__(self) -> Iterator[av.Packet]:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue or self._is_closed)
                if not self._queue:
                    break
                packet, self.arrival_time_s = self._queue.popleft()
            yield packet
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop and join the reader thread, after which the container may be closed."""
        self._is_closed = True
        self._reader.join()

    def _read_packets(self, packets: Iterator[av.Packet]) -> None:
        try:
            for packet in packets:
                if self._is_closed:
                    return
                self._enqueue_packet(packet, time.monotonic())
        except Exception as error:
            self._error = error
        finally:
            with self._condition:
                self._is_closed = True
                self._condition.notify()

    def _enqueue_packet(self, packet: av.Packet, now_s: float) -> None:
        with self._condition:
            lag_s = now_s - self._queue[0][1] if self._queue else 0
            if lag_s > (MAX_KEYFRAME_LAG_S if packet.is_keyframe else MAX_LAG_S):
                self._queue.clear()
            self._queue.append((packet, now_s))
            self._condition.notify()
