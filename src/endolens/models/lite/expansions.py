"""The expand-and-project blocks of lite, whose hidden channels pruning removes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from timm.layers import Mlp
from timm.models._efficientnet_blocks import InvertedResidual
from torch import nn

from endolens.core.errors import UsageError
from endolens.models.lite.decoders import Residual

Linear = nn.Conv2d | nn.Linear


@dataclass(frozen=True)
class Expansion:
    """The layers around one set of hidden channels."""

    writers: Sequence[Linear | nn.BatchNorm2d]
    """The layers with an output for each hidden channel, in order."""
    readers: Sequence[Linear]
    """The layers that mix the hidden channels. The last makes the block's output."""
    norm: nn.BatchNorm2d | None = None
    """The BatchNorm after the last reader, if that has no bias."""

    @property
    def width(self) -> int:
        """The number of hidden channels."""
        return len(self.writers[0].weight)

    def keep_channels(self, channels: Sequence[int]) -> None:
        """Remove all hidden channels but those with the indices `channels`, in place."""
        for layer in self.writers:
            for name, tensor in layer.state_dict(keep_vars=True).items():
                if tensor.ndim:
                    selected = tensor.detach()[channels]
                    setattr(layer, name, nn.Parameter(selected) if isinstance(tensor, nn.Parameter) else selected)
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                layer.groups = len(channels)
        for layer in self.readers:
            layer.weight = nn.Parameter(layer.weight.detach()[:, channels])


def find_expansions(network: nn.Module) -> list[Expansion]:
    """Return the expansions in module order, which is the order of `hidden_widths`."""
    expansions = []
    for block in network.modules():
        if isinstance(block, InvertedResidual):
            writers, readers = [block.conv_pw, block.bn1, block.conv_dw, block.bn2], [block.conv_pwl]
            if not isinstance(block.se, nn.Identity):
                writers, readers = [*writers, block.se.conv_expand], [block.se.conv_reduce, *readers]
            expansions.append(Expansion(writers, readers, block.bn3))
        elif isinstance(block, Mlp):
            expansions.append(Expansion([block.fc1], [block.fc2]))
        elif isinstance(block, Residual):
            body: Any = block.body
            _, (expand, hidden_norm, _), project, norm = body
            expansions.append(Expansion([expand, hidden_norm], [project], norm))
    return expansions


def set_hidden_widths(network: nn.Module, widths: Sequence[int]) -> None:
    """Keep the first `widths[i]` hidden channels of the i-th expansion of `network`."""
    expansions = find_expansions(network)
    max_widths = [expansion.width for expansion in expansions]
    if len(widths) != len(max_widths) or not all(0 < x <= limit for x, limit in zip(widths, max_widths, strict=True)):
        raise UsageError(f"hidden_widths must be empty, or from 1 up to {max_widths}.")
    for expansion, width in zip(expansions, widths, strict=True):
        expansion.keep_channels(list(range(width)))
