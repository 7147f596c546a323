"""The boundary and location awareness module (BLAM)."""

import torch
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, resize_like


class BLAM(nn.Module):
    """The boundary and location awareness module: a one-channel guide from the finest and the coarsest level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shallow, self.deep = ConvNormAct(width, 32, 1), ConvNormAct(width, 64, 1)
        self.merge = nn.Sequential(ConvNormAct(32 + 64, 64, 3), nn.Conv2d(64, 1, 1))

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        return self.merge(torch.cat([self.shallow(shallow), resize_like(self.deep(deep), shallow)], 1)).sigmoid()


class SummedGuide(nn.Module):
    """The replacement for BLAM in Table 10."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shallow, self.deep = nn.Conv2d(width, 1, 1), nn.Conv2d(width, 1, 1)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        return (self.shallow(shallow) + resize_like(self.deep(deep), shallow)).sigmoid()
