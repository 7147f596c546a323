"""The blocks that both of EndoCaver's decoders are made of."""

import torch
from torch import Tensor, nn

from endolens.models.blocks import Attention, ConvNormAct

HEAD_COUNT = 4
WIDTHS = (32, 64, 160, 256)
"""MiT-B0's widths at strides 4, 8, 16 and 32, which the decoders keep."""
TAIL_WIDTH = 8


def build_conv_silu(in_width: int, out_width: int, kernel_size: int, groups: int = 1) -> ConvNormAct:
    """Return a convolution with BatchNorm and SiLU."""
    return ConvNormAct(in_width, out_width, kernel_size, groups, nn.SiLU)


def build_upsampling_block(in_width: int, out_width: int) -> nn.Sequential:
    """Return a transposed convolution that doubles the size, with BatchNorm and SiLU."""
    return nn.Sequential(
        nn.ConvTranspose2d(in_width, out_width, 2, 2, bias=False), nn.BatchNorm2d(out_width), nn.SiLU()
    )


class InvertedResidual(nn.Module):
    """MobileNetV2's bottleneck, four times as wide inside."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = 4 * width
        self.branch = nn.Sequential(
            build_conv_silu(width, hidden_width, 1),
            build_conv_silu(hidden_width, hidden_width, 3, groups=hidden_width),
            ConvNormAct(hidden_width, width, 1, activation=nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer on tokens (B, N, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, HEAD_COUNT, head_width=8, bias=False))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class MobileViT(nn.Module):
    """Local convolutions, then attention among the pixels with the same offset in their patches."""

    def __init__(self, width: int, token_width: int, depth: int, patch: int) -> None:
        super().__init__()
        self.patch = patch
        self.local = nn.Sequential(build_conv_silu(width, width, 3), build_conv_silu(width, token_width, 1))
        self.layers = nn.Sequential(*(TransformerLayer(token_width) for _ in range(depth)))
        self.project = build_conv_silu(token_width, width, 1)
        self.fuse = build_conv_silu(2 * width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        local = self.local(x).permute(0, 2, 3, 1)
        patch, width = self.patch, local.shape[3]
        row_count, column_count = x.shape[2] // patch, x.shape[3] // patch
        tokens = local.reshape(-1, row_count, patch, column_count, patch, width).permute(0, 2, 4, 1, 3, 5)
        tokens = self.layers(tokens.reshape(-1, row_count * column_count, width))
        patches = tokens.reshape(-1, patch, patch, row_count, column_count, width)
        folded = patches.permute(0, 3, 1, 4, 2, 5).reshape(local.shape)
        return self.fuse(torch.cat([self.project(folded.permute(0, 3, 1, 2)), x], 1))


def build_livit_stages(depths: tuple[int, int, int]) -> nn.ModuleList:
    """Return the paper's LiViT: three stages that each double the size, from stride 32 to stride 4."""
    return nn.ModuleList(
        nn.Sequential(
            build_upsampling_block(WIDTHS[level + 1], WIDTHS[level]),
            MobileViT(WIDTHS[level], token_width, depth, patch),
        )
        for level, token_width, depth, patch in zip((2, 1, 0), (96, 80, 64), depths, (2, 4, 8), strict=True)
    )


def build_lideconv_tail() -> nn.Sequential:
    """Return the paper's LiDeconv, twice: from stride 4 to the full size."""
    return nn.Sequential(
        InvertedResidual(WIDTHS[0]),
        build_upsampling_block(WIDTHS[0], 16),
        InvertedResidual(16),
        build_upsampling_block(16, TAIL_WIDTH),
    )
