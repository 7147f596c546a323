"""Structured pruning of lite: removes the hidden channels that contribute least for their compute time.

A channel can be removed when the others predict it: the layers that read it are refitted, by least squares, to read
those instead. This is Optimal Brain Surgeon (Hassibi and Stork, 1993), applied to whole channels.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endolens.export.graph_passes import CHANNEL_BLOCK_SIZE
from endolens.models.lite.expansions import Expansion, find_expansions
from endolens.models.lite.network import Lite
from endolens.models.network import NetworkOutputs
from endolens.training.losses.terms import compute_soft_bce

DEPTHWISE_COST = 40
"""The time of one depthwise output, in pointwise multiply-adds."""
RESTORATION_WEIGHT = 12.0
"""Of the restored image's squared change, beside the mask's divergence."""
RIDGE = 1e-5


class ChannelMoments:
    """The mean and covariance of the channels that a layer reads. It is that layer's hook."""

    def __init__(self, width: int) -> None:
        self.products = torch.zeros(width + 1, width + 1, dtype=torch.float64)

    def __call__(self, layer: nn.Module, inputs: Any) -> None:
        values = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        rows = F.pad(values.flatten(0, -2), (0, 1), value=1)
        self.products += rows.T @ rows

    @property
    def count(self) -> float:
        return self.products[-1, -1].item()

    @property
    def mean(self) -> Tensor:
        return self.products[-1, :-1] / self.count

    @property
    def covariance(self) -> Tensor:
        exact = self.products[:-1, :-1] / self.count - self.mean.outer(self.mean)
        return exact + RIDGE * exact.diag().mean() * torch.eye(len(exact))


@dataclass(frozen=True)
class ExpansionStatistics:
    """The measurements of one expansion on the calibration images."""

    moments: list[ChannelMoments]
    """One for each of its readers."""
    order: list[int]
    """Its channels, the most important first."""
    errors: list[float]
    """The squared error of its output, by the number of channels kept."""
    channel_cost: float


def remove_last_blocks(network: Lite, attention_blocks: int, detail_blocks: int) -> Lite:
    """A copy with only the first blocks of each kind. The last ones contribute least."""
    truncated = copy.deepcopy(network)
    del truncated.context.attention[attention_blocks:], truncated.restoration.fine[detail_blocks:]
    truncated.options = network.options.model_copy(
        update={
            "attention_blocks": len(truncated.context.attention),
            "detail_blocks": len(truncated.restoration.fine),
            "hidden_widths": tuple(each.width for each in find_expansions(truncated)),
        }
    )
    return truncated


@torch.no_grad()
def prune_channels(network: Lite, batches: Sequence[Tensor], time_fraction: float) -> Lite:
    """Return a copy whose expansions take about `time_fraction` of their time. `batches` hold calibration images."""
    all_statistics = _measure_expansions(network.eval(), batches)
    output_errors = _estimate_output_errors(network, all_statistics, batches[::6])
    widths = _allocate_widths(output_errors, [statistics.channel_cost for statistics in all_statistics], time_fraction)
    pruned = copy.deepcopy(network)
    for expansion, statistics, width in zip(find_expansions(pruned), all_statistics, widths, strict=True):
        _remove_channels(expansion, statistics, width)
    pruned.options = network.options.model_copy(update={"hidden_widths": tuple(widths)})
    return pruned


def _measure_expansions(network: Lite, batches: Sequence[Tensor]) -> list[ExpansionStatistics]:
    instrumented = copy.deepcopy(network)
    expansions = find_expansions(instrumented)
    moments = {reader: ChannelMoments(each.width) for each in expansions for reader in each.readers}
    for reader, hook in moments.items():
        reader.register_forward_pre_hook(hook)
    for batch in batches:
        instrumented(batch)
    return [_rank_channels(each, [moments[reader] for reader in each.readers]) for each in expansions]


