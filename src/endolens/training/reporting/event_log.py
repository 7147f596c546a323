"""TensorBoard scalars, written on the caller's thread so that a full disk is an ordinary OSError."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventLog:
    """Writes events to `file`, and flushes each."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = RecordWriter(file)

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Write a value for each tag."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.add_event(step=step, summary=Summary(value=values))

    def add_event(self, **fields: Any) -> None:
        """Write an `Event` with `fields`."""
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


@contextmanager
def open_event_log(path: Path, first_step: int) -> Iterator[EventLog]:
    """TensorBoard discards the events that earlier files in the directory hold from `first_step` on."""
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        log = EventLog(file)
        log.add_event(file_version="brain.Event:2")
        log.add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield log
