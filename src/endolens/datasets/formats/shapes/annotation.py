"""The labelled polygons, bitmaps and boxes that YOLO, Pascal VOC, LabelMe and CVAT files are parsed into."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError
from endolens.datasets.formats.coco_shapes import decode_segmentation
from endolens.datasets.formats.masks import BoxLabel, Target
from endolens.datasets.labels import BACKGROUND_NAMES, LabelSelection, find_names
from endolens.datasets.samples import ImageHeader, Shape

Points = NDArray[np.float64]
"""(N, 2): x and y, where (0, 0) is the top left corner of the first pixel."""


class PolygonGeometry(NamedTuple):
    """An outline."""

    points: Points


class BoxGeometry(NamedTuple):
    """The bounding box of `points`. The object's outline is unknown."""

    points: Points


class BitmapGeometry(NamedTuple):
    """The mask that `decode` returns, with its first pixel at column `left` and row `top` of the image."""

    left: int
    top: int
    decode: Callable[[], Mask]


Geometry = PolygonGeometry | BoxGeometry | BitmapGeometry


class LabelledShape(NamedTuple):
    """One annotated object."""

    label: str
    geometry: Geometry | None
    """None for a shape without an area, such as a line or a point."""
    alias: str | None = None
    """A second label that selects it, such as its class index."""
    is_ignored: bool = False
    """Whether the file marks its area as neither target nor background."""

    def matches_labels(self, labels: Sequence[str]) -> bool:
        """Return whether one of `labels` selects this shape."""
        return self.alias in labels or bool(find_names(labels, [self.label]))

    @property
    def is_background(self) -> bool:
        return self.matches_labels(BACKGROUND_NAMES)


@dataclass(frozen=True)
class ShapeAnnotation:
    """One image's `shapes`, from the bottom layer to the top, in the file at `path`."""

    path: Path
    shapes: Sequence[LabelledShape]
    selection: LabelSelection
    stated_shape: Shape | None = None
    is_normalized: bool = False
    """Whether coordinates are fractions of the image's width and height."""

    def find_planes(self, shape: LabelledShape) -> list[int]:
        """Return the indices of the mask's planes that `shape` belongs to."""
        if self._is_ignored(shape):
            return []
        if not self.selection.labels:
            return [] if shape.is_background else [0]
        return [index for index, labels in enumerate(self.selection.plane_labels) if shape.matches_labels(labels)]

    def read(self, header: ImageHeader) -> Target:
        height, width = size = self.stated_shape or header.shape
        if size != header.shape and not (header.is_transposed and size == header.shape[::-1]):
            sizes = f"{width}x{height}, but the image is {header.shape[1]}x{header.shape[0]}"
            raise FileError(self.path, f"it was annotated at {sizes}; use the images that were annotated")
        planes, ignored = np.zeros((len(self.selection.plane_labels), *size), bool), np.zeros(size, bool)
        boxes: list[BoxLabel] = []
        for shape in self.shapes:
            indices, is_ignored = self.find_planes(shape), self._is_ignored(shape)
            is_eraser = shape.is_background and not isinstance(shape.geometry, BoxGeometry)
            if shape.geometry is None or not (indices or is_ignored or is_eraser):
                continue
            with report_parse_errors(self.path, f"the shape {shape.label!r}"):
                box, region = _rasterise_geometry(shape.geometry, size, (width, height) if self.is_normalized else 1)
            if is_ignored:
                ignored[box.slices] |= region
            elif not indices:
                planes[:, *box.slices] &= ~region
            elif isinstance(shape.geometry, BoxGeometry):
                boxes += [BoxLabel(index, box) for index in indices]
            else:
                planes[indices, *box.slices] |= region
        present = [shape for shape in self.shapes if shape.geometry and not self._is_ignored(shape)]
        values = sorted({shape.label for shape in present if not shape.is_background})
        matched = [label for label in self.selection.labels if any(each.matches_labels([label]) for each in present)]
        mask = planes if self.selection.classes else planes[0]
        return Target(mask, tuple(values), tuple(matched), boxes=tuple(dict.fromkeys(boxes))).with_ignored(ignored)

    def _is_ignored(self, shape: LabelledShape) -> bool:
        return shape.is_ignored or shape.matches_labels(self.selection.ignore_labels)


@contextmanager
def report_parse_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert the errors of parsing the file at `path` to a FileError that names the `expected` content."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(path, f"cannot read {expected}: {cause}") from None


def parse_points(coordinates: Any) -> Points:
    """Return x, y pairs, flat or nested and as numbers or text, as an array. Raises ValueError."""
    values = np.array(coordinates, np.float64)
    if not values.size or values.size % 2 or not (np.abs(values) < 10**7).all():
        raise ValueError(f"expected x, y pairs near the image, got {coordinates!s:.80}")
    return values.reshape(-1, 2)


def parse_size(height: Any, width: Any) -> Shape | None:
    """Return the image size that a file states, or None if it is absent or 0. Raises ValueError."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def make_ellipse_points(center: Points, radii: Points) -> Points:
    """Return a polygon on the axis-aligned ellipse with the (x, y) `center` and `radii`."""
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return center + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def compute_bounding_box(points: Points, size: Shape) -> Box:
    """Return the box of `points`, clipped to an image of `size` (H, W), and at least one pixel wide and high.

    Raises:
        ValueError: If it lies outside the image.
    """
    lower, upper, limit = points.min(0), points.max(0), np.array(size[::-1])
    if (upper < 0).any() or (lower > limit).any():
        raise ValueError(f"it lies outside the {size[1]}x{size[0]} image")
    start = np.clip(np.rint(lower), 0, limit - 1).astype(int)
    return Box(*start.tolist(), *np.clip(np.rint(upper), start + 1, limit).astype(int).tolist())


def _rasterise_geometry(geometry: Geometry, size: Shape, scale: Any) -> tuple[Box, Mask]:
    """Return the bounding box of `geometry` in an image of `size`, and its pixels within that box."""
    if isinstance(geometry, BitmapGeometry):
        bitmap, left, top = geometry.decode(), geometry.left, geometry.top
        box = Box(max(left, 0), max(top, 0), min(left + bitmap.shape[1], size[1]), min(top + len(bitmap), size[0]))
        if min(box.size) < 1:
            raise ValueError(f"it lies outside the {size[1]}x{size[0]} image")
        return box, bitmap[box.y0 - top : box.y1 - top, box.x0 - left : box.x1 - left]
    points = geometry.points * scale
    box = compute_bounding_box(points, size)
    if isinstance(geometry, BoxGeometry):
        return box, np.ones(box.size[::-1], bool)
    return box, decode_segmentation([(points - box[:2]).ravel().tolist()], box.size[::-1])
