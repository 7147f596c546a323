"""A decoded 4:2:0 video frame. It is analysed as RGB, and drawn on in its own planes."""

from functools import cache, cached_property
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from endolens.core.arrays import Box, FloatMap, Pixels
from endolens.media.buffers import Color, DrawFunction, ImageBuffer, add_resized_residual

FORMATS = ("yuv420p", "yuvj420p")
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
# The luma coefficients of red and blue, by AVColorSpace. As in FFmpeg, any other value means BT.601.
_LUMA_COEFFICIENTS = {1: (0.2126, 0.0722), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


@cache
def _build_yuv_matrix(colorspace: int, full_range: bool) -> NDArray[Any]:
    """The affine map from RGB to YUV, 3 by 4."""
    red, blue = _LUMA_COEFFICIENTS.get(colorspace, (0.299, 0.114))
    luma = np.array([red, 1 - red - blue, blue])
    luma_gain, chroma_gain, black = (1, 1, 0) if full_range else (219 / 255, 224 / 255, 16)
    return np.array(
        [
            [*luma * luma_gain, black],
            [*([0, 0, 1] - luma) / (2 - 2 * blue) * chroma_gain, 128],
            [*([1, 0, 0] - luma) / (2 - 2 * red) * chroma_gain, 128],
        ]
    )


class YuvBuffer(ImageBuffer):
    """An ImageBuffer over the planes of `frame`, which has one of FORMATS and an even width and height."""

    def __init__(self, frame: av.VideoFrame) -> None:
        self.frame, self.width, self.height = frame, frame.width, frame.height
        self._planes = [
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
            for plane in frame.planes
        ]
        self._to_yuv = _build_yuv_matrix(frame.colorspace, is_full_range(frame))

    @cached_property
    def rgb(self) -> Pixels:
        """FFmpeg's conversion, which PyAV and OpenCV also use. Other rounding would change the network's input."""
        converted = VideoReformatter().reformat(self.frame, format="rgb24", threads=1)
        return np.asarray(converted.to_ndarray(), np.uint8)

    def add_residual(self, box: Box, residual: FloatMap) -> ImageBuffer:
        copy = self._copy_frame()
        plane_residuals = cv2.split(cv2.transform(residual, self._to_yuv[:, :3]))
        for plane, plane_residual in zip(copy._crop_planes(box), plane_residuals, strict=True):
            add_resized_residual(plane, np.asarray(plane_residual, np.float32))
        return copy

    def draw_overlay(self, draw: DrawFunction, *, in_place: bool = False) -> ImageBuffer:
        copy = self if in_place else self._copy_frame()
        for plane, row, subsampling_shift in zip(copy._planes, self._to_yuv, (0, 1, 1), strict=True):

            def convert_color(color: Color, row: NDArray[Any] = row) -> tuple[float]:
                return (float(row @ (*color, 1)),)

            draw(plane, convert_color, subsampling_shift)
        return copy

    def _crop_planes(self, box: Box) -> list[Pixels]:
        luma, *chroma = self._planes
        chroma_box = Box(box.x0 // 2, box.y0 // 2, (box.x1 + 1) // 2, (box.y1 + 1) // 2)
        return [luma[box.slices], *(plane[chroma_box.slices] for plane in chroma)]

    def _copy_frame(self) -> "YuvBuffer":
        """The decoder keeps the original as a reference frame, so it must not be modified."""
        frame = av.VideoFrame(self.width, self.height, self.frame.format.name)
        frame.colorspace, frame.color_range = self.frame.colorspace, self.frame.color_range
        copy = YuvBuffer(frame)
        for target, source in zip(copy._planes, self._planes, strict=True):
            target[:] = source
        return copy


def is_full_range(frame: av.VideoFrame) -> bool:
    """Return whether the luma of `frame` spans 0..255, and not 16..235."""
    return frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
