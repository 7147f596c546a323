"""The visible area of a single image under redaction: the scope's image, if it is classified as in-body."""

from endolens.core.arrays import Box, Pixels
from endolens.inference.scenes import LazyScene
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.field_of_view import detect_field_of_view
from endolens.media.layout.scope_area import ScopeArea, find_scope_area
from endolens.results.redaction import redact_buffer

MIN_CLASSIFIED_FRACTION = 0.7


def find_visible_area(buffer: ImageBuffer, in_body_box: Box) -> ScopeArea | None:
    """Return the area of `buffer` that may be shown, given that `in_body_box` was classified as in-body."""
    area = find_scope_area(buffer)
    if area and area.box.compute_intersection_area(in_body_box) < MIN_CLASSIFIED_FRACTION * area.box.area:
        # It may be another image, such as a room camera's.
        return area if LazyScene(buffer, area.box)().is_in_body else None
    return area


def classify_visible_area(buffer: ImageBuffer) -> ScopeArea | None:
    """Return the area that may be shown of a `buffer` that has no `Result`."""
    box = detect_field_of_view(buffer)
    return find_visible_area(buffer, box) if box and LazyScene(buffer, box)().is_in_body else None


def redact_image(pixels: Pixels) -> Pixels:
    """Return a redacted copy of an (H, W, 3) RGB uint8 array that has no `Result`."""
    buffer = RgbBuffer(pixels)
    return redact_buffer(buffer, classify_visible_area(buffer)).rgb
