"""A coarse grid over an image. Smooth patterns are computed on it and upsampled, which is far cheaper."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.degradation.effects.base import to_device
from endolens.degradation.kernels import resize_bilinear


class Canvas:
    """`cells` square cells along the shorter edge of `images`. `x` and `y` are their centres, in units of it."""

    def __init__(self, images: Tensor, cells: int) -> None:
        self._images = images
        height, width = images.shape[-2:]
        size = min(height, width)
        self.cells = min(cells, size)
        self.width, self.height = width / size, height / size
        self.shape = self._get_shape(self.cells)
        self.y = compute_cell_centres(self.shape[0], images)[:, None] * self.height
        self.x = compute_cell_centres(self.shape[1], images) * self.width

    def _get_shape(self, cells: int) -> tuple[int, int]:
        height, width = self._images.shape[-2:]
        return min(round(cells * self.height), height), min(round(cells * self.width), width)

    def compute_distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Return each cell's distance to points given as fractions of the width and height."""
        return ((self.x - x * self.width).square() + (self.y - y * self.height).square()).sqrt_()

    def make_noise(self, seeds: Sequence[int], cells: int) -> Tensor:
        """Return (B, 1, h, w) smooth noise in about 0..1, with `cells` knots along the shorter edge."""
        knots = np.stack([np.random.default_rng([seed, cells]).random((1, *self._get_shape(cells))) for seed in seeds])
        rows, columns = (
            _make_cubic_matrix(*sizes, self._images.device) for sizes in zip(knots.shape[-2:], self.shape, strict=True)
        )
        return rows @ to_device(knots, self._images) @ columns.T

    def blur_pattern(self, pattern: Tensor, sigma: Tensor) -> Tensor:
        """Return each image's (B, 1, h, w) `pattern` blurred with its own Gaussian `sigma`."""
        rows, columns = (
            (-0.5 * ((axis[:, None] - axis) / sigma.clamp(min=1e-4)).square()).clamp_(min=-30).softmax(-1)
            for axis in (self.y[:, 0], self.x)
        )
        return rows @ pattern @ columns.mT

    def upsample_pattern(self, pattern: Tensor) -> Tensor:
        """Return (B, 1, h, w) `pattern` at the size of the images."""
        return resize_bilinear(pattern, self._images.shape[-2:])


def compute_cell_centres(count: int, like: Tensor) -> Tensor:
    """Return the centres of `count` equal intervals of 0..1, with the device and dtype of `like`."""
    return torch.linspace(0.5 / count, 1 - 0.5 / count, count, device=like.device, dtype=like.dtype)


@lru_cache(128)
def _make_cubic_matrix(knot_count: int, cell_count: int, device: torch.device) -> Tensor:
    """Cubic interpolation along one axis as a matrix: two products beat the 2-D routine several times over."""
    identity = torch.eye(knot_count, device=device)
    return F.interpolate(identity[None, None], size=(cell_count, knot_count), mode="bicubic")[0, 0]
