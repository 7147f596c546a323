"""Augmentation of light and colour, in place. An image of six channels is two RGB images, which get the same change."""

from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.degradation.effects.base import make_column_tensors, to_device
from endolens.degradation.effects.compression import mix_channels


def jitter_lighting(image: Tensor, rng: Random) -> None:
    """Uneven light, a shift of hue, and the edge enhancement that video processors add."""

    def sample_or_zero(probability: float, low: float, high: float) -> float:
        return rng.uniform(low, high) * (rng.random() < probability)

    parameters = [
        (sample_or_zero(0.4, 0, 0.5), sample_or_zero(0.3, -0.3, 1.5), sample_or_zero(0.3, -0.15, 0.3))
        for _ in range(len(image))
    ]
    unevenness, sharpening, hue_shift = make_column_tensors(image, parameters)
    control_points = to_device([[rng.uniform(-1, 0.6) for _ in range(9)] for _ in range(len(image))], image).view(
        -1, 1, 3, 3
    )
    light = F.interpolate(1 + control_points * unevenness, image.shape[2:], mode="bicubic", align_corners=True)
    for rgb in image.split(3, dim=1):
        rgb.lerp_(F.avg_pool2d(rgb, 3, 1, 1, count_include_pad=False), -sharpening)
        rgb[:, 1:2].lerp_(rgb[:, :1], hue_shift)
        rgb.mul_(light).clamp_(0, 1)


def jitter_color(image: Tensor, rng: Random) -> None:
    """Transfer the tint of the previous sample, then change saturation, white balance, brightness and gamma."""
    changes = [_sample_color_change(rng) for _ in range(len(image))]
    matrix = to_device([matrix for matrix, _ in changes], image)
    gamma, transfers_tint = make_column_tensors(image, [(gamma, rng.random() < 0.4) for _, gamma in changes])
    mean = image[:, :3, ::8, ::8].mean((2, 3)) + 1e-3
    tint = mean / mean.mean(1, keepdim=True)
    matrix = matrix * (tint.roll(1, 0) / tint)[:, None] ** transfers_tint[:, 0]
    chunk_size = 1 if image.is_cpu else len(image)  # one image fits in a CPU's cache
    for chunk, mix, power in zip(*(t.split(chunk_size) for t in (image, matrix, gamma)), strict=True):
        for rgb in chunk.split(3, dim=1):
            # exp(log) is several times as fast as pow, and the floor keeps both off their slow paths.
            torch.exp(mix_channels(mix, rgb).clamp_(1e-12, 1).log_().mul_(power), out=rgb)


def _sample_color_change(rng: Random) -> tuple[list[list[float]], float]:
    """Return a 3 × 3 matrix on RGB, and a gamma."""
    is_changed = rng.random() < 0.75
    saturation, brightness, gamma = (
        rng.uniform(*bounds) if is_changed else 1 for bounds in ((0.55, 1.35), (0.75, 1.2), (0.75, 1.35))
    )
    gains = [brightness * (rng.uniform(0.85, 1.15) if is_changed else 1) for _ in range(3)]
    return [[gains[i] * ((1 - saturation) / 3 + saturation * (i == j)) for j in range(3)] for i in range(3)], gamma
