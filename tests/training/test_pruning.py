"""Pruning, on the whole lite with random weights and on small images."""

import copy

import pytest
import torch
from pruning import prune_channels, remove_last_blocks

from endolens.models.lite.expansions import find_expansions
from endolens.models.registry import build
from endolens.models.storage import count_gmac, describe, load_network, save_network


@pytest.fixture(scope="module")
def batches():
    return list(torch.rand(6, 8, 3, 64, 64, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(scope="module")
def redundant(batches):
    """In each expansion, the second half of the channels repeats the first, so half can go at no cost."""
    torch.manual_seed(0)
    network = build("lite", {"encoder": "mobilenetv3_small_050", "width": 64})
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if name.startswith(("restoration.tone", "restoration.detail")):
                weight.normal_(std=0.05)
        for expansion in find_expansions(network):
            for weight in (weight for layer in expansion.writers for weight in layer.parameters()):
                first, second = weight.chunk(2)
                second.copy_(first)
        for _ in range(40):  # so that BatchNorm has real statistics
            network(batches[0])
    return network.eval()


@pytest.fixture(scope="module")
def pruned(redundant, batches):
    return prune_channels(redundant, batches, 0.7)


def compute_relative_error(network, original, image):
    with torch.no_grad():
        logits = original(image).logits
        return (network(image).logits - logits).std() / logits.std()


def test_repeated_channels_go_at_no_cost(redundant, pruned):
    image, sliced = torch.rand(4, 3, 64, 64), copy.deepcopy(redundant)
    for expansion, width in zip(find_expansions(sliced), pruned.options.hidden_widths, strict=True):
        expansion.keep_channels(list(range(width)))
    assert count_gmac(pruned, 64 * 4) < 0.85 * count_gmac(redundant, 64 * 4)
    assert (
        compute_relative_error(pruned, redundant, image) < 0.01 < 0.1 < compute_relative_error(sliced, redundant, image)
    )


def test_a_pruned_network_is_rebuilt_from_its_file(pruned, batches, tmp_path):
    save_network(path := tmp_path / "model.safetensors", pruned, describe("lite", pruned, 64))
    assert compute_relative_error(load_network(path)[0], pruned, batches[0]) == 0


def test_shortening_keeps_the_first_blocks(redundant):
    truncated = remove_last_blocks(redundant, 2, 1)
    build("lite", truncated.options.model_dump()).load_state_dict(truncated.state_dict())
    assert (len(truncated.context.attention), len(truncated.restoration.fine)) == (2, 1)
    assert all(torch.equal(weight, redundant.state_dict()[name]) for name, weight in truncated.state_dict().items())
