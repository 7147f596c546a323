"""Smoothing a video's restoration. Only a coarse gain is carried between frames, so no detail can leave a trail."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import FloatMap
from endolens.media.motion import Motion
from endolens.results.result import Result

GRID_SIZE = 16
DECAY = 0.75
"""Of the gain's EMA, per analysed frame, at a similarity of 1."""
MIN_SIMILARITY = 0.55
"""Below it the history is dropped, as at a cut: a few unrelated frames pass `Motion.is_cut`."""
BLACK_LEVEL = 8
"""Added to the denominator of a gain."""
MARGIN_FRACTION, MARGIN_LEVELS = 0.1, 0.3
"""The residual's mean is held while the EMA stays within this fraction of its value, plus these grey levels."""
MAX_CHANGE_RATIO = 1.5
"""The limit on the change of the restored frame's mean, as a multiple of the change of the input's."""
MAX_LAG_LEVELS, CATCH_UP_RATE = 2, 0.25
"""Each frame also removes this fraction of the lag beyond MAX_LAG_LEVELS that the limit causes."""


class RestorationHistory(NamedTuple):
    """The state of the restoration after one frame."""

    gain: FloatMap
    """(GRID_SIZE, GRID_SIZE, 3): the EMA of the residual divided by the input."""
    input_mean: FloatMap
    """(3,) grey levels. Both means are over the whole frame, so that they do not move with the field's box."""
    residual_mean: FloatMap


def smooth_restoration(
    result: Result, motion: Motion | None, history: RestorationHistory | None
) -> tuple[FloatMap, RestorationHistory]:
    """Return a frame's smoothed (S, S, 3) residual, and the `history` for the next frame.

    Args:
        result: The frame, with the network's `restoration_residual`.
        motion: From the previous frame. None if there is none, or after a cut.
        history: The previous call's.
    """
    residual, image, buffer = result.restoration_residual, result.network_input, result.buffer
    assert residual is not None
    coverage = result.field.area / (buffer.width * buffer.height)
    input_mean, coarse_image = _compute_mean(buffer.rgb), _downsample(image)
    coarse_residual = _downsample(residual)
    own_gain = coarse_residual / (coarse_image + BLACK_LEVEL)
    if not (motion and history and motion.similarity >= MIN_SIMILARITY):
        return residual, RestorationHistory(own_gain, input_mean, coverage * _compute_mean(coarse_residual))
    gain = own_gain + DECAY * motion.similarity * (motion.warp_map(history.gain) - own_gain)
    correction = gain - own_gain
    mean = coverage * _compute_mean(coarse_residual + correction * coarse_image)
    residual_mean = _limit_change(mean, history.residual_mean, input_mean - history.input_mean)
    correction += (residual_mean - mean) / (coverage * np.maximum(_compute_mean(coarse_image), BLACK_LEVEL))
    if np.abs(correction).max() * 255 >= 0.5 or residual.any():  # a clean frame comes back unchanged
        residual = residual + image * np.asarray(cv2.resize(correction, image.shape[1::-1]), np.float32)
    return residual, RestorationHistory(gain, input_mean, residual_mean)


def _limit_change(target: FloatMap, previous: FloatMap, input_change: FloatMap) -> FloatMap:
    """Return the residual's mean for this frame: `previous`, moved towards `target` as far as the limits allow."""
    margin = MARGIN_FRACTION * np.abs(target) + MARGIN_LEVELS
    step = np.clip(previous, target - margin, target + margin) - previous
    max_change = MAX_CHANGE_RATIO * np.abs(input_change)
    lag = step - np.clip(step, -max_change - input_change, max_change - input_change)
    excess_lag = lag - np.clip(lag, -MAX_LAG_LEVELS, MAX_LAG_LEVELS)
    return np.asarray(previous + step - lag + CATCH_UP_RATE * excess_lag, np.float32)


def _downsample(image: NDArray[Any]) -> FloatMap:
    return np.asarray(cv2.resize(image, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA), np.float32)


def _compute_mean(image: NDArray[Any]) -> FloatMap:
    return np.array(cv2.mean(image)[:3], np.float32)
