"""Recording artefacts: JPEG compression and low resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from typing import Annotated, Self

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from endolens.degradation.effects.base import Effect, Float, to_device
from endolens.degradation.kernels import resize_bilinear

_TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_TO_RGB = _TO_YCC.inverse()


@dataclass(frozen=True)
class Compression(Effect):
    """JPEG's loss: halved colour resolution and quantised 8×8 blocks."""

    coarseness: Float
    """The factor on JPEG's standard tables: 1 at quality 50."""
    linear_fields = ("coarseness",)

    @classmethod
    def from_quality(cls, quality: float) -> Self:
        """Return the effect of libjpeg's `quality`, from 1 to 100."""
        return cls(50 / quality if quality < 50 else 2 - quality / 50)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        return _simulate_jpeg(images, [effect.coarseness for effect in effects])


@dataclass(frozen=True)
class LowResolution(Effect):
    """Shrunk by `scale`, compressed at that size unless `coarseness` is 0, and enlarged again."""

    scale: Annotated[Float, Field(gt=0, le=1)]
    coarseness: Float = 0.0

    @property
    def variant(self) -> tuple[float, bool]:
        return self.scale, self.coarseness > 0

    def scale_severity(self, severity: float) -> Self:
        return replace(self, scale=self.scale**severity, coarseness=self.coarseness * severity)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        size = [max(1, round(length * effects[0].scale)) for length in images.shape[-2:]]
        small = F.interpolate(images, size=size, mode="bilinear", antialias=True)
        if effects[0].coarseness > 0:
            small = _simulate_jpeg(small, [effect.coarseness for effect in effects])
        return resize_bilinear(small, images.shape[-2:]).clamp_(0, 1)


def mix_channels(matrix: Tensor, images: Tensor) -> Tensor:
    """Return (..., 3, H, W) `images` with each colour multiplied by `matrix`, which may have batch dimensions."""
    return (matrix.expand(*images.shape[:-3], -1, -1) @ images.flatten(-2)).unflatten(-1, images.shape[-2:])


def _simulate_jpeg(images: Tensor, coarseness: Sequence[float]) -> Tensor:
    height, width = images.shape[-2:]
    if height % 16 or width % 16:
        images = F.pad(images, [0, -width % 16, 0, -height % 16], mode="replicate")
    steps = (torch.tensor(coarseness)[:, None, None] * _load_quantisation_tables()).round().clamp(1, 255) / 255
    steps = to_device(steps, images)[:, :, None, None]
    planes = mix_channels(to_device(_TO_YCC, images), images)
    chroma = _quantise_blocks(_downsample_planes(planes[:, 1:]), steps[:, 1:])
    planes[:, :1] = _quantise_blocks(planes[:, :1] - 128 / 255, steps[:, :1]) + 128 / 255
    planes[:, 1:] = resize_bilinear(chroma, planes.shape[-2:])
    return mix_channels(to_device(_TO_RGB, images), planes)[..., :height, :width].clamp_(0, 1)


def _downsample_planes(planes: Tensor) -> Tensor:
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]).div_(4)


def _quantise_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    basis = to_device(_make_dct_basis(), planes)
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4).flatten(4)
    blocks = (blocks @ basis.T).div_(steps).round_().mul_(steps) @ basis
    return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(planes.shape)


@cache
def _make_dct_basis() -> Tensor:
    n = torch.arange(8.0)
    rows = torch.cos((2 * n + 1) * n[:, None] * math.pi / 16) * torch.where(n == 0, 8**-0.5, 0.5)[:, None]
    return torch.kron(rows, rows)


@cache
def _load_quantisation_tables() -> Tensor:
    """(2, 64): the luma and chroma steps that libjpeg writes at quality 50."""
    file = BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=50)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return torch.tensor([tables[0], tables[1]], dtype=torch.float32)
