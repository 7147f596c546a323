"""From a container's timestamps to increasing times that start at 0."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import av

MAX_CONTINUOUS_GAP_S = 10
"""In a container whose clock may jump, such as MPEG-TS, a longer gap is a jump. FFmpeg's `dts_delta_threshold`."""


def assign_times(
    frames: Iterable[av.VideoFrame], interval_s: float, max_gap_s: float, *, has_timestamps: bool = True
) -> Iterator[tuple[av.VideoFrame, float]]:
    """Pair each frame with its time in seconds.

    A frame follows the previous one by `interval_s` if it has no timestamp, or if the clock jumps backwards or by more
    than `max_gap_s`. One outlying timestamp shifts no other frame.
    """
    origin_s, previous_s = None, -interval_s
    for frame, next_frame in pairwise(chain(frames, [None])):
        assert frame is not None
        time_s = previous_s + interval_s
        if has_timestamps and frame.time is not None:
            if origin_s is None:
                origin_s = frame.time - time_s
            gap_s = frame.time - origin_s - previous_s
            next_gap_s = 0 if next_frame is None or next_frame.time is None else next_frame.time - origin_s - previous_s
            if 0 < gap_s <= max_gap_s and not 0 < next_gap_s < gap_s:
                time_s = frame.time - origin_s
            elif 0 < next_gap_s <= max_gap_s:  # the next frame continues the old clock, so this one is an outlier
                time_s = previous_s + min(interval_s, next_gap_s / 2)
            else:
                origin_s = frame.time - time_s
        yield frame, time_s
        previous_s = time_s
