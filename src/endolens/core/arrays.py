"""The array and rectangle types that all packages share."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB, unless documented as a single plane."""
Mask = NDArray[np.bool_]
FloatMap = NDArray[np.float32]


class Box(NamedTuple):
    """A rectangle in pixels. `x1` and `y1` are exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def from_size(cls, width: int, height: int) -> Self:
        """Return the box that covers a whole image."""
        return cls(0, 0, width, height)

    @classmethod
    def from_rect(cls, x: int, y: int, width: int, height: int) -> Self:
        """Convert OpenCV's (x, y, width, height) rectangle."""
        return cls(x, y, x + width, y + height)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.x1 - self.x0, self.y1 - self.y0

    @property
    def area(self) -> int:
        """The area in pixels."""
        return (self.x1 - self.x0) * (self.y1 - self.y0)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that index this box in an array."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)

    def translate(self, x: int, y: int) -> "Box":
        """Return the box moved right by `x` and down by `y`."""
        return Box(self.x0 + x, self.y0 + y, self.x1 + x, self.y1 + y)

    def intersect(self, other: "Box") -> "Box | None":
        """Return the intersection with `other`, or None if it is empty."""
        box = Box(max(self.x0, other.x0), max(self.y0, other.y0), min(self.x1, other.x1), min(self.y1, other.y1))
        return box if min(box.size) > 0 else None

    def compute_intersection_area(self, other: "Box") -> int:
        """Return the area of the intersection with `other`, in pixels."""
        return box.area if (box := self.intersect(other)) else 0
