"""Rewriting a network to launch fewer kernels. At batch size 1, launch overhead dominates the latency."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from endolens.models.network import Network

_SEQUENTIAL_TIMM_FORWARDS = {
    *("DepthwiseSeparableConv.forward", "EdgeResidual.forward", "InvertedResidual.forward", "SqueezeExcite.forward"),
    *("EfficientNetFeatures.forward", "MobileNetV3Features.forward"),
}
"""In these, a convolution's only consumer is the next child. Matched by name, since timm does not export its blocks."""


class PointwiseLinear(nn.Module):
    """A 1x1 convolution as a matrix product, which applies the bias and a ReLU in the same kernel."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.relu, bias = convolution.weight, False, convolution.bias
        self.bias = nn.Parameter(self.weight.new_zeros(len(self.weight))) if bias is None else bias

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)  # no copy, with channels last
        multiply = torch._addmm_activation if self.relu else torch.addmm  # no public function fuses the ReLU
        rows = multiply(self.bias, pixels.flatten(0, 2), self.weight.flatten(1).T)
        return rows.unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)


def fuse_layers(network: Network) -> None:
    """Fuse the layers of a float32 `network` in eval mode, in place."""
    for parent in list(network.modules()):
        _fold_batch_norms(parent)
        if network.memory_format == torch.channels_last:  # the layout of PointwiseLinear's output
            _replace_pointwise_convolutions(parent)


def _fold_batch_norms(parent: nn.Module) -> None:
    from timm.layers import BatchNormAct2d  # deferred, so that timm's import overlaps with CUDA's initialisation

    for (name, layer), (next_name, norm) in _list_adjacent_layers(parent):
        if type(layer) in (nn.Conv2d, nn.ConvTranspose2d) and type(norm) in (nn.BatchNorm2d, BatchNormAct2d):
            assert isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d)
            setattr(parent, name, fuse_conv_bn_eval(layer, norm, transpose=layer.transposed))
            setattr(parent, next_name, getattr(norm, "act", nn.Identity()))


def _replace_pointwise_convolutions(parent: nn.Module) -> None:
    for name, layer in list(parent.named_children()):
        if type(layer) is nn.Conv2d and _is_pointwise(layer):
            setattr(parent, name, PointwiseLinear(layer))
    for (_, layer), (next_name, activation) in _list_adjacent_layers(parent):
        if isinstance(layer, PointwiseLinear) and type(activation) is nn.ReLU:
            layer.relu = True
            setattr(parent, next_name, nn.Identity())


def _is_pointwise(layer: nn.Conv2d) -> bool:
    return (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _list_adjacent_layers(parent: nn.Module) -> list[tuple[tuple[str, nn.Module], tuple[str, nn.Module]]]:
    """Return the (name, layer) pairs of `parent`'s children in which the second is the first's only consumer."""
    forward = type(parent).forward
    is_timm_sequence = forward.__module__.startswith("timm.") and forward.__qualname__ in _SEQUENTIAL_TIMM_FORWARDS
    if not (is_timm_sequence or forward is nn.Sequential.forward):
        return []
    layers = parent.named_modules(remove_duplicate=False)  # named_children would skip a layer that is used twice
    children = ((name, layer) for name, layer in layers if name and "." not in name)
    return list(pairwise((name, layer) for name, layer in children if type(layer) is not nn.Identity))