def _rank_channels(expansion: Expansion, moments: list[ChannelMoments]) -> ExpansionStatistics:
    weight, inverse = expansion.readers[-1].weight.flatten(1).double(), moments[-1].covariance.inverse()
    if norm := expansion.norm:
        assert norm.running_var is not None
        weight = weight * (norm.weight * (norm.running_var + norm.eps).rsqrt())[:, None]
    removed: list[int] = []
    errors = [0.0]
    for _ in range(expansion.width):
        costs = weight.square().sum(0) / inverse.diag()
        costs[removed] = math.inf
        channel = int(costs.argmin())
        removed.append(channel)
        errors.append(errors[-1] + costs[channel].item())
        prediction = inverse[channel] / inverse[channel, channel]
        weight, inverse = weight - weight[:, channel].outer(prediction), inverse - inverse[channel].outer(prediction)
    stride = max(math.prod(getattr(layer, "stride", ())) for layer in expansion.writers)
    cost = moments[-1].count * (stride * expansion.writers[0].weight.shape[1] + DEPTHWISE_COST + len(weight))
    return ExpansionStatistics(moments, removed[::-1], errors[::-1], cost)


def _estimate_output_errors(
    network: Lite, all_statistics: list[ExpansionStatistics], batches: Sequence[Tensor]
) -> list[list[float]]:
    """Return each expansion's errors, scaled by how much a trial pruning of it changes the network's outputs."""
    expected, output_errors = [network(batch) for batch in batches], []
    for index, statistics in enumerate(all_statistics):
        trial, width = copy.deepcopy(network), len(statistics.order) // 3
        _remove_channels(find_expansions(trial)[index], statistics, width)
        error_scale = sum(
            _compute_output_distance(trial(batch), reference)
            for batch, reference in zip(batches, expected, strict=True)
        )
        output_errors.append([error_scale * error / statistics.errors[width] for error in statistics.errors])
    return output_errors


def _compute_output_distance(outputs: NetworkOutputs, reference: NetworkOutputs) -> float:
    assert outputs.restored is not None and reference.restored is not None
    mask = compute_soft_bce(outputs.logits, reference.logits) - compute_soft_bce(reference.logits, reference.logits)
    return (mask + RESTORATION_WEIGHT * F.mse_loss(outputs.restored, reference.restored)).item()


def _allocate_widths(output_errors: list[list[float]], costs: list[float], time_fraction: float) -> list[int]:
    """Greedily remove the block of channels with the least error per time saved. Part of a block saves no time."""
    widths = [len(errors) - 1 for errors in output_errors]

    def estimate_time() -> float:
        return sum(cost * math.ceil(width / CHANNEL_BLOCK_SIZE) for cost, width in zip(costs, widths, strict=True))

    budget = time_fraction * estimate_time()
    while estimate_time() > budget and max(widths) > CHANNEL_BLOCK_SIZE:
        narrower = {
            i: (width - 1) // CHANNEL_BLOCK_SIZE * CHANNEL_BLOCK_SIZE
            for i, width in enumerate(widths)
            if width > CHANNEL_BLOCK_SIZE
        }
        chosen = min(narrower, key=lambda i: (output_errors[i][narrower[i]] - output_errors[i][widths[i]]) / costs[i])
        widths[chosen] = narrower[chosen]
    return widths


def _remove_channels(expansion: Expansion, statistics: ExpansionStatistics, width: int) -> None:
    kept = sorted(statistics.order[:width])
    for reader, moments in zip(expansion.readers, statistics.moments, strict=True):
        weight, covariance = reader.weight.flatten(1), moments.covariance
        refitted = torch.linalg.solve(covariance[kept][:, kept], covariance[kept] @ weight.double().T).T
        shift = (weight.double() @ moments.mean - refitted @ moments.mean[kept]).float()
        reader.weight[:, kept] = refitted.float().view_as(reader.weight[:, kept])
        if reader.bias is not None:
            reader.bias += shift
        elif expansion.norm:
            expansion.norm.running_mean -= shift
    expansion.keep_channels(kept)
