"""Live video: analyse the newest frame of a camera, stream or file, and optionally record the overlay."""

from endolens.workflows.live.frame_reader import FrameReader
from endolens.workflows.live.recorder import LiveRecorder
from endolens.workflows.live.session import LiveSession

__all__ = ["FrameReader", "LiveRecorder", "LiveSession"]
