"""Redaction across the frames of a video: blanking around out-of-body spans, and a stable visible area."""

from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from endolens.core.arrays import Box, Mask
from endolens.media.field_of_view import MAX_MARGIN_LEVEL
from endolens.media.layout.cells import erode_mask, get_cell_size
from endolens.media.layout.scope_area import ScopeArea
from endolens.results.result import Result

BLANK_BEFORE_S, BLANK_AFTER_S = 0.12, 0.2
MIN_OUT_OF_BODY_FRAME_COUNT = 2
"""A single frame is as likely to be misclassified, and does not blank its neighbours."""
MAX_LOOKAHEAD_FRAME_COUNT = 8
AREA_HOLD_S = 0.5
KEYFRAME_INTERVAL, MAX_SKIP_S = 4, 0.15
AREA_TOLERANCE_CELLS = 1.5
"""Two areas match if they differ only by strips thinner than this."""
SAMPLES_PER_CELL = 3
MIN_TISSUE_RED_RATIO = 1.25
MAX_STRIP_FRACTION, MAX_HIGHLIGHT_RATIO = 0.03, 0.5


def blank_transitions(results: Iterable[Result], lookahead_s: float) -> Iterator[Result]:
    """Also blank the frames up to `lookahead_s` before an out-of-body span, and up to BLANK_AFTER_S after it.

    With a `lookahead_s` of 0, each result is yielded before the next is read.
    """
    pending: deque[Result] = deque()
    out_of_body_times_s: deque[float] = deque(maxlen=MAX_LOOKAHEAD_FRAME_COUNT + MIN_OUT_OF_BODY_FRAME_COUNT)

    def release_oldest() -> Result:
        result = pending.popleft()
        offsets_s = (time_s - _get_time_s(result) for time_s in out_of_body_times_s)
        nearby_count = sum(-BLANK_AFTER_S <= round(offset_s, 6) <= lookahead_s for offset_s in offsets_s)
        return result.make_blank() if nearby_count >= MIN_OUT_OF_BODY_FRAME_COUNT else result

    for result in results:
        pending.append(result)
        if result.is_blanked:
            out_of_body_times_s.append(_get_time_s(result))
        while pending and (
            len(pending) > MAX_LOOKAHEAD_FRAME_COUNT or _get_time_s(result) - _get_time_s(pending[0]) >= lookahead_s
        ):
            yield release_oldest()
    while pending:
        yield release_oldest()


def stabilise_areas(results: Iterable[Result], keyframe_interval: int) -> Iterator[Result]:
    """Give the results one `visible_area` for as long as the layout stays the same.

    Finding an area is costly, so it is skipped for a frame between two keyframes that both keep the current area,
    unless its crop has moved. With a `keyframe_interval` of 1, each result is yielded before the next is read.
    """
    stabiliser, skipped = _AreaStabiliser(), list[Result]()
    for result in results:
        if not is_keyframe(result, keyframe_interval) and stabiliser.can_skip(result):
            skipped.append(result)
            continue
        if skipped and result.visible_area and not stabiliser.must_replace(result):
            for each in skipped:
                each.visible_area = stabiliser.area
            yield from skipped
        else:
            yield from map(stabiliser.update_area, skipped)
        skipped.clear()
        yield stabiliser.update_area(result)
    yield from map(stabiliser.update_area, skipped)


def is_keyframe(result: Result, keyframe_interval: int) -> bool:
    """Return whether the visible area of `result` is always computed."""
    return not (result.frame or 0) % keyframe_interval


class _AreaStabiliser:
    """A frame's own area replaces the current one at once if the current one would show graphics that its own hides.

    Any other difference must last AREA_HOLD_S.
    """

    def __init__(self) -> None:
        self.area: ScopeArea | None = None
        self._previous: Result | None = None
        self._last_match_s = 0.0

    def can_skip(self, result: Result) -> bool:
        if not (result.in_body_box and self._previous and self._previous.in_body_box):
            return False
        shift = np.abs(np.subtract(result.in_body_box, self._previous.in_body_box)).max()
        return shift <= get_cell_size(result.buffer) and _get_time_s(result) - _get_time_s(self._previous) < MAX_SKIP_S

    def must_replace(self, result: Result) -> bool:
        return self._compare_areas(result)[1]

    def update_area(self, result: Result) -> Result:
        if result.visible_area:
            is_match, must_replace = self._compare_areas(result)
            if must_replace:
                self.area = result.visible_area
            if must_replace or is_match:
                self._last_match_s = _get_time_s(result)
            self._previous, result.visible_area = result, self.area
        return result

    def _compare_areas(self, result: Result) -> tuple[bool, bool]:
        """Whether the result's own area matches the current one, and whether it must replace it."""
        frame = _get_frame_box(result)
        if not (result.visible_area and self.area and self._previous and frame == _get_frame_box(self._previous)):
            return False, True
        stride = max(1, get_cell_size(result.buffer) // SAMPLES_PER_CELL)
        size = [-(-length // stride) for length in frame.size]
        new_mask, current_mask = (area.rasterise_mask(frame, *size) for area in (result.visible_area, self.area))
        tolerance = round(AREA_TOLERANCE_CELLS * get_cell_size(result.buffer) / stride) | 1
        if not (difference := erode_mask(new_mask ^ current_mask, tolerance)).any():
            return True, False
        is_expired = _get_time_s(result) - self._last_match_s > AREA_HOLD_S
        return False, is_expired or _has_graphics(result, difference & current_mask, stride)


def _get_frame_box(result: Result) -> Box:
    return Box.from_size(result.buffer.width, result.buffer.height)


def _has_graphics(result: Result, mask: Mask, stride: int) -> bool:
    """Whether anything but a dark margin or tissue lies in `mask`, which samples every `stride`th pixel."""
    window = Box.from_rect(*cv2.boundingRect(mask.view(np.uint8))).slices
    red, green, blue = result.buffer.rgb[::stride, ::stride][window][mask[window]].T
    is_bright = np.maximum(red, green_blue := np.maximum(green, blue)) >= MAX_MARGIN_LEVEL
    is_tissue = red >= MIN_TISSUE_RED_RATIO * green_blue
    # A strip of tissue has specular highlights. A panel or an inset can be mostly red too, so it has no allowance.
    is_strip = len(red) < MAX_STRIP_FRACTION * mask.size and not (result.visible_area and result.visible_area.insets)
    allowance = MAX_HIGHLIGHT_RATIO * np.count_nonzero(is_tissue) if is_strip else 0
    return bool(np.count_nonzero(is_bright & ~is_tissue) > allowance)


def _get_time_s(result: Result) -> float:
    assert result.time_s is not None
    return result.time_s
