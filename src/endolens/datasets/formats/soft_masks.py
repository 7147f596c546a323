"""Masks with inexact values, from JPEG noise or resampled edges.

A class is a colour that fills a flat area. Pixels between flat areas are edges, thresholded at half the class's level.
"""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Pixels
from endolens.core.errors import FileError
from endolens.datasets.labels import MaskValue, make_colour_value, to_rgb

NOISE_LEVEL = 24
"""Levels closer than this are the same class."""
_MAX_CLASSES = 16
_MIN_FLAT_PIXELS = 16
_MARGIN = 16
_MAX_EDGE_WIDTH = 12


def get_threshold(level: int) -> int:
    """Return the threshold between black and `level`. For white it is the conventional 128."""
    return 128 if level > 255 - NOISE_LEVEL else level // 2


def compute_brightness(samples: NDArray[Any]) -> NDArray[Any]:
    """Return the (H, W) maximum over the channels of (H, W) or (H, W, 3) `samples`."""
    return reduce(np.maximum, np.moveaxis(np.atleast_3d(samples), 2, 0))


def has_soft_edges(levels: NDArray[Any]) -> bool:
    """Whether the levels is_intermediate the darkest and the brightest are blends and noise rather than classes."""
    max_level = levels.max()
    is_intermediate = (levels > levels.min()) & (levels < max_level)
    if max_level <= 2 * NOISE_LEVEL or not is_intermediate.any():
        return False
    plane = levels if levels.dtype == np.uint8 else levels.astype(np.float32)
    # Levels with no uniform 3x3 neighbourhood are compression artefacts (around level 11 in ClinicDB), not classes.
    distinct = np.unique(plane[is_intermediate])
    artefacts = np.setdiff1d(distinct, plane[is_intermediate & (_compute_local_range(plane, 3) == 0)])
    if len(distinct) > 64 or len(artefacts) > 4 or (artefacts <= NOISE_LEVEL).sum() > 1:
        return True
    borders_brighter = cv2.dilate(plane, _make_kernel(3)) > plane
    return bool(borders_brighter[is_intermediate].mean() > 0.6)


def classify_pixels(samples: Pixels, expected: Sequence[MaskValue], path: Path) -> tuple[Pixels, list[MaskValue]]:
    """Return each pixel's (H, W) index into the list of class values, and that list, with any black first.

    `expected` holds the values that the user named, and `path` is for error messages.
    """
    levels = compute_brightness(samples)
    classes = np.zeros(levels.shape, np.uint8)
    if levels.max() <= NOISE_LEVEL:
        _check_faint_classes(levels, path)
        return classes, [0]
    x, y, width, height = cv2.boundingRect((levels > NOISE_LEVEL).view(np.uint8))
    window = Box(max(x - _MARGIN, 0), max(y - _MARGIN, 0), x + width + _MARGIN, y + height + _MARGIN).slices
    samples, levels = samples[window], levels[window]
    colours, flat_areas = _find_flat_colours(samples)
    planes = np.atleast_3d(samples)
    if len(colours) > _MAX_CLASSES or _count_unmatched_pixels(planes, colours) > max(0.4 * classes.size, 2000):
        raise FileError(path, "this looks like a photograph, not a mask")
    if not colours:  # too small to be flat anywhere
        if levels.max() <= 2 * NOISE_LEVEL:
            return classes, [0]
        colours = [_round_colour(planes.reshape(-1, planes.shape[2])[levels.argmax()])]
    class_map = _assign_nearest_classes(planes, flat_areas, colours, expected)
    inside = levels > np.array([get_threshold(max(to_rgb(colour))) for colour in colours], np.uint8)[class_map]
    classes[window] = (class_map + 1) * inside
    present = np.flatnonzero(np.bincount(classes.ravel()))
    values: list[MaskValue] = [0, *colours]
    return np.searchsorted(present, np.arange(256)).astype(np.uint8)[classes], [values[i] for i in present]


