"""Linking a video's boxes into episodes: one target's time in view, or one false alarm.

This is independent of the predictor's tracker, so that a change to that tracker cannot change the metric.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from endolens.core.arrays import Box

MAX_GAP_S = 0.5
"""A box that reappears at the same position within this time continues its episode."""


@dataclass
class Episode:
    start_s: float
    end_s: float
    box: Box
    frame_count: int = 0


class EpisodeLinker:
    """Collects `episodes` from the boxes of consecutive frames."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._active: list[int] = []
        self._by_id: dict[str, int] = {}

    def link_boxes(self, time_s: float, boxes: Sequence[Box], ids: Sequence[str | None] = ()) -> list[int]:
        """Return each box's index in `episodes`. A box with an ID joins that ID's episode; others join the nearest."""
        ids = ids or [None] * len(boxes)
        matches = {index: self._by_id[box_id] for index, box_id in enumerate(ids) if box_id in self._by_id}
        candidates = sorted(
            (_compute_separation(box, self.episodes[episode_index].box), index, episode_index)
            for index, box in enumerate(boxes)
            for episode_index in self._active
            if ids[index] is None
        )
        for separation, index, episode_index in candidates:
            if separation <= 1 and index not in matches and episode_index not in matches.values():
                matches[index] = episode_index
        for index, (box, box_id) in enumerate(zip(boxes, ids, strict=True)):
            if index not in matches:
                matches[index] = len(self.episodes)
                self.episodes.append(Episode(time_s, time_s, box))
                if box_id is None:
                    self._active.append(matches[index])
                else:
                    self._by_id[box_id] = matches[index]
            episode = self.episodes[matches[index]]
            episode.end_s, episode.box, episode.frame_count = time_s, box, episode.frame_count + 1
        self._active = [index for index in self._active if time_s - self.episodes[index].end_s < MAX_GAP_S]
        return [matches[index] for index in range(len(boxes))]


def _compute_separation(a: Box, b: Box) -> float:
    """The distance between centres, in mean diagonals. A fast target's boxes need not overlap from frame to frame."""
    return math.hypot(a.x0 + a.x1 - b.x0 - b.x1, a.y0 + a.y1 - b.y0 - b.y1) / sum(math.hypot(*c.size) for c in (a, b))
