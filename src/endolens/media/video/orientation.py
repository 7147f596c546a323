"""The eight orientations that a video's display matrix can state."""

import struct
from typing import NamedTuple, Self

import av
import cv2
import numpy as np

from endolens.core.arrays import Pixels


class Orientation(NamedTuple):
    """From the stored frame to the displayed one: a transposition first, and then the flips."""

    transposes: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self:
        """Return the orientation nearest to the display matrix of `frame`, which maps (x, y) to (ax + cy, bx + dy)."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        return cls(True, c < 0, b < 0) if abs(b) + abs(c) > abs(a) + abs(d) else cls(False, a < 0, d < 0)

    def transform_pixels(self, pixels: Pixels) -> Pixels:
        """Return the (H, W, 3) array `pixels` in display orientation, contiguous in memory."""
        if self.transposes:
            pixels = np.asarray(cv2.transpose(pixels), np.uint8)
        if self.flips_x or self.flips_y:
            flip_code = -1 if self.flips_x and self.flips_y else int(self.flips_x)
            pixels = np.asarray(cv2.flip(pixels, flip_code), np.uint8)
        return np.ascontiguousarray(pixels)
