"""Glare: the scope's own light, reflected by wet tissue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from endolens.degradation.canvas import Canvas
from endolens.degradation.effects.base import Effect, Float, Seed, make_column_tensors


@dataclass(frozen=True)
class Glare(Effect):
    """One patch of added light: a blurred disc, which may have a ragged edge and a wide halo."""

    x: Float
    y: Float
    radius: Float
    softness: Float
    """The σ of the blur on its edge."""
    brightness: Float
    halo: Float = 0.0
    raggedness: Float = 0.0
    sheen: Float = 0.0
    """From 0 to 1, how much the light follows the tissue's own brightness and so keeps its texture."""
    seed: Seed = 0

    def scale_severity(self, severity: float) -> Self:
        # Past white, more light shows only as a larger patch.
        return replace(self, brightness=self.brightness * severity, radius=self.radius * max(severity, 1) ** 0.5)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        rows = [(g.x, g.y, g.radius, g.softness, g.brightness, g.halo, g.raggedness, g.sheen) for g in effects]
        x, y, radius, softness, brightness, halo, raggedness, sheen = make_column_tensors(images, rows)
        canvas, seeds = Canvas(images, 88), [glare.seed for glare in effects]
        if any(glare.raggedness for glare in effects):
            radius = radius * (
                1 + raggedness * (1.4 * canvas.make_noise(seeds, 6) + 0.6 * canvas.make_noise(seeds, 15) - 1)
            )
        disc = ((radius - canvas.compute_distance(x, y)) * canvas.cells + 0.5).clamp_(0, 1)
        light = canvas.blur_pattern(disc, softness)
        if any(glare.halo for glare in effects):
            light = torch.lerp(light, canvas.blur_pattern(disc, softness + 0.1), halo)
        light = canvas.upsample_pattern(light * brightness)
        if any(glare.sheen for glare in effects):
            light = light * (images[:, 1:2] * 2.5 - 1).mul_(sheen).add_(1)
        return (images + light).clamp_(0, 1)


@dataclass(frozen=True)
class Reflections(Effect):
    """Clusters of small, sharp highlights on well-lit tissue."""

    amount: Float
    """From 0 for none; 0.4 is many."""
    seed: Seed

    def scale_severity(self, severity: float) -> Self:
        return replace(self, amount=self.amount * severity**0.5)

    @classmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        (amount,) = make_column_tensors(images, [(effect.amount,) for effect in effects])
        canvas, seeds = Canvas(images, 176), [effect.seed for effect in effects]
        ripples = 0.4 * canvas.make_noise(seeds, 40) + 0.6 * canvas.make_noise(seeds, 100)
        facing = canvas.upsample_pattern(ripples.clamp_(0, 1) * canvas.make_noise(seeds, 5).clamp_(0, 1))
        lit = (images.amax(1, keepdim=True) * 1.6).clamp_(max=1)  # the dark lumen reflects nothing
        return torch.lerp(images, images.new_ones(()), (facing * lit + (amount - 1)).mul_(9).clamp_(0, 1))
