"""Filling everything outside an image's visible area with black."""

from collections.abc import Callable

import numpy as np

from endolens.core.arrays import Box, Pixels
from endolens.media.buffers import Color, ImageBuffer
from endolens.media.layout.scope_area import ScopeArea

BLACK = (0, 0, 0)


def redact_plane(plane: Pixels, box: Box, area: ScopeArea | None, black: tuple[float, ...] = BLACK) -> None:
    """Fill `plane` with `black` outside `area`, in place. `plane` shows `box` of the frame, at any size."""
    if area:
        area.fill_outside(plane, box, black)
    else:
        plane[:] = np.round(black)


def redact_buffer(buffer: ImageBuffer, area: ScopeArea | None, *, in_place: bool = False) -> ImageBuffer:
    """Return `buffer` with black outside `area`, or everywhere if `area` is None."""

    def draw_plane(plane: Pixels, convert_color: Callable[[Color], tuple[float, ...]], _: int) -> None:
        redact_plane(plane, Box.from_size(buffer.width, buffer.height), area, convert_color(BLACK))

    return buffer.draw_overlay(draw_plane, in_place=in_place)
