"""The appearance of a finding in its surroundings, to recognise it after a dropout, a cut or a return to the view."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Pixels
from endolens.inference.video.motion import GRID_SIZE, MotionFrame, estimate_motion
from endolens.media.resizing import resize_image
from endolens.results.findings import Finding

IMAGE_SIZE = 2 * GRID_SIZE
CONTEXT_SCALE, MIN_PATCH_FRACTION = 4, 0.5
"""A patch is CONTEXT_SCALE times as wide as its finding, and from MIN_PATCH_FRACTION to all of the field of view."""
MAX_COLOR_DISTANCE, MAX_AREA_RATIO = 0.2, 6
_PATCH_BOX = Box.from_size(GRID_SIZE, GRID_SIZE)


class Appearance(NamedTuple):
    """What `compare_appearances` needs of one finding in one frame."""

    patch: Pixels
    """(GRID_SIZE, GRID_SIZE) uint8 luma, centred on the finding."""
    relative_size: float
    """The square root of the finding's area, as a fraction of the patch's width."""
    chromaticity: FloatMap
    """(3,): the finding's mean RGB, divided by its sum."""


def describe_findings(findings: Sequence[Finding], crop: Pixels, field: Box) -> list[Appearance]:
    """Return the appearance of each of `findings`. `crop` is the (S, S, 3) RGB uint8 content of `field`."""
    if not findings:
        return []
    image = resize_image(crop, IMAGE_SIZE, IMAGE_SIZE)
    luma, appearances = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), []
    for finding in findings:
        corners = (np.reshape(finding.box, (2, 2)) - field[:2]) * IMAGE_SIZE / field.size
        size = math.sqrt(finding.area_fraction)
        patch_fraction = min(max(CONTEXT_SCALE * size, MIN_PATCH_FRACTION), 1)
        scale = GRID_SIZE / (patch_fraction * IMAGE_SIZE)
        transform = np.column_stack([np.eye(2) * scale, GRID_SIZE / 2 - scale * corners.mean(axis=0)])
        patch = np.asarray(cv2.warpAffine(luma, transform, _PATCH_BOX.size), np.uint8)
        pixels = image[Box(*np.floor(corners[0]).astype(int), *np.ceil(corners[1]).astype(int)).slices]
        region = cv2.resize(finding.region.view(np.uint8), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        color = np.array(cv2.mean(pixels, region)[:3], np.float32) + 1
        appearances.append(Appearance(patch, size / patch_fraction, color / color.sum()))
    return appearances


def compare_appearances(first: Appearance, second: Appearance) -> float:
    """Return a similarity of at most 1. Different lesions give about 0.1.

    Optical flow aligns the patches. The texture must then match both over the whole patch and on the finding itself.
    The result is 0 if the colours or sizes differ, or if the alignment maps one finding beside the other.
    """
    min_size, max_size = sorted((first.relative_size, second.relative_size))
    color_distance = np.abs(first.chromaticity - second.chromaticity).sum()
    if color_distance > MAX_COLOR_DISTANCE or (max_size / min_size) ** 2 > MAX_AREA_RATIO:
        return 0.0
    motion = estimate_motion(MotionFrame(first.patch, _PATCH_BOX), MotionFrame(second.patch, _PATCH_BOX))
    center, radius = GRID_SIZE // 2, max(round(second.relative_size * GRID_SIZE / 2), 3)
    finding_slices = (slice(max(center - radius, 0), center + radius),) * 2
    offset = math.hypot(*motion.flow[finding_slices].mean(axis=(0, 1)))
    if offset > 0.6 * max_size + 0.02:
        return 0.0
    return min(motion.similarity, float(motion.local_similarity[finding_slices].mean()))
