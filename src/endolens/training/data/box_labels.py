"""Pixel targets for objects that have only a bounding box."""

import numpy as np

from endolens.core.arrays import Box
from endolens.datasets.formats.masks import Target

CORE_RADIUS = 0.54
"""The foreground ellipse's radii, as a fraction of those of the box's inscribed ellipse."""
MARGIN_FRACTION = 0.08
"""The unknown border around a box, as a fraction of its size, since people also draw boxes too small."""


def rasterise_box_labels(target: Target) -> Target:
    """Return `target` with each box as a foreground ellipse at its centre, and the rest of the box ignored."""
    if not target.boxes:
        return target
    mask = target.mask.copy()
    planes, unknown = mask.reshape(-1, *mask.shape[-2:]), np.zeros(mask.shape[-2:], bool)
    for class_index, box in target.boxes:
        dx, dy = (round(MARGIN_FRACTION * length) for length in box.size)
        unknown[Box(max(box.x0 - dx, 0), max(box.y0 - dy, 0), box.x1 + dx, box.y1 + dy).slices] = True
        x, y = ((2 * np.arange(length) + 1) / length - 1 for length in box.size)
        squared_radii = x**2 + y[:, None] ** 2
        planes[class_index][box.slices] |= squared_radii <= max(CORE_RADIUS**2, squared_radii.min())
    unknown &= ~planes.any(0)
    ignored = unknown if target.ignored is None else unknown | target.ignored
    return target._replace(mask=mask, boxes=()).with_ignored(ignored)
