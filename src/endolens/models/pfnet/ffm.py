"""The feature fusion module (FFM)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endolens.models.pfnet.aiem import pool_channels


class FFM(nn.Module):
    """Blends a higher and a lower level, with weights drawn from both and from BLAM's guide."""

    def __init__(self, width: int, weights: tuple[float, ...], *, summed: bool, attention: bool) -> None:
        super().__init__()
        self.weights = weights
        self.widen = nn.Conv2d(1, width, 1)
        self.reduce = None if summed else nn.Conv2d(3 * width, width, 1)
        self.attention = PixelAttention(width) if attention else None
        self.output = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, high: Tensor, low: Tensor, guide: Tensor) -> Tensor:
        inputs = zip(self.weights, (self.widen(guide), high, low), strict=True)
        parts = [x if weight == 1 else weight * x for weight, x in inputs]
        fused = parts[0] + parts[1] + parts[2] if self.reduce is None else self.reduce(torch.cat(parts, 1))
        if self.attention is not None:
            fused = low + self.attention(fused) * (high - low)
        return self.output(fused)


class PixelAttention(nn.Module):
    """Channel and spatial attention, summed, and then a weight from 0 to 1 for each pixel of each channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channel = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width // 8, 1), nn.ReLU(), nn.Conv2d(width // 8, width, 1)
        )
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, padding_mode="reflect")
        self.pixel = nn.Conv2d(2 * width, width, 7, padding=3, padding_mode="reflect", groups=width)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.channel(x) + self.spatial(pool_channels(x))
        # Each group of `pixel` sees its channel of both maps. As two depthwise convolutions, that is far faster.
        input_weight, coarse_weight = self.pixel.weight.chunk(2, 1)
        from_input = _convolve_depthwise(x, input_weight, self.pixel.bias)
        return (from_input + _convolve_depthwise(coarse, coarse_weight, None)).sigmoid()


def _convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(F.pad(x, (3, 3, 3, 3), "reflect"), weight, bias, (1, 1), (0, 0), (1, 1), len(weight))


class SummedFusion(nn.Module):
    """The replacement for FFM in Table 10."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(1, width, 1)

    def forward(self, high: Tensor, low: Tensor, guide: Tensor) -> Tensor:
        return high + low + self.widen(guide)
