"""The two papers' networks against their published sizes, and their blocks against independent references."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from endolens.models.blocks import Attention, to_tokens
from endolens.models.endocaver.blocks import MobileViT
from endolens.models.pfnet.aiem import pool_channels
from endolens.models.pfnet.ffm import FFM, PixelAttention
from endolens.models.pfnet.nfam import pool_pyramid
from endolens.models.registry import build
from endolens.models.storage import describe

UNUSED_CLASSIFIER = 257_000


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("options", "parameters", "gmac", "published_millions"),
    [
        ({}, 7_555_117, 7.18, 7.81),
        ({"dsa_step1": False, "dsa_final": False}, 7_024_429, 6.24, 7.28),
        ({"dsa_step1": False, "dsa_final": False, "gam": False}, 6_826_029, 3.28, 7.08),
        ({"deblurring": False}, 4_972_569, 1.54, 5.23),
    ],
)
def test_endocaver_table_3(options, parameters, gmac, published_millions):
    info = describe("endocaver", build("endocaver", options), 224)
    assert (info.parameters, round(info.gmac, 2)) == (parameters, gmac)
    assert round((info.parameters + UNUSED_CLASSIFIER) / 1e6, 2) == published_millions


def test_pfnet_is_within_one_percent_of_its_published_size():
    network = build("pfnet")
    parts = [
        count_parameters(part) for part in (network.encoder, network.nfam, network.blam, network.aiem, network.ffm)
    ]
    assert parts == [24_849_856, 148_992, 64_897, 71_648, 368_973]
    assert count_parameters(network) == 25_603_535 == pytest.approx(25.59e6, rel=0.01)


def test_deblurring_guides_the_mask_but_not_vice_versa():
    network = build("endocaver")
    logits, restored, *_ = network(torch.rand(2, 3, 64, 64))
    guide, follower = network.deblurring.stages[0][0][0].weight, network.segmentation.stages[0][0][0].weight
    assert torch.autograd.grad(logits.sum(), guide, retain_graph=True)[0].any()
    assert torch.autograd.grad(restored.sum(), follower, allow_unused=True) == (None,)


def test_untrained_endocaver_is_close_to_the_identity():
    image = torch.rand(2, 3, 64, 64)
    assert (build("endocaver")(image).restored - image).abs().mean() < 0.04


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_endocaver_takes_the_fused_kernel_and_equals_plain_attention(perturb_weights, monkeypatch, memory_format):
    fused, unfused = perturb_weights(build("endocaver")).eval(), build("endocaver", {"fused_attention": False}).eval()
    unfused.load_state_dict(fused.state_dict())
    image = torch.rand(2, 3, 64, 96).contiguous(memory_format=memory_format)
    with torch.no_grad():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # raises wherever torch would fall back
            outputs = fused(image)
        monkeypatch.setattr(F, "scaled_dot_product_attention", None)
        torch.testing.assert_close(unfused(image), outputs, atol=1e-4, rtol=1e-4)


def test_attention_equals_torch_multihead_attention():
    actual, reference = Attention(32, 4), nn.MultiheadAttention(32, 4, batch_first=True)
    projections = (actual.query, actual.key, actual.value)
    reference.in_proj_weight.data = torch.cat([layer.weight for layer in projections])
    reference.in_proj_bias.data = torch.cat([layer.bias for layer in projections])
    reference.out_proj = actual.output
    tokens, context = torch.randn(2, 5, 32), torch.randn(2, 7, 32)
    torch.testing.assert_close(actual(tokens, context), reference(tokens, context, context)[0])


def test_mobilevit_links_pixels_with_the_same_offset_in_their_patches():
    block = MobileViT(8, 8, depth=1, patch=4).eval()
    block.local, block.project, block.fuse = nn.Identity(), nn.Identity(), nn.Identity()
    x = torch.randn(2, 8, 8, 12, requires_grad=True)
    block(x)[1, 0, 5, 2].backward()
    expected = torch.zeros(2, 8, 12, dtype=torch.bool)
    expected[1, 1::4, 2::4] = True
    assert torch.equal(x.grad.any(1), expected)


@pytest.mark.parametrize("size", [(88, 88), (11, 22), (1, 2)])
def test_pyramid_pooling_equals_adaptive_pooling(size):
    x = torch.randn(2, 3, *size)
    expected = torch.cat([to_tokens(F.adaptive_avg_pool2d(x, bins)) for bins in (1, 3, 6, 8)], 1)
    torch.testing.assert_close(pool_pyramid(x), expected)


def test_pixel_attention_keeps_channels_apart():
    attention = PixelAttention(8)
    for parameter in (*attention.channel.parameters(), *attention.spatial.parameters()):
        nn.init.zeros_(parameter)
    x = torch.randn(1, 8, 8, 8, requires_grad=True)
    attention(x)[0, 5].sum().backward()
    assert x.grad[0].flatten(1).any(1).nonzero().tolist() == [[5]]


def test_pixel_attention_is_its_grouped_convolution():
    block, x = PixelAttention(16), torch.randn(2, 16, 9, 11)
    coarse = block.channel(x) + block.spatial(pool_channels(x))
    torch.testing.assert_close(block(x), block.pixel(torch.stack([x, coarse], 2).flatten(1, 2)).sigmoid())


def test_keys_are_sampled_in_training_only():
    network, key_counts = build("endocaver", {"sampled_keys": 10}), []
    network.gam.attention.key.register_forward_hook(lambda _, inputs, __: key_counts.append(inputs[0].shape[1]))
    for training in (True, False):
        network.train(training)(torch.rand(2, 3, 64, 64))
    assert key_counts == [10, 16 * 16]


def test_fusion_weights_go_to_the_guide_the_higher_and_the_lower_level():
    ffm = FFM(8, (2.0, 3.0, 5.0), summed=True, attention=False)
    high, low, guide = torch.randn(1, 8, 8, 8), torch.randn(1, 8, 8, 8), torch.rand(1, 1, 8, 8)
    torch.testing.assert_close(ffm(high, low, guide), ffm.output(2 * ffm.widen(guide) + 3 * high + 5 * low))


def test_ffm_gives_its_weight_to_the_higher_level():
    ffm = FFM(8, (1.0, 1.0, 1.0), summed=False, attention=True)
    nn.init.zeros_(ffm.attention.pixel.weight)
    nn.init.constant_(ffm.attention.pixel.bias, torch.tensor(0.75).logit())
    high, low, guide = torch.randn(1, 8, 8, 8), torch.randn(1, 8, 8, 8), torch.rand(1, 1, 8, 8)
    torch.testing.assert_close(ffm(high, low, guide), ffm.output(0.75 * high + 0.25 * low))
