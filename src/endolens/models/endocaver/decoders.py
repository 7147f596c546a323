"""EndoCaver's two decoders. Lists of levels run from the finest to the coarsest."""

import torch
from torch import Tensor, nn

from endolens.models.blocks import Attention, to_feature_map, to_tokens
from endolens.models.endocaver.blocks import (
    HEAD_COUNT,
    TAIL_WIDTH,
    WIDTHS,
    InvertedResidual,
    build_conv_silu,
    build_lideconv_tail,
    build_livit_stages,
)
from endolens.models.endocaver.gam import GLOBAL_WIDTH

DEBLURRING_DEPTHS, SEGMENTATION_DEPTHS = (2, 4, 3), (3, 4, 2)
IDENTITY_SLOPE = 5.0
"""sigmoid(5 * (x - 0.5)) stays within 0.08 of x."""


class DeblurringDecoder(nn.Module):
    """The D-Decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = build_livit_stages(DEBLURRING_DEPTHS)
        self.tail = build_lideconv_tail()
        self.head = nn.Conv2d(TAIL_WIDTH + 3, 3, 1)
        # Initialise near the identity, which would take 50,000 steps to learn at a learning rate of 1e-4.
        with torch.no_grad():
            self.head.weight[:, :TAIL_WIDTH] *= 0.1
            self.head.weight[:, TAIL_WIDTH:, 0, 0] = IDENTITY_SLOPE * torch.eye(3)
        self.head.bias = nn.Parameter(torch.full((3,), -IDENTITY_SLOPE / 2))

    def forward(self, image: Tensor, enhanced: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the restored image, and the features at strides 4, 8 and 16."""
        x, features = enhanced[3], []
        for stage, skip in zip(self.stages, enhanced[2::-1], strict=True):
            x = stage(x) + skip
            features.append(x)
        return self.head(torch.cat([self.tail(x), image], 1)).float().sigmoid(), features[::-1]


class CrossAttention(nn.Module):
    """One step of the Deblurring-Segmentation Aligner (DSA): each pixel of a map reads all of another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width, HEAD_COUNT)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return x + to_feature_map(self.output(self.attention(to_tokens(x), to_tokens(context))), x)


class GlobalAlignment(nn.Module):
    """The last cross-attention, over GAM's global map. It is in the authors' code and not in their paper."""

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Sequential(build_conv_silu(GLOBAL_WIDTH, WIDTHS[0], 3), InvertedResidual(WIDTHS[0]))
        self.align = CrossAttention(WIDTHS[0])

    def forward(self, x: Tensor, global_map: Tensor) -> Tensor:
        return self.align(x, self.reduce(global_map))


class SegmentationDecoder(nn.Module):
    """The S-Decoder. DSA's step 1 (Eq. 6) comes before each stage, and step 2 (Eq. 7) after it."""

    def __init__(
        self, depths: tuple[int, int, int], class_count: int, *, step1: bool, step2: bool, final: bool
    ) -> None:
        super().__init__()
        self.step1 = nn.ModuleList(map(CrossAttention, WIDTHS[1:])) if step1 else None
        self.stages = build_livit_stages(depths)
        self.step2 = nn.ModuleList(map(CrossAttention, WIDTHS[:3])) if step2 else None
        self.final = GlobalAlignment() if final else None
        self.tail = build_lideconv_tail()
        self.head = nn.Conv2d(TAIL_WIDTH, class_count, 1)

    def forward(
        self, levels: list[Tensor], enhanced: list[Tensor], deblurred: list[Tensor], global_map: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits at the full size, and the features at stride 16."""
        x, features = levels[3], []
        for level, stage in zip((2, 1, 0), self.stages, strict=True):
            if self.step1 is not None:
                x = self.step1[level](x, enhanced[level + 1])
            x = stage(x) + levels[level]
            if self.step2 is not None:
                x = self.step2[level](x, deblurred[level])
            features.append(x)
        if self.final is not None:
            x = self.final(x, global_map)
        return self.head(self.tail(x)).float(), features[0]