def _find_flat_colours(samples: Pixels) -> tuple[list[MaskValue], NDArray[np.uint8]]:
    """Return the colours of flat areas by descending frequency, and a map of those areas, numbered from 1."""
    smooth = cv2.blur(samples, (5, 5))
    is_flat = (compute_brightness(_compute_local_range(smooth, 5)) <= 4) & (compute_brightness(smooth) > NOISE_LEVEL)
    positions = np.flatnonzero(is_flat)
    pixels = np.atleast_3d(smooth)[is_flat].astype(np.int16)
    colours: list[MaskValue] = []
    flat_areas = np.zeros(is_flat.shape, np.uint8)
    while len(pixels) and len(colours) <= _MAX_CLASSES:
        codes = pixels[:: len(pixels) // 4096 + 1]
        distinct, counts = np.unique(codes, axis=0, return_counts=True)
        mode = distinct[counts.argmax()]
        is_near = np.abs(pixels - mode).max(axis=1) <= NOISE_LEVEL
        if is_near.sum() < _MIN_FLAT_PIXELS:
            break
        colours.append(_round_colour(mode))
        flat_areas.flat[positions[is_near]] = len(colours)
        pixels, positions = pixels[~is_near], positions[~is_near]
    return colours, flat_areas


def _assign_nearest_classes(
    planes: Pixels, flat_areas: NDArray[np.uint8], colours: list[MaskValue], expected: Sequence[MaskValue]
) -> NDArray[Any]:
    """Return each pixel's class index before thresholding. Appends the new colours of `expected` to `colours`."""
    if planes.shape[2] == 3:  # a region too small to be flat still has its hue
        colours += [
            value
            for value in expected[:_MAX_CLASSES]
            if isinstance(value, tuple) and max(value) < 256
            if all(_compute_colour_distance(np.array([[value]]), colour).item() > NOISE_LEVEL for colour in colours)
        ]
    if len(colours) == 1:
        return np.zeros(flat_areas.shape, np.uint8)
    class_map = np.argmin([_compute_colour_distance(planes, colour) for colour in colours], axis=0).astype(np.uint8)
    # An edge pixel can resemble a darker class, so it takes the nearest solid area's class, which must be flat nearby.
    solid_classes = np.zeros(flat_areas.shape, np.uint8)
    levels, max_levels = compute_brightness(planes), [max(to_rgb(colour)) for colour in colours]
    for index, level in enumerate(max_levels):
        is_member = (class_map == index) & (levels > get_threshold(level))
        solid = cv2.morphologyEx(is_member.view(np.uint8), cv2.MORPH_OPEN, _make_kernel(3))
        if level < max(max_levels):
            kernel = _make_kernel(2 * _MAX_EDGE_WIDTH + 1)
            solid[cv2.dilate((flat_areas == index + 1).view(np.uint8), kernel) == 0] = 0
        solid_classes[solid > 0] = index + 1
    if solid_classes.any():
        unassigned = (solid_classes == 0).view(np.uint8)
        distance, ids = cv2.distanceTransformWithLabels(unassigned, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
        class_map = np.where(distance <= _MAX_EDGE_WIDTH, solid_classes[solid_classes > 0][ids - 1] - 1, class_map)
    return class_map


def _count_unmatched_pixels(planes: Pixels, colours: list[MaskValue]) -> int:
    """Estimate the number of pixels that are near neither black nor one of `colours`."""
    if planes.shape[0] * planes.shape[1] <= 2000:
        return 0
    distances = [_compute_colour_distance(planes[::2, ::2], colour) for colour in (0, 255, *colours)]
    return 4 * int((np.min(distances, axis=0) > NOISE_LEVEL).sum())


def _check_faint_classes(levels: Pixels, path: Path) -> None:
    """Raise FileError for a solid faint region on solid black: that is a small class value, not noise."""
    regions = [(levels > 0).view(np.uint8), (levels == 0).view(np.uint8)]
    if all(4 * cv2.countNonZero(cv2.erode(region, _make_kernel(17))) > cv2.countNonZero(region) for region in regions):
        raise FileError(path, f"lossy compression has corrupted its small values (0 to {levels.max()}); save it as PNG")


def _compute_colour_distance(planes: NDArray[Any], colour: MaskValue) -> NDArray[np.int16]:
    rgb = to_rgb(colour)
    return np.max([np.abs(planes[..., index].astype(np.int16) - rgb[index]) for index in range(planes.shape[2])], 0)


def _round_colour(colour: NDArray[Any]) -> MaskValue:
    """Round to the standard levels, so that every file of a dataset reports the same value."""
    levels = colour.astype(int)
    for standard_level, tolerance in ((0, NOISE_LEVEL), (255, NOISE_LEVEL), (128, 3)):
        levels[np.abs(levels - standard_level) <= tolerance] = standard_level
    return int(levels[0]) if np.ptp(levels) <= 3 else make_colour_value(*levels.tolist())


def _compute_local_range(samples: NDArray[Any], size: int) -> NDArray[Any]:
    return cv2.morphologyEx(samples, cv2.MORPH_GRADIENT, _make_kernel(size))


def _make_kernel(size: int) -> NDArray[np.uint8]:
    return np.ones((size, size), np.uint8)
