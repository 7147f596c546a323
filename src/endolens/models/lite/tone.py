"""The tone branch: restoration layers that the mask decoder does not read, so they can be trained on their own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, resize_like
from endolens.models.lite.decoders import COARSE_WIDTH, build_residual_blocks

WIDTH, OUTPUT_WIDTH = 48, 32
STATISTIC_COUNT = 9


def compute_pixel_statistics(image: Tensor) -> Tensor:
    """Return the mean, minimum and maximum colour of each 8x8 block, (B, 9, H/8, W/8). Smoke raises the minimum."""
    small = F.avg_pool2d(image, 4)
    return 4 * torch.cat([F.avg_pool2d(small, 2), -F.max_pool2d(-small, 2), F.max_pool2d(small, 2)], 1) - 2


class ToneBranch(nn.Module):
    """Corrects the restoration decoder's gain and offset, and attenuates the whole change on a clean frame."""

    def __init__(self, context_width: int, block_count: int) -> None:
        super().__init__()
        self.from_context = ConvNormAct(context_width, WIDTH, 1)
        self.from_coarse = ConvNormAct(COARSE_WIDTH, OUTPUT_WIDTH, 1)
        self.from_pixels = ConvNormAct(STATISTIC_COUNT, OUTPUT_WIDTH, 1)
        self.down = ConvNormAct(OUTPUT_WIDTH, WIDTH, 1)
        self.local = build_residual_blocks(WIDTH, 1)
        self.summarize = nn.Sequential(nn.Conv2d(WIDTH, 2 * WIDTH, 1), nn.ReLU(), nn.Conv2d(2 * WIDTH, WIDTH, 1))
        self.blocks = build_residual_blocks(WIDTH, block_count)
        self.up = ConvNormAct(WIDTH, OUTPUT_WIDTH, 1)
        self.mix = ConvNormAct(OUTPUT_WIDTH, OUTPUT_WIDTH, 1)
        self.output, self.strength = nn.Conv2d(OUTPUT_WIDTH, 7, 1), nn.Conv2d(WIDTH, 1, 1)
        for parameter in (*self.output.parameters(), self.strength.weight):
            nn.init.zeros_(parameter)
        self.strength.bias = nn.Parameter(torch.tensor([2.0]))

    def forward(self, tone: Tensor, statistics: Tensor, coarse: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrected `tone` (B, 6, H/8, W/8), and the factor (B, 1, H/8, W/8) for the added detail."""
        skip = self.from_coarse(coarse) + self.from_pixels(statistics)
        x = self.local(self.from_context(context) + self.down(F.avg_pool2d(skip, 2)))
        x = self.blocks(x + self.summarize(x.mean((2, 3), keepdim=True)))
        strength = F.hardsigmoid(self.strength(x.mean((2, 3), keepdim=True)).float())  # exactly 0 on most clean frames
        correction, gate = self.output(self.mix(skip + resize_like(self.up(x), skip))).float().split([6, 1], 1)
        return strength * ((1 + gate) * tone + 0.25 * correction), strength * (1 + gate)
