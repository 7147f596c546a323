"""Merging concurrent calls into batches."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

ItemType = TypeVar("ItemType")
OutputType = TypeVar("OutputType")


class _PendingCall(Generic[ItemType, OutputType]):
    """A queued item. `wakeup` is released once: when the call has a `worker_index`, an `output` or an `error`."""

    output: OutputType

    def __init__(self, item: ItemType) -> None:
        self.item, self.wakeup = item, threading.Lock()
        self.worker_index: int | None = None
        self.error: BaseException | None = None
        self.wakeup.acquire()


class DynamicBatcher(Generic[ItemType, OutputType]):
    """Dynamic batching with no timeout and no threads of its own.

    A caller that gets one of `worker_count` indices calls `process_batch(worker_index, items)` with its own item and
    those in the queue, up to `max_size`. Each waiting thread is woken once, since every wake-up contends for the GIL.
    """

    def __init__(
        self,
        process_batch: Callable[[int, Sequence[ItemType]], Sequence[OutputType]],
        max_size: int,
        worker_count: int = 1,
    ) -> None:
        self._process_batch, self._max_size = process_batch, max_size
        self._queue: deque[_PendingCall[ItemType, OutputType]] = deque()
        self._lock, self._idle_indices = threading.Lock(), list(range(worker_count))

    def __call__(self, item: ItemType) -> OutputType:
        """Return the output for `item`, or raise the exception of its batch."""
        call: _PendingCall[ItemType, OutputType] = _PendingCall(item)
        try:
            with self._lock:
                self._queue.append(call)
                self._assign_worker()
            call.wakeup.acquire()
        except BaseException:  # after a KeyboardInterrupt, this call must not keep a worker index
            with self._lock:
                if call in self._queue:
                    self._queue.remove(call)
            self._release_worker(call)
            raise
        if call.worker_index is not None:
            self._run_batch(call, call.worker_index)
        if call.error:
            raise call.error
        return call.output

    def _assign_worker(self) -> None:
        """Give an idle worker index to the oldest queued call. The caller holds the lock."""
        if self._idle_indices and self._queue:
            call = self._queue.popleft()
            call.worker_index = self._idle_indices.pop()
            call.wakeup.release()

    def _release_worker(self, call: _PendingCall[ItemType, OutputType]) -> None:
        with self._lock:
            if call.worker_index is not None:
                self._idle_indices.append(call.worker_index)
                self._assign_worker()

    def _run_batch(self, own_call: _PendingCall[ItemType, OutputType], worker_index: int) -> None:
        calls = [own_call]
        try:
            with self._lock:
                while self._queue and len(calls) < self._max_size:
                    calls.append(self._queue.popleft())
            outputs = self._process_batch(worker_index, [call.item for call in calls])
            for call, output in zip(calls, outputs, strict=True):
                call.output = output
        except BaseException as error:  # KeyboardInterrupt must also unblock the other callers
            for call in calls:
                call.error = error
        finally:
            self._release_worker(own_call)
            for call in calls[1:]:
                call.wakeup.release()
