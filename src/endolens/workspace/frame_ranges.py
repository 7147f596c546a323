"""Set operations on inclusive `[start, end]` ranges of frame indices."""

from collections.abc import Iterable, Sequence


def subtract_range(ranges: Iterable[Sequence[int]], start_frame: int, end_frame: int) -> list[list[int]]:
    """Return the inclusive `ranges` without the frames from `start_frame` to `end_frame`."""
    parts = (([start, min(end, start_frame - 1)], [max(start, end_frame + 1), end]) for start, end in ranges)
    return [part for pair in parts for part in pair if part[0] <= part[1]]


def clip_ranges(ranges: Iterable[Sequence[int]], start_frame: int, end_frame: int) -> list[list[int]]:
    """Return the parts of the inclusive `ranges` from `start_frame` to `end_frame`."""
    parts = ([max(start, start_frame), min(end, end_frame)] for start, end in ranges)
    return [part for part in parts if part[0] <= part[1]]


def merge_ranges(ranges: Iterable[Sequence[int]], max_gap: int = 0) -> list[list[int]]:
    """Return the union of inclusive `ranges`, sorted and joined across gaps of up to `max_gap` frames."""
    merged: list[list[int]] = []
    for start, end in sorted(map(tuple, ranges)):
        if merged and start <= merged[-1][1] + 1 + max_gap:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
