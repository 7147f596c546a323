"""The noise filtering attention module (NFAM)."""

import torch
from torch import Tensor, nn

from endolens.models.blocks import Attention, to_feature_map, to_tokens

BIN_COUNTS = (1, 3, 6, 8)


class NFAM(nn.Module):
    """The noise filtering attention module: each pixel attends to 110 pyramid-pooled summaries of its own map."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.attention = Attention(width, head_count)

    def forward(self, x: Tensor) -> Tensor:
        tokens = to_tokens(x)
        return x + to_feature_map(self.attention(tokens, pool_pyramid(x)), x)


class PlainNFAM(nn.Module):
    """Table 11's NFAM without attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x)


def pool_pyramid(x: Tensor) -> Tensor:
    """Adaptive average pooling to each of `BIN_COUNTS`, as tokens. It uses matrix products, which ONNX has."""
    height, width = x.shape[2:]
    pooled = [
        _build_pooling_matrix(height, bin_count, x) @ x @ _build_pooling_matrix(width, bin_count, x).T
        for bin_count in BIN_COUNTS
    ]
    return torch.cat([to_tokens(summary) for summary in pooled], 1)


def _build_pooling_matrix(length: int, bin_count: int, reference: Tensor) -> Tensor:
    """Return a (bin_count, length) matrix: each row averages the pixels that its bin overlaps."""
    pixel = torch.arange(length, device=reference.device)
    index = torch.arange(bin_count, device=reference.device)[:, None]
    overlaps = ((pixel + 1) * bin_count > index * length) & (pixel * bin_count < (index + 1) * length)
    overlaps = overlaps.to(reference.dtype)
    return overlaps / overlaps.sum(1, keepdim=True)
