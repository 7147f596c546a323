"""Exposure and noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from endolens.degradation.effects.base import Effect, Float, Seed, make_column_tensors


@dataclass(frozen=True)
class Exposure(Effect):
    """gain · value + offset."""

    gain: Float
    offset: Float

    def scale_severity(self, severity: float) -> Self:
        return replace(self, gain=self.gain**severity, offset=self.offset * severity)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        gain, offset = make_column_tensors(images, [(effect.gain, effect.offset) for effect in effects])
        return (images * gain).add_(offset).clamp_(0, 1)


@dataclass(frozen=True)
class Noise(Effect):
    """Gaussian noise. It is drawn on the images' device, so a seed gives other values on another device type."""

    sigma: Float
    seed: Seed
    linear_fields = ("sigma",)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        values = images.new_empty(images.shape)
        generator = torch.Generator("cpu" if images.is_meta else images.device)
        for plane, noise in zip(values, effects, strict=True):
            plane.normal_(0, abs(noise.sigma), generator=generator.manual_seed(noise.seed))
        return values.add_(images).clamp_(0, 1)
