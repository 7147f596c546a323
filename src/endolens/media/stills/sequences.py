"""Multi-page and animated image files, read as video."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from endolens.core.errors import FileError
from endolens.media.buffers import Frame, RgbBuffer
from endolens.media.images import DECODING_ERRORS, check_image_size, decode_frame, list_frame_indices, open_image
from endolens.media.resizing import resize_image
from endolens.media.stills.bit_depth import infer_white_level
from endolens.media.stills.high_bit_depth import read_high_bit_depth_image

_PAGE_DURATION_MS = 40
_BROWSER_DURATION_MS = 100
"""The duration that browsers use for an animation frame that declares 0."""


class ImageSequenceReader:
    """The frames of the file at `path`, each resized to the first. Iteration sets `decode_error`."""

    pixel_aspect = Fraction(1)

    def __init__(self, path: Path) -> None:
        self.path, self.decode_error = path, ""
        with open_image(path) as image:
            self._indices = list_frame_indices(image)
            self.frame_count = len(self._indices)
            image.seek(self._indices[0])
            image.load()  # WebP and AVIF give a frame's duration only once it is decoded
            self.frame_rate = Fraction(1000 / _get_duration_ms(image)).limit_denominator(1001)

    def __iter__(self) -> Iterator[Frame]:
        decoded_count, time_ms, size = 0, 0.0, None
        try:
            white_level = self._infer_white_level()
            with open_image(self.path) as image:
                for _ in self._seek_frames(image):
                    pixels = decode_frame(image, self.path, white_level)
                    size = size or (pixels.shape[1], pixels.shape[0])
                    yield Frame(RgbBuffer(resize_image(pixels, *size)), decoded_count, time_ms / 1000)
                    decoded_count, time_ms = decoded_count + 1, time_ms + _get_duration_ms(image)
        except FileError as error:
            if not decoded_count:
                raise
            self.decode_error = f"frame {decoded_count} cannot be read: {error.cause}"

    def _seek_frames(self, image: Image.Image, start: int = 0) -> Iterator[int]:
        for index in self._indices[start:]:
            image.seek(index)
            check_image_size(self.path, *image.size)
            yield index

    def _infer_white_level(self) -> int | None:
        """Return one level for all pages, so that a dark page stays dark, or None if the first has 8 bits."""
        with open_image(self.path) as image:
            image.seek(self._indices[0])
            if not (first_page := read_high_bit_depth_image(image, self.path)):
                return None
            return infer_white_level(chain([first_page.color], self._read_deep_colors(image)), first_page.min_bit_depth)

    def _read_deep_colors(self, image: Image.Image) -> Iterator[NDArray[Any]]:
        """Yield the color samples of each page after the first."""
        with suppress(FileError, *DECODING_ERRORS):  # `__iter__` reports the damaged page
            for _ in self._seek_frames(image, 1):
                if page := read_high_bit_depth_image(image, self.path):
                    yield page.color


def _get_duration_ms(image: Image.Image) -> float:
    if image.format in ("GIF", "PNG", "WEBP", "AVIF"):
        return image.info.get("duration") or _BROWSER_DURATION_MS
    return _PAGE_DURATION_MS
