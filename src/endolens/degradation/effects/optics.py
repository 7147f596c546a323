"""Blur and lens distortion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import StrictBool
from torch import Tensor

from endolens.degradation.canvas import compute_cell_centres
from endolens.degradation.effects.base import Effect, Float, make_column_tensors
from endolens.degradation.kernels import convolve_images


@dataclass(frozen=True)
class Blur(Effect):
    """Straight motion, disc defocus and Gaussian softness, as one point-spread function."""

    motion: Float = 0.0
    """The length of the streak."""
    angle_rad: Float = 0.0
    defocus: Float = 0.0
    """The radius of the disc."""
    softness: Float = 0.0
    """The Gaussian's σ."""
    shift_x: Float = 0.0
    """How far the kernel is off centre. This shifts the image relative to its mask."""
    shift_y: Float = 0.0
    linear_light: StrictBool = False
    """Mix light as a lens does, not pixel values, so that reflections spread into bright streaks and discs."""
    linear_fields = ("motion", "defocus", "softness", "shift_x", "shift_y")

    def __post_init__(self) -> None:
        if min(self.motion, self.defocus, self.softness) < 0 or self.kernel_radius > 0.5:
            raise ValueError(f"blur lengths must be >= 0, with a kernel radius <= 0.5, got {self}")

    @property
    def kernel_radius(self) -> float:
        return self.motion / 2 + self.defocus + 3 * self.softness + max(abs(self.shift_x), abs(self.shift_y))

    @property
    def variant(self) -> bool:
        return self.linear_light

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        light = _to_linear_light(images) if effects[0].linear_light else images
        light = convolve_images(light, _create_kernels(images, effects))
        # The floor keeps the square root from magnifying the transform's rounding in black areas.
        return light.clamp_(1e-6, 1).sqrt_() if effects[0].linear_light else light.clamp_(0, 1)


def _to_linear_light(images: Tensor) -> Tensor:
    """Undo the display gamma. What the sensor clipped to white was brighter than white."""
    clipped = images.amin(1, keepdim=True).sub_(0.9).clamp_(min=0)
    return images.square().add_(clipped, alpha=10)


def _create_kernels(images: Tensor, blurs: Sequence[Blur]) -> Tensor:
    """Return the (B, 1, K, K) point-spread functions, each centred on the middle pixel."""
    size = min(images.shape[-2:])
    half = math.ceil(max(blur.kernel_radius for blur in blurs) * size) + 1
    lengths = [[size * v for v in (b.motion, b.defocus, b.softness, b.shift_x, b.shift_y)] for b in blurs]
    motion, defocus, sigma, shift_x, shift_y = make_column_tensors(images, lengths)
    cos, sin = make_column_tensors(images, [(math.cos(blur.angle_rad), math.sin(blur.angle_rad)) for blur in blurs])
    axis = torch.arange(-half, half + 1, device=images.device, dtype=images.dtype)
    x, y = axis - shift_x, axis[:, None] - shift_y
    to_streak = torch.hypot(((x * cos + y * sin).abs() - motion / 2).clamp(min=0), y * cos - x * sin)
    kernel = (defocus + 1 - to_streak).clamp(0, 1)
    if any(blur.softness for blur in blurs):
        gaussian = (-0.5 * ((axis[:, None] - axis) / sigma.clamp(min=1e-3)).square()).clamp(min=-30).softmax(-1)
        kernel = gaussian @ kernel @ gaussian.mT
    return kernel / kernel.sum((2, 3), keepdim=True)


@dataclass(frozen=True)
class Distortion(Effect):
    """Radial lens distortion with k1 = k2 = `k`. It shifts the image relative to its mask."""

    k: Float
    linear_fields = ("k",)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        (k,) = make_column_tensors(images, [(effect.k,) for effect in effects])
        y, x = (
            compute_cell_centres(images.shape[2], images)[:, None] - 0.5,
            compute_cell_centres(images.shape[3], images) - 0.5,
        )
        squared = x.square() + y.square()
        stretch = 2 + 2 * k[:, 0] * (squared + squared.square())
        grid = torch.stack([x * stretch, y * stretch], -1)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
