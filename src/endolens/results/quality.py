"""Readings of what obscures a field of view: blur, fog, glare, darkness, stool and red-out."""

from typing import NamedTuple

import cv2
import numpy as np

from endolens.core.arrays import Pixels
from endolens.media.resizing import resize_image

ANALYSIS_SIZE = 176
MARGIN = ANALYSIS_SIZE // 8
"""Excludes the corners of a round or octagonal image."""
SAMPLE_STRIDE = 3
"""Colour and brightness are read on this pixel grid."""
TILE_COUNT = 4
"""Per axis. Blur and fog use the median tile, so that text or an inset cannot dominate them."""
QUALITY_LIMITS = {"darkness": 0.6, "glare": 0.15, "red_out": 0.15, "stool": 0.25, "fog": 0.42, "blur": 0.7}
"""In the order in which they are checked. Blur is last, since the other problems also raise it."""
MIN_TEXTURE = 0.005
"""The band-pass contrast, relative to the local brightness, below which a pixel is featureless."""


class Quality(NamedTuple):
    """Each reading is from 0, for none, to 1."""

    blur: float
    fog: float
    glare: float
    darkness: float
    stool: float
    red_out: float

    @property
    def problem(self) -> str | None:
        """The first reading above its limit, such as "blur" or "red-out", or None if the view is usable."""
        names = (name for name, limit in QUALITY_LIMITS.items() if getattr(self, name) > limit)
        return next((name.replace("_", "-") for name in names), None)


def measure_quality(image: Pixels) -> Quality:
    """Return the readings of a field of view, given as an (S, S, 3) RGB uint8 array."""
    size = ANALYSIS_SIZE, ANALYSIS_SIZE
    # `resize_image` would first upsample a smaller image, which would raise the blur reading.
    resized = cv2.resize(image, size) if len(image) <= 2 * ANALYSIS_SIZE else resize_image(image, *size)
    center = resized[MARGIN:-MARGIN, MARGIN:-MARGIN]
    detail_plane = cv2.extractChannel(center, 1).astype(np.float32)  # green shows the vessels, and seldom clips
    samples = np.ascontiguousarray(center[::SAMPLE_STRIDE, ::SAMPLE_STRIDE])
    red, green, blue = cv2.split(samples.astype(np.float32))
    min_channel, max_channel = cv2.min(cv2.min(red, green), blue), cv2.max(cv2.max(red, green), blue)
    luma, is_lit = cv2.cvtColor(samples, cv2.COLOR_RGB2GRAY), max_channel > 40
    is_featureless = is_lit & (_compute_texture(detail_plane)[::SAMPLE_STRIDE, ::SAMPLE_STRIDE] < MIN_TEXTURE)
    is_red = (min_channel < 0.4 * max_channel) & (green < 0.65 * red) & (red > 60)
    return Quality(
        blur=min(1.0, _measure_edge_blur(detail_plane) + _compute_fraction(is_featureless) / 2),
        fog=_measure_fog(min_channel, max_channel),
        glare=_compute_fraction(luma > 235),
        darkness=_compute_fraction(luma < 50),
        stool=_measure_stool(red, green, blue, is_lit),
        red_out=_compute_fraction(is_featureless & is_red),
    )


def _compute_fraction(mask: np.ndarray) -> float:
    return float(np.count_nonzero(mask) / mask.size)


def _compute_texture(plane: np.ndarray) -> np.ndarray:
    """Return the local mean of the absolute difference of Gaussians, over the local brightness."""
    band = cv2.absdiff(cv2.GaussianBlur(plane, (5, 5), 0.8), cv2.GaussianBlur(plane, (13, 13), 2))
    return cv2.blur(cv2.divide(band, cv2.blur(plane + 20, (13, 13))), (9, 9))


def _measure_stool(red: np.ndarray, green: np.ndarray, blue: np.ndarray, is_lit: np.ndarray) -> float:
    """Return the fraction of pixels that are yellower than the frame's mucosa, whose tone depends on the scope.

    Bile absorbs mostly blue, and blood both green and blue. The threshold is bounded, for frames that are all stool.
    """
    is_valid = is_lit & (red > 0.9 * green) & (red < 235)  # a clipped red channel turns mucosa yellow
    if not is_valid.any():
        return 0.0
    log_red, log_green, log_blue = (np.log(plane + 4) for plane in (red, green, blue))
    yellowness = (log_green - log_blue) - 2 * (log_red - log_green)
    values = np.sort(yellowness[is_valid])
    threshold = min(max(values[int(0.15 * len(values))] + 0.5, -0.3), 0)
    return _compute_fraction(is_valid & (yellowness > threshold) & (blue < 0.57 * red))


def _measure_fog(min_channel: np.ndarray, max_channel: np.ndarray) -> float:
    """Return the median over the tiles of the dark channel, divided by the tile's mean brightness."""
    tile_minima = min_channel.reshape(TILE_COUNT, len(min_channel) // TILE_COUNT, TILE_COUNT, -1).min(axis=(1, 3))
    return _get_median_tile(tile_minima / (_average_tiles(max_channel) + 1))


def _measure_edge_blur(plane: np.ndarray) -> float:
    """Return 1 minus the ratio of fine to coarse detail, on the worse axis, since motion blur is directional."""
    blur = 0.0
    for oriented in (plane, cv2.transpose(plane)):
        fine, coarse = (_compute_tile_energy(oriented, stride) for stride in (2, 6))
        blur = max(blur, 1 - _get_median_tile(np.sqrt(fine / (coarse + 10))))
    return blur


def _compute_tile_energy(plane: np.ndarray, stride: int) -> np.ndarray:
    """Return each tile's mean squared second difference between rows that are `stride` apart."""
    kernel = np.zeros((2 * stride + 1, 1), np.float32)
    kernel[::stride, 0] = 1, -2, 1
    return _average_tiles(np.square(cv2.filter2D(plane, -1, kernel)))


def _average_tiles(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, (TILE_COUNT, TILE_COUNT), interpolation=cv2.INTER_AREA)


def _get_median_tile(tiles: np.ndarray) -> float:
    return float(np.sort(tiles, axis=None)[tiles.size // 2])
