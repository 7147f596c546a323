"""The auxiliary information embedding module (AIEM) and its four parts: NAG, ECA, SA and GHPA."""

import torch
import torch.nn.functional as F
from timm.layers import EcaModule, LayerNorm2d
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, resize_like

PATTERN_SIZE = 8


class AIEM(nn.Module):
    """Embeds BLAM's guide in one level. Without the gate the two are only added."""

    def __init__(self, width: int, *, gate: bool, attention: bool) -> None:
        super().__init__()
        self.widen = nn.Conv2d(1, width, 1)
        self.gate = NAG(width) if gate else None
        self.attention = nn.Sequential(EcaModule(width), SA(), GHPA(width)) if attention else nn.Identity()

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        guide = self.widen(resize_like(guide, x))
        return self.attention(x + guide if self.gate is None else self.gate(x, guide))


class NAG(nn.Module):
    """The new attention gate: Attention U-Net's gate with grouped convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half_width = width // 2
        self.from_level, self.from_guide = (ConvNormAct(width, half_width, 3, groups=half_width) for _ in range(2))
        self.weigh = nn.Sequential(nn.Conv2d(half_width, 1, 1), nn.BatchNorm2d(1), nn.Sigmoid())

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        return x + x * self.weigh(self.from_level(x) + self.from_guide(guide))  # neither term is negative: no ReLU


def pool_channels(x: Tensor) -> Tensor:
    """Return the mean and the maximum over the channels of `x`, (B, 2, H, W)."""
    return torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)


class SA(nn.Module):
    """CBAM's spatial attention."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(pool_channels(x)).sigmoid()


def build_separable_conv(width: int, conv: type[nn.Conv1d | nn.Conv2d]) -> nn.Sequential:
    """Return a depthwise convolution, GELU and a pointwise convolution."""
    return nn.Sequential(conv(width, width, 3, padding=1, groups=width), nn.GELU(), conv(width, width, 1))


class LearnedScale(nn.Module):
    """A learned pattern along one axis or two, interpolated to the requested size."""

    def __init__(self, width: int, axis_count: int) -> None:
        super().__init__()
        self.mode = "linear" if axis_count == 1 else "bilinear"
        self.pattern = nn.Parameter(torch.ones(1, width, *[PATTERN_SIZE] * axis_count))
        self.refine = build_separable_conv(width, nn.Conv1d if axis_count == 1 else nn.Conv2d)

    def forward(self, *size: int) -> Tensor:
        return self.refine(F.interpolate(self.pattern, size, mode=self.mode, align_corners=True))


class GHPA(nn.Module):
    """EGE-UNet's group multi-axis Hadamard product attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        group_width = width // 4
        self.norm = LayerNorm2d(width, eps=1e-6)
        self.plane, self.rows, self.columns = (LearnedScale(group_width, axis_count) for axis_count in (2, 1, 1))
        self.local = nn.Sequential(
            nn.Conv2d(group_width, group_width, 1),
            nn.GELU(),
            nn.Conv2d(group_width, group_width, 3, padding=1, groups=group_width),
        )
        self.merge = nn.Sequential(LayerNorm2d(width, eps=1e-6), build_separable_conv(width, nn.Conv2d))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        first, second, third, fourth = self.norm(x).chunk(4, 1)
        groups = [
            first * self.plane(height, width),
            second * self.rows(height).unsqueeze(3),
            third * self.columns(width).unsqueeze(2),
            self.local(fourth),
        ]
        return self.merge(torch.cat(groups, 1))
