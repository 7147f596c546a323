"""The Global Attention Module (GAM)."""

import torch
from torch import Tensor, nn

from endolens.models.blocks import Attention, resize_like, to_feature_map, to_tokens
from endolens.models.endocaver.blocks import HEAD_COUNT, WIDTHS

GLOBAL_WIDTH = 128


class GAM(nn.Module):
    """The Global Attention Module (Eqs. 3 to 5): attention over the mean of all levels, which then scales each."""

    def __init__(self) -> None:
        super().__init__()
        self.gather = nn.ModuleList(nn.Conv2d(width, GLOBAL_WIDTH, 1) for width in WIDTHS)
        self.attention = Attention(GLOBAL_WIDTH, HEAD_COUNT)
        self.norm = nn.LayerNorm(GLOBAL_WIDTH)
        self.gates = nn.ModuleList(nn.Conv2d(GLOBAL_WIDTH, width, 1) for width in WIDTHS)

    def forward(self, levels: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return the enhanced levels, and the global map at stride 4."""
        finest = levels[0]
        gathered = [to_tokens(gather(resize_like(x, finest))) for gather, x in zip(self.gather, levels, strict=True)]
        mean = torch.stack(gathered).mean(0)
        global_map = to_feature_map(self.norm(mean + self.attention(mean)), finest)
        return [x * gate(resize_like(global_map, x)) for gate, x in zip(self.gates, levels, strict=True)], global_map
