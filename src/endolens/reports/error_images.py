"""A frame with its false positives in striped red and its false negatives in dotted green."""

import cv2
import numpy as np

from endolens.core.arrays import Mask, Pixels
from endolens.inference.redaction import redact_image
from endolens.media.field_of_view import find_field
from endolens.media.images import encode_image
from endolens.media.resizing import fit_size, resize_image
from endolens.metrics.maps import resize_mask

MAX_IMAGE_SIZE = 840
_PATTERN_SIZE = 300
"""The patterns and the outline are scaled so that they look the same at this size, whatever the frame's."""
_RED, _GREEN, _WHITE, _BLACK = (225, 20, 30), (30, 200, 80), (255, 255, 255), (0, 0, 0)


def render_error_image(image: Pixels, mask: Mask, truth: Mask, *, redact: bool = True) -> bytes:
    """Return a JPEG of the (H, W, 3) `image`, cropped to the field of view. The masks cover the frame, at any size."""
    field = find_field(image)
    size = fit_size(*field.size, MAX_IMAGE_SIZE)
    canvas = resize_image((redact_image(image) if redact else image)[field.slices], *size).copy()
    mask, truth = (
        resize_mask(resize_mask(pixels, image.shape[1], image.shape[0])[field.slices], *size)
        for pixels in (mask, truth)
    )
    scale = max(1, round(max(size) / _PATTERN_SIZE))
    rows, columns = np.arange(size[1], dtype=np.int16)[:, None], np.arange(size[0], dtype=np.int16)
    stripes, dots = (rows + columns) % (8 * scale) < 2 * scale, (rows // scale % 7 < 3) & (columns // scale % 7 < 3)
    for area, colour, pattern, pen in ((mask & ~truth, _RED, stripes, _WHITE), (truth & ~mask, _GREEN, dots, _BLACK)):
        indices = np.nonzero(area)
        canvas[indices] = np.where(pattern[indices][:, None], pen, 0.35 * canvas[indices] + 0.65 * np.array(colour))
    contours = cv2.findContours(truth.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    for colour, thickness in ((_BLACK, 3), (_WHITE, 1)):
        cv2.drawContours(canvas, contours, -1, colour, thickness * scale, cv2.LINE_AA)
    return encode_image(canvas, ".jpg", quality=85)
