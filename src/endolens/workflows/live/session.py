"""The live loop, and its throughput and latency statistics."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from endolens.inference.predictor import Predictor
from endolens.inference.scenes import classify_scene
from endolens.inference.video.tracking import PERSISTENCE_S
from endolens.media.buffers import ImageBuffer
from endolens.media.video.capture import CapturedFrame
from endolens.results.result import Result
from endolens.workflows.live.frame_reader import ConnectionState, FrameReader
from endolens.workflows.live.recorder import LiveRecorder

WINDOW_S = 3
"""The length of the sliding window for the frame rate and the latency."""


@dataclass(frozen=True, eq=False)
class AnalysedFrame:
    capture: CapturedFrame
    result: Result
    delay_s: float
    """From the frame's arrival to its findings."""


class LiveSession:
    """Analyses the frames of `reader`. During `run`, other threads may read `latest` and call `get_status`."""

    def __init__(
        self,
        predictor: Predictor,
        reader: FrameReader,
        recorder: LiveRecorder | None = None,
        *,
        restore: bool = True,
        redact: bool = True,
        persistence_s: float = PERSISTENCE_S,
        smoothing: bool = True,
    ) -> None:
        self.predictor, self.reader, self.recorder = predictor.copy_with_redaction(redact), reader, recorder
        self.restore, self._persistence_s = restore and predictor.info.restores, persistence_s
        self._smoothing = smoothing
        self.latest: AnalysedFrame | None = None
        self.frame_count = self.track_count = self.blanked_frame_count = 0
        self._current_capture: CapturedFrame
        self._recent_latencies: deque[tuple[float, float]] = deque(maxlen=1000)

    def run(self, on_result: Callable[[], None] = lambda: None) -> None:
        """Analyse frames until the reader ends, and call `on_result` after each one."""
        self._warm_up()
        with ExitStack() as stack:
            if self.recorder:
                stack.callback(self.recorder.close)
            captures = stack.enter_context(closing(self.reader.read_frames()))
            frames = self._add_timestamps(captures)
            for result in self.predictor.stream(
                frames, restore=self.restore, persistence_s=self._persistence_s, smoothing=self._smoothing
            ):
                self._publish_result(self._current_capture, result)
                on_result()
                if self.recorder:
                    self.recorder.write_frame(result, self._current_capture.pixel_aspect)

    def get_status(self) -> dict[str, Any]:
        """Return the connection state, counters, frame rate and 95th-percentile latency, for `/api/health`."""
        now = time.monotonic()
        recent = [entry for entry in self._recent_latencies.copy() if entry[0] > now - WINDOW_S]
        is_running = len(recent) > 1 and self.reader.state is ConnectionState.LIVE
        delays = sorted(delay for _, delay in recent)
        return {
            "source": self.reader.source.name,
            "state": self.reader.state,
            "cause": self.reader.cause,
            "frames_per_s": round((len(recent) - 1) / (recent[-1][0] - recent[0][0]), 1) if is_running else None,
            "delay_ms": round(1000 * delays[len(delays) * 95 // 100], 1) if is_running else None,
            "received": self.reader.frame_count,
            "analysed": self.frame_count,
            "blanked_frame_count": self.blanked_frame_count,
            "tracks": self.track_count,
            "recording": self.recorder is not None,
        }

    def _add_timestamps(self, captures: Iterator[CapturedFrame]) -> Iterator[tuple[ImageBuffer, float]]:
        """The predictor yields a result before it reads on, so `_current_capture` matches the latest result."""
        start_time_s = None
        for capture in captures:
            self._current_capture, start_time_s = capture, start_time_s or capture.arrival_time_s
            yield capture.buffer, capture.arrival_time_s - start_time_s

    def _publish_result(self, capture: CapturedFrame, result: Result) -> None:
        now = time.monotonic()
        self._recent_latencies.append((now, now - capture.arrival_time_s))
        self.frame_count += 1
        self.blanked_frame_count += result.is_blanked
        self.track_count = max([self.track_count, *(finding.track or 0 for finding in result.findings)])
        self.latest = AnalysedFrame(capture, result, now - capture.arrival_time_s)

    def _warm_up(self) -> None:
        """Run the networks once before the first frame, because a runtime's first call is slow."""
        input_size = self.predictor.info.input_size
        network_input = np.zeros((input_size, input_size, 3), np.uint8)
        self.predictor.runtime.run(network_input, restore=self.restore, alone=True)
        if self.predictor.redact:
            classify_scene(network_input)
