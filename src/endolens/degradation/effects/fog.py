"""Fog and smoke: scattered light between the lens and the tissue."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from endolens.degradation.canvas import Canvas
from endolens.degradation.effects.base import Effect, Float, Seed, make_column_tensors, to_device

PAPER_SIZE = 224
"""The image size for which the EndoCaver authors give their lengths in pixels."""


@dataclass(frozen=True)
class Fog(Effect):
    """An even haze with clouds in it. Amounts are optical depths: a depth d lets exp(-d) of the tissue through."""

    haze: Float
    clouds: Float
    detail: Float
    """0 for the broad patches of a misted lens, 1 for the wisps of smoke."""
    red: Float
    green: Float
    blue: Float
    seed: Seed
    linear_fields = ("haze", "clouds")

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        haze, clouds, detail = make_column_tensors(images, [(fog.haze, fog.clouds, fog.detail) for fog in effects])
        colour = to_device([(fog.red, fog.green, fog.blue) for fog in effects], images)[:, :, None, None]
        canvas, seeds = Canvas(images, 64), [fog.seed for fog in effects]
        wisps = (
            0.6 * canvas.make_noise(seeds, 7)
            + 0.28 * canvas.make_noise(seeds, 13)
            + 0.12 * canvas.make_noise(seeds, 27)
        )
        depth = haze + clouds * torch.lerp(canvas.make_noise(seeds, 3), wisps, detail).clamp(min=0)
        return torch.lerp(colour, images, canvas.upsample_pattern((-depth).exp())).clamp_(0, 1)


@dataclass(frozen=True)
class Smoke(Fog):
    """Fog that reflections shine through, since they are far brighter than the white that the sensor records."""

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        reflecting = (images.amin(1, keepdim=True) - 0.65).mul_(4).clamp_(0, 1)
        return torch.maximum(super().apply(images, effects), images * reflecting)


@dataclass(frozen=True)
class DiscFog(Effect):
    """The EndoCaver authors' fog: faint white discs, scattered in rounds over a growing box."""

    diameter: Annotated[Float, Field(ge=0.05, le=0.5)]
    opacity: Float
    seed: Seed
    linear_fields = ("opacity",)

    def _sample_centres(self) -> list[tuple[float, float]]:
        rng, size = random.Random(self.seed), self.diameter
        half_width, half_height, per_round = 2 * size, size, round(size * PAPER_SIZE) // 10
        centres: list[tuple[float, float]] = []
        count = per_round
        while half_height < 0.5 + size:
            for _ in range(count):
                x, y = (0.5 + rng.uniform(-1, 1) * (half - size / 2) for half in (half_width, half_height))
                centres.append((x, y))
            half_width, half_height, count = half_width + 1.5 * size, half_height + 1.5 * size, count + per_round
        return centres

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        diameter, opacity = make_column_tensors(images, [(fog.diameter, fog.opacity) for fog in effects])
        discs = [fog._sample_centres() for fog in effects]
        max_count, off_canvas = max(map(len, discs)), (-9.0, -9.0)
        padded = to_device([row + [off_canvas] * (max_count - len(row)) for row in discs], images)
        canvas = Canvas(images, 96)
        distance = canvas.compute_distance(*padded[:, :, None, None].unbind(-1))
        layers = ((diameter / 2 - distance) * canvas.cells + 0.5).clamp_(0, 1).sum(1, keepdim=True)
        return torch.lerp(images.new_ones(()), images, canvas.upsample_pattern((1 - opacity).clamp(0, 1) ** layers))
