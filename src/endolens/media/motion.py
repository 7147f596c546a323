"""The motion between two frames of a video."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, FloatMap

MAX_CUT_SIMILARITY = 0.35


@dataclass(frozen=True, eq=False)
class Motion:
    """Optical flow from the previous analysed frame, on a (G, G) grid over this frame's field of view."""

    flow: FloatMap
    """(G, G, 2): the x and y offset from each cell to its position in the previous frame, in fractions of the field."""
    local_similarity: FloatMap
    """(G, G), at most 1: how well the texture around each cell matches the previous frame's after warping."""
    similarity: float
    """The same measure over the whole field: above 0.8 in continuous video, and about 0.25 for unrelated frames."""
    local_match: FloatMap
    """(G, G), at most 1: `local_similarity`, but tolerant of noise on faint texture, and low where color changes."""
    previous_field: Box
    field: Box

    @property
    def is_cut(self) -> bool:
        """Whether the two frames are unrelated, so that `flow` is meaningless."""
        return self.similarity < MAX_CUT_SIMILARITY

    def warp_map(self, previous: FloatMap) -> FloatMap:
        """Move an (h, w) map that covers `previous_field` to this frame, and return it as (h, w), covering `field`."""
        return warp_by_flow([previous], self.flow)[0]

    def move_box(self, box: Box) -> Box:
        """Move a box in the previous frame's pixels by the median flow of its content. It may leave the frame."""
        x, y, offsets = self._cell_displacements
        distances = np.maximum(np.maximum(box.x0 - x, x - box.x1), np.maximum(box.y0 - y, y - box.y1))  # < 0 inside
        selected = np.sort(offsets[:, distances <= max(distances.min(), 0)])
        dx, dy = map(round, selected[:, selected.shape[1] // 2].tolist())
        return Box(box.x0 + dx, box.y0 + dy, box.x1 + dx, box.y1 + dy)

    @cached_property
    def _cell_displacements(self) -> tuple[FloatMap, FloatMap, FloatMap]:
        """For every second cell of every second row, its x and y in the previous frame and its (2, N) offset since."""
        size = len(self.flow)
        centers = (_make_grid(size, size)[::2, ::2].reshape(-1, 2).T + 0.5) / size
        sources = _to_pixels(centers + self.flow[::2, ::2].reshape(-1, 2).T, self.previous_field)
        return sources[0], sources[1], _to_pixels(centers, self.field) - sources


def _to_pixels(fractions: NDArray[Any], field: Box) -> FloatMap:
    return np.stack([fractions[0] * field.size[0] + field.x0, fractions[1] * field.size[1] + field.y0])


def warp_by_flow(maps: Sequence[NDArray[Any]], flow: FloatMap) -> list[NDArray[Any]]:
    """Sample `maps`, which have one height and width, at the offsets of a `Motion.flow`.

    Float maps are interpolated bilinearly, and integer maps by the nearest cell. Edge values extend beyond a map.
    """
    height, width = maps[0].shape[:2]
    offsets = cv2.transform(cv2.resize(flow, (width, height)), np.diag([float(width), float(height)]))
    x, y = cv2.split(_make_grid(width, height) + offsets)
    modes = [cv2.INTER_LINEAR if each.dtype.kind == "f" else cv2.INTER_NEAREST for each in maps]
    return [
        cv2.remap(each, x, y, mode, borderMode=cv2.BORDER_REPLICATE) for each, mode in zip(maps, modes, strict=True)
    ]


@cache
def _make_grid(width: int, height: int) -> FloatMap:
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
