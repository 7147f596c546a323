"""Estimating the motion between frames, with DIS optical flow on a small grid over the field of view."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Pixels
from endolens.media.motion import Motion, warp_by_flow
from endolens.media.resizing import resize_image

GRID_SIZE = 64
MIN_TISSUE_LEVEL = 20
WINDOW = (9, 9)
"""The neighbourhood, in cells, of the high-pass filter and of the local similarity."""
TEXTURE_GAIN = 6
NOISE_ENERGY, FAINT_TEXTURE_ENERGY = 0.002, 0.02
"""Added to the texture's energy in the similarities and in `local_match`, so that two flat areas match."""
COLOR_TOLERANCE = 0.35
"""The change of a log color channel, beyond the whole frame's, at which `local_match` is 0."""
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + 8)
_thread_state = threading.local()


@dataclass(frozen=True, eq=False)
class MotionFrame:
    """What `estimate_motion` needs of one frame."""

    pixels: Pixels
    """GRID_SIZE by GRID_SIZE, RGB or luma, covering `field`."""
    field: Box

    @classmethod
    def from_crop(cls, crop: Pixels, field: Box) -> Self:
        """Reduce `crop`, the (h, w, 3) RGB uint8 content of `field` at any size, such as `Result.network_input`."""
        doubled = resize_image(crop, 2 * GRID_SIZE, 2 * GRID_SIZE)
        return cls(resize_image(doubled, GRID_SIZE, GRID_SIZE), field)

    @cached_property
    def luma(self) -> Pixels:
        """(GRID_SIZE, GRID_SIZE) uint8."""
        return np.asarray(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY) if self.pixels.ndim == 3 else self.pixels)

    @cached_property
    def log_pixels(self) -> FloatMap:
        """The logarithm of `pixels`."""
        return np.asarray(cv2.LUT(self.pixels, _LOG_LEVELS), np.float32)

    @cached_property
    def texture(self) -> FloatMap:
        """The high-pass log luma in (-1, 1), which exposure does not change. It is 0 on the static black corners."""
        is_tissue = cv2.erode((self.luma > MIN_TISSUE_LEVEL).astype(np.float32), np.ones((3, 3), np.uint8))
        log_luma = cv2.LUT(self.luma, _LOG_LEVELS)
        local_mean = cv2.blur(log_luma * is_tissue, WINDOW) / (cv2.blur(is_tissue, WINDOW) + 1e-6)
        return np.asarray(np.tanh(TEXTURE_GAIN * (log_luma - local_mean) * is_tissue), np.float32)


def estimate_motion(previous: MotionFrame, current: MotionFrame) -> Motion:
    """Return the motion from `previous` to `current`. Their fields of view may differ. Thread-safe."""
    flow = _get_flow_estimator().calc(current.luma, previous.luma, None) / np.float32(GRID_SIZE)  # type: ignore[call-overload]
    warped, warped_color = warp_by_flow([previous.texture, previous.log_pixels], flow)
    error, energy = (warped - current.texture) ** 2, warped**2 + current.texture**2
    local_error, local_energy = cv2.blur(error, WINDOW), cv2.blur(energy, WINDOW)
    color_change = current.log_pixels - warped_color
    color_errors = cv2.split(cv2.blur((color_change - color_change.mean()) ** 2, (3, 3)))
    mismatch = np.maximum(
        local_error / (local_energy + FAINT_TEXTURE_ENERGY), np.maximum.reduce(color_errors) / COLOR_TOLERANCE**2
    )
    return Motion(
        flow=flow,
        local_similarity=np.asarray(1 - local_error / (local_energy + NOISE_ENERGY), np.float32),
        similarity=1 - float(error.mean() / (energy.mean() + NOISE_ENERGY)),
        local_match=np.asarray(1 - mismatch, np.float32),
        previous_field=previous.field,
        field=current.field,
    )


class MotionLink:
    """Passes one frame's `MotionFrame` to the next, so that frames on different threads can estimate their motion.

    Use it as a context manager: on exit it unblocks the next frame, even if `set_crop` was not reached.
    """

    def __init__(self, previous: "MotionLink | None") -> None:
        self._previous = previous._current if previous else None
        self._current: Future[MotionFrame | None] = Future()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._current.done():
            self._current.set_result(None)

    def set_crop(self, crop: Pixels, field: Box) -> None:
        """Publish this frame. The arguments are those of `MotionFrame.from_crop`."""
        self._current.set_result(MotionFrame.from_crop(crop, field))

    def wait_for_motion(self) -> Motion | None:
        """Return the motion from the previous frame once that is published, or None if either frame has no crop."""
        current = self._current.result()
        previous = self._previous.result() if current and self._previous else None
        return estimate_motion(previous, current) if previous and current else None


def generate_motion_links() -> Iterator[MotionLink]:
    """Yield a link for each frame of a video, without end."""
    link = None
    while True:
        yield (link := MotionLink(link))


def _get_flow_estimator() -> cv2.DISOpticalFlow:
    """An estimator has mutable buffers, so each thread has its own."""
    if not hasattr(_thread_state, "estimator"):
        _thread_state.estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_ULTRAFAST)
        _thread_state.estimator.setFinestScale(0)
        _thread_state.estimator.setGradientDescentIterations(8)
    estimator: cv2.DISOpticalFlow = _thread_state.estimator
    return estimator
