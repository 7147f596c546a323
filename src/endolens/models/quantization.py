"""Storing weights in 8 bits. This only makes the file smaller: the arithmetic stays in floats."""

from collections.abc import Mapping

import torch
from torch import Tensor

SCALE_SUFFIX = ".int8_scale"
MIN_ROW_LENGTH = 64
"""Shorter rows, such as depthwise kernels, are sensitive to rounding and save little."""


def quantize_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each large weight as int8, with a float32 scale for each row under its name plus `SCALE_SUFFIX`."""
    quantized = {}
    for name, weight in state.items():
        if name.endswith(".weight") and weight.ndim > 1 and weight[0].numel() >= MIN_ROW_LENGTH:
            scale = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-12) / 127
            quantized[name] = (weight / scale).round().to(torch.int8).cpu().contiguous()
            quantized[name + SCALE_SUFFIX] = scale.cpu().contiguous()
    return quantized


def dequantize_weights(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict that a model file's tensors encode."""
    return {
        name: tensor * stored[name + SCALE_SUFFIX] if name + SCALE_SUFFIX in stored else tensor
        for name, tensor in stored.items()
        if not name.endswith(SCALE_SUFFIX)
    }
