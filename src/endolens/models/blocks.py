"""Layers and tensor functions that several networks use."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class InputNormalization(nn.Module):
    """Applies the mean and standard deviation that a timm encoder was pretrained with."""

    mean: Tensor
    scale: Tensor

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        config: Any = encoder.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / torch.tensor(config["std"]).view(1, 3, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (image - self.mean) * self.scale


class ConvNormAct(nn.Sequential):
    """A same-size convolution without bias, BatchNorm, and an activation."""

    def __init__(
        self, in_width: int, out_width: int, kernel_size: int, groups: int = 1, activation: type[nn.Module] = nn.ReLU
    ) -> None:
        convolution = nn.Conv2d(in_width, out_width, kernel_size, padding=kernel_size // 2, groups=groups, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out_width), activation())


class Attention(nn.Module):
    """Multi-head attention of one token sequence (B, N, C) over another, or over itself."""

    fused_attn = True
    """Named as in timm's attention layers, so that `unfuse_attention` finds both."""
    sampled_keys = 0
    """If not 0, training attends to at most this many tokens, drawn at random."""

    def __init__(self, width: int, head_count: int, head_width: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.head_count = head_count
        inner_width = head_count * (head_width or math.ceil(width / head_count))
        self.query, self.key, self.value = (nn.Linear(width, inner_width, bias=bias) for _ in range(3))
        self.output = nn.Linear(inner_width, width)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        context = tokens if context is None else context
        if self.training and 0 < self.sampled_keys < context.shape[1]:
            context = context[:, torch.rand(context.shape[1], device=context.device).argsort()[: self.sampled_keys]]
        # The fused kernels need four axes and a dense last one; otherwise torch silently uses the slow kernel.
        query, key, value = (
            x.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for x in (self.query(tokens), self.key(context), self.value(context))
        )
        attend = F.scaled_dot_product_attention if self.fused_attn else compute_unfused_attention
        return self.output(attend(query, key, value).transpose(1, 2).flatten(2))


def compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`scaled_dot_product_attention` as two matrix products, on tensors of shape (B, heads, N, C)."""
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value


def unfuse_attention(network: nn.Module) -> None:
    """Make every attention layer in `network` compute its full attention matrix, without a fused kernel."""
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]


def to_tokens(x: Tensor) -> Tensor:
    """Reshape (B, C, H, W) to (B, H * W, C)."""
    return x.flatten(2).transpose(1, 2)


def to_feature_map(tokens: Tensor, reference: Tensor) -> Tensor:
    """Reshape (B, H * W, C) to (B, C, H, W), with the height and width of `reference`."""
    return tokens.transpose(1, 2).unflatten(2, reference.shape[2:])


def resize_like(x: Tensor, reference: Tensor) -> Tensor:
    """Resize `x` (B, C, h, w) bilinearly to the height and width of `reference`."""
    return F.interpolate(x, size=reference.shape[-2:], mode="bilinear", align_corners=False)
