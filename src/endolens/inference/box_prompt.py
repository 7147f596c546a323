"""The outline of the object in a box that a person drew, from any segmentation model and with no prompt training."""

import math

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Mask, Pixels
from endolens.core.errors import UsageError
from endolens.inference.predictor import Predictor
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.field_of_view import detect_field_of_view
from endolens.results.findings import upsample_logits

CONTEXT_SCALE = 2.5
"""The size of the network's crop, relative to the box."""
MIN_POSITIVE_FRACTION = 0.3
"""If less of the box has positive logits, all logits are raised until this much does."""
PRIOR_WEIGHT = 5
"""The logit that is added at the box's centre. It falls to 0 on the inscribed ellipse, and is negative outside it."""
_SAMPLE_SIZE = 64


def outline_box(predictor: Predictor, image: Pixels | ImageBuffer, box: Box, class_index: int = 0) -> Mask:
    """Return the outline of the object that `box` encloses, even if the model would not have reported it.

    Where the model does not respond at all, the result approaches the box's inscribed ellipse.

    Args:
        predictor: Any model. Its threshold and minimum confidence are not used.
        image: (H, W, 3) RGB uint8, or a frame's buffer.
        box: (x0, y0, x1, y1) in pixels, with x1 and y1 exclusive. It is clipped to the image.
        class_index: The index of the object's class in `predictor.class_names`.

    Returns:
        (H, W) bool: one connected region inside `box`.

    Raises:
        UsageError: If `box` covers no pixel of `image`, or the model has no such class.
    """
    buffer = image if isinstance(image, ImageBuffer) else RgbBuffer(image)
    x0, y0, x1, y1 = map(round, box)
    clipped = Box(max(x0, 0), max(y0, 0), min(x1, buffer.width), min(y1, buffer.height))
    if min(clipped.size) < 1:
        raise UsageError(f"box must cover a pixel of the {buffer.width}x{buffer.height} image, got {tuple(box)}.")
    logits = predict_box_logits(predictor, buffer, clipped, class_index)
    sample = cv2.resize(logits, (_SAMPLE_SIZE, _SAMPLE_SIZE))
    offset = min(float(np.quantile(sample, 1 - MIN_POSITIVE_FRACTION)), 0)
    x, y = ((2 * np.arange(length, dtype=np.float32) + 1) / length - 1 for length in clipped.size)
    scores = logits - offset + PRIOR_WEIGHT * (1 - x**2 - y[:, None] ** 2)
    mask = np.zeros((buffer.height, buffer.width), bool)
    mask[clipped.slices] = _select_largest_region(scores >= min(0, scores.max()))
    return mask


def predict_box_logits(predictor: Predictor, buffer: ImageBuffer, box: Box, class_index: int) -> FloatMap:
    """Run the network on a crop around `box`, and return the logits of `class_index` at each pixel of `box`."""
    if not 0 <= class_index < len(predictor.classes):
        raise UsageError(f"class_index must be from 0 to {len(predictor.classes) - 1}, got {class_index}.")
    field = (predictor.crop and detect_field_of_view(buffer)) or Box.from_size(buffer.width, buffer.height)
    min_length = 0.8 * math.sqrt(box.area)  # limits the crop's aspect ratio
    x0, x1 = _expand_range(box.x0, box.x1, min_length, field.x0, field.x1)
    y0, y1 = _expand_range(box.y0, box.y1, min_length, field.y0, field.y1)
    crop, size = Box(x0, y0, x1, y1), predictor.info.input_size
    outputs = predictor.runtime.run(buffer.crop_and_resize(crop, size, size), restore=False, alone=True)
    return upsample_logits(outputs.logits[class_index], crop, slice(box.x0 - x0, box.x1 - x0))[
        box.y0 - y0 : box.y1 - y0
    ]


def _expand_range(start: int, stop: int, min_length: float, field_start: int, field_stop: int) -> tuple[int, int]:
    """Return the crop's range on one axis. It contains `start` to `stop`, and otherwise stays inside the field."""
    lower, upper = min(field_start, start), max(field_stop, stop)
    length = min(upper - lower, round(CONTEXT_SCALE * max(stop - start, min_length)))
    crop_start = min(max((start + stop - length) // 2, lower), upper - length)
    return crop_start, crop_start + length


def _select_largest_region(mask: Mask) -> Mask:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return np.asarray(labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax())
