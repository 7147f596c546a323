"""Rasterisation of COCO segmentations. pycocotools crashes or leaves pixels undefined on input that is not checked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from endolens.core.arrays import Mask

_MAX_COORDINATE = 10**7
_MAX_PERIMETER = 2 * 10**6
"""In pixels. pycocotools allocates 80 bytes for each."""


def decode_segmentation(segmentation: Any, shape: tuple[int, int], scale: tuple[float, float] = (1, 1)) -> Mask:
    """Return polygons or RLE as a mask of `shape` (H, W). `scale` multiplies a polygon's x and y.

    Raises:
        ValueError: If `segmentation` is malformed.
    """
    if isinstance(segmentation, dict):
        return coco_mask.decode(coco_mask.frPyObjects(_parse_rle(segmentation, shape), *shape)).view(bool)
    if not isinstance(segmentation, list):
        raise ValueError("its segmentation is neither polygons nor RLE")
    # pycocotools would take a polygon of two vertices, which covers nothing, for a box.
    polygons = [(vertices * scale).ravel().tolist() for vertices in parse_polygons(segmentation) if len(vertices) > 2]
    if not polygons:
        return np.zeros(shape, bool)
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))).view(bool)


def parse_polygons(segmentation: Any) -> list[NDArray[np.float64]]:
    """Return the (N, 2) x, y vertices of each polygon in `segmentation`, or none for RLE. Raises ValueError."""
    if not isinstance(segmentation, list) or not segmentation:
        return []
    polygons = []
    for values in segmentation if isinstance(segmentation[0], list) else [segmentation]:
        coordinates = _parse_numbers(values, "polygon")
        if len(coordinates) % 2 or (np.abs(coordinates) > _MAX_COORDINATE).any():
            raise ValueError("its polygon is not a list of x, y pairs near the image")
        polygons.append(vertices := coordinates.reshape(-1, 2))
        if np.abs(vertices - np.roll(vertices, 1, axis=0)).max(axis=1).sum() > _MAX_PERIMETER:
            raise ValueError(f"its polygon's perimeter exceeds {_MAX_PERIMETER} pixels; export it as RLE")
    return polygons


def _parse_numbers(values: Any, kind: str) -> NDArray[np.float64]:
    if not isinstance(values, list) or not all(type(value) in (int, float) and abs(value) < 2**53 for value in values):
        raise ValueError(f"its {kind} is not a list of numbers")
    return np.array(values, np.float64)


def _parse_rle(rle: dict[str, Any], shape: tuple[int, int]) -> dict[str, Any]:
    """Return `rle` uncompressed, after checking that its runs cover exactly `shape`."""
    if rle.get("size") != list(shape):
        raise ValueError(f"its RLE size is {rle.get('size')}, not the image's {list(shape)}")
    counts, area = rle.get("counts"), shape[0] * shape[1]
    runs = _parse_numbers(_decompress_counts(counts) if isinstance(counts, str) else counts, "RLE")
    if (runs < 0).any() or (runs % 1).any() or runs.sum() != area:
        raise ValueError(f"its RLE is damaged: the runs do not add up to the image's {area} pixels")
    return {"size": shape, "counts": runs.astype(np.uint32)}


def _decompress_counts(text: str) -> list[int]:
    """Return the runs, which pycocotools does not expose: 5 bits per character, delta-coded from the fourth run on."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        if not 0 <= (code := ord(character) - 48) < 64 or shift > 35:
            raise ValueError("its compressed RLE is damaged")
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (code & 16) << (shift - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
