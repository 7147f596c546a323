"""A frame's pixels in RGB or YUV, behind the few operations that prediction needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Pixels
from endolens.media.resizing import resize_image

Color = tuple[int, int, int]
DrawFunction = Callable[[Pixels, Callable[[Color], tuple[float, ...]], int], None]
"""Called per plane with the plane, a function from RGB to its values, and log2 of its subsampling factor."""


class ImageBuffer(ABC):
    """An image of `width` by `height` pixels. Video stays in YUV, so that encoding an output needs no conversion."""

    width: int
    height: int

    @property
    @abstractmethod
    def rgb(self) -> Pixels:
        """(height, width, 3) uint8 RGB."""

    def subsample(self, step: int) -> Pixels:
        """Return the RGB values of every `step`th pixel of every `step`th row."""
        return np.take(self.rgb[::step], np.arange(0, self.width, step), axis=1)

    def crop_and_resize(self, box: Box, width: int, height: int) -> Pixels:
        """Return the pixels in `box` as (`height`, `width`, 3) uint8 RGB."""
        return resize_image(self.rgb[box.slices], width, height)

    @abstractmethod
    def add_residual(self, box: Box, residual: FloatMap) -> "ImageBuffer":
        """Return a copy with the (h, w, 3) RGB `residual`, in 8-bit levels, resized to `box` and added."""

    @abstractmethod
    def draw_overlay(self, draw: DrawFunction, *, in_place: bool = False) -> "ImageBuffer":
        """Return a copy on which `draw` was called. `in_place` skips the copy; use it only before `rgb` is read."""


class RgbBuffer(ImageBuffer):
    """An ImageBuffer over an (H, W, 3) uint8 RGB array, which it does not copy."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.height, self.width = pixels.shape[:2]

    @property
    def rgb(self) -> Pixels:
        return self._pixels

    def add_residual(self, box: Box, residual: FloatMap) -> ImageBuffer:
        pixels = self._pixels.copy()
        add_resized_residual(pixels[box.slices], residual)
        return RgbBuffer(pixels)

    def draw_overlay(self, draw: DrawFunction, *, in_place: bool = False) -> ImageBuffer:
        pixels = self._pixels if in_place else self._pixels.copy()
        draw(pixels, lambda color: color, 0)
        return RgbBuffer(pixels)


def add_resized_residual(target: Pixels, residual: FloatMap) -> None:
    """Resize `residual` to `target` and add it in place, saturating. Resizing is faster in uint8, offset by 128."""
    height, width = target.shape[:2]
    step = max(1, cv2.norm(residual, cv2.NORM_INF) / 127)
    quantized_residual = cv2.addWeighted(residual, 1 / step, residual, 0, 128, dtype=cv2.CV_8U)
    cv2.addWeighted(target, 1, resize_image(quantized_residual, width, height), step, -128 * step, dst=target)


@dataclass(frozen=True)
class Frame:
    """A decoded video frame, with its index and its time in seconds from the first frame."""

    buffer: ImageBuffer
    index: int
    time_s: float
