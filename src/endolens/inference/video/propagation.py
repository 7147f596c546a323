"""Carrying a person's outline to the neighbouring frames of a video, as proposals."""

import math
from collections.abc import Generator, Iterable

import cv2
import numpy as np

from endolens.core.arrays import FloatMap, Mask, Pixels
from endolens.core.errors import UsageError
from endolens.inference.predictor import Predictor
from endolens.inference.video.motion import MotionFrame, estimate_motion
from endolens.media.buffers import ImageBuffer
from endolens.media.resizing import resize_image
from endolens.results.findings import upsample_logits

GRID_SIZE = 384
MAX_LOGIT = 6


def propagate_outline(
    predictor: Predictor, frames: Iterable[Pixels | ImageBuffer], mask: Mask, class_index: int = 0
) -> Generator[Mask, None, None]:
    """Yield a proposed outline for each of `frames` after the first, until a cut or until the outline vanishes.

    Optical flow moves the outline. The model's logits then adjust it, in proportion to how poorly the two frames
    match and to how much of `mask` the model found. So a lesion that the model missed follows the flow alone, and a
    correction survives in steady video.

    Args:
        predictor: Any model. It runs once on each frame.
        frames: The outlined frame, then its neighbours in order of distance, forwards or backwards.
        mask: (H, W) bool: the outline in the first frame.
        class_index: The index of its class in `predictor.class_names`.

    Yields:
        (H, W) bool masks, none of them empty.

    Raises:
        UsageError: If `mask` does not have the first frame's size, or the model has no such class.
    """
    if not 0 <= class_index < len(predictor.classes):
        raise UsageError(f"class_index must be from 0 to {len(predictor.classes) - 1}, got {class_index}.")
    results = (predictor(frame, restore=False) for frame in frames)
    if (result := next(results, None)) is None:
        return
    if mask.shape != (shape := (result.buffer.height, result.buffer.width)):
        raise UsageError(f"mask must have the frame's shape {shape}, got {mask.shape}.")
    distances = _resize_to_grid(mask[result.field.slices].astype(np.float32)) - 0.5
    if not (distances > 0).any():
        return
    recall = float(np.mean(_resize_to_grid(result.logits[class_index])[distances > 0] > 0))
    previous = MotionFrame.from_crop(result.network_input, result.field)
    for result in results:
        current = MotionFrame.from_crop(result.network_input, result.field)
        if (motion := estimate_motion(previous, current)).is_cut:
            return
        radius = math.sqrt(np.count_nonzero(distances > 0) / math.pi)
        logits = _resize_to_grid(result.logits[class_index]).clip(-MAX_LOGIT, MAX_LOGIT)
        weight = recall * (1 - motion.similarity) ** 2 * radius
        distances, previous = motion.warp_map(_compute_signed_distances(distances)) + weight * logits, current
        proposal = np.zeros((result.buffer.height, result.buffer.width), bool)
        proposal[result.field.slices] = upsample_logits(distances, result.field) > 0
        if not proposal.any():
            return
        yield proposal


def _resize_to_grid(values: FloatMap) -> FloatMap:
    return resize_image(values, GRID_SIZE, GRID_SIZE)


def _compute_signed_distances(values: FloatMap) -> FloatMap:
    """Return each cell's distance to the zero level of `values`, positive inside.

    Cells on that level keep their values, or motion of under half a cell in each frame would be lost.
    """
    is_inside = values > 0
    inner, outer = (cv2.distanceTransform(each.view(np.uint8), cv2.DIST_L2, 3) for each in (is_inside, ~is_inside))
    distances = np.where(is_inside, inner - 0.5, 0.5 - outer).clip(-GRID_SIZE, GRID_SIZE)
    return np.where(np.abs(distances) < 0.5, values.clip(-1, 1), distances)
