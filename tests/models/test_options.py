import json

import pytest
import torch

import endolens.models
from endolens.core.errors import FileError, UsageError
from endolens.models.registry import build
from endolens.models.storage import describe, load_network, save_network


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("pfnte", {}, "Did you mean 'pfnet'"),
        ("endocaver", {"dsa_step_1": False}, "Did you mean 'dsa_step1'"),
        ("endocaver", {"gam": "false"}, "gam: .* valid boolean"),
        ("endocaver", {"sampled_keys": -1}, "sampled_keys: .* or equal to 0"),
        ("pfnet", {"width": 100}, "width: .* multiple of 8"),
        ("pfnet", {"heads": 0}, "nearest valid one is 1"),
        ("pfnet", {"fusion": "summ"}, "'concatenate' or 'sum'"),
        ("pfnet", {"fusion_weights": [1, 2]}, "fusion_weights.2: Field required"),
        ("pfnet", {"fusion_weights": [1, 2, float("nan")]}, "fusion_weights.2: .* (finite|greater than 0)"),
        ("large", {"encoder_size": 352}, "multiple of 14"),
        ("lite", {"width": 10**9}, "width: .* 1024"),
        ("lite", {"attention_blocks": 0}, "attention_blocks: .* or equal to 1"),
        ("lite", {"hidden_widths": [16]}, "from 1 up to .64, 72"),
        ("lite", {"hidden_widths": [10**9] * 26}, "from 1 up to"),
        ("lite", {"hidden_widths": [1.5] * 26}, "valid integer"),
        ("lite", {"encoder": "resnett18"}, "Did you mean 'resnet18'"),
        ("lite", {"encoder": "resnet18.a1_in2k"}, "Did you mean 'resnet18.a1_in1k'"),
        ("lite", {"encoder": "vit_tiny_patch16_224"}, "strides 4, 8, 16 and 32"),
    ],
)
def test_invalid_options_are_rejected(architecture, options, message):
    with pytest.raises(UsageError, match=message):
        build(architecture, options)


@pytest.mark.parametrize("name", ["lcnet_035", "densenet121", "convnext_atto", "tf_efficientnetv2_b0"])
def test_other_timm_families_serve_as_encoders(name):
    assert build("lite", {"encoder": name})(torch.rand(2, 3, 64, 64)).logits.shape == (2, 1, 64, 64)


def test_an_encoder_gets_the_normalisation_it_was_pretrained_with():
    network = build("lite", {"encoder": "tf_mobilenetv3_small_075.in1k"})  # from -1 to 1
    assert network.normalise(torch.ones(1, 3, 1, 1)).flatten().tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:{}", "{}", "timm/local-dir:{}"])
def test_an_encoder_name_in_a_model_file_opens_nothing(name, tmp_path, forbid_network_access):
    network = build("lite", {"encoder": "resnet10t"})
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet10t", "pretrained_cfg": {}}))
    info = describe("lite", network, 32).replace(options={"encoder": name.format(tmp_path)})
    save_network(tmp_path / "model.safetensors", network, info)
    with pytest.raises(FileError, match="Unknown encoder"):
        load_network(tmp_path / "model.safetensors")


def test_describing_a_network_preserves_the_rng_state():
    network = build("lite")
    before = torch.get_rng_state()
    describe("lite", network, 32)
    assert torch.equal(torch.get_rng_state(), before)


def test_load_network_takes_a_name_a_run_directory_or_a_file(tmp_path):
    network, info = endolens.models.load_network("fast")
    save_network(tmp_path / "model.safetensors", network, info)
    assert not network.training
    assert load_network(tmp_path)[1] == load_network(str(tmp_path / "model.safetensors"))[1] == info


def test_sampled_keys_is_not_inherited_from_a_model_file():
    network, info = load_network("endocaver")
    assert info.training.recipe["network"]["sampled_keys"] == 128
    assert network.options.sampled_keys == network.gam.attention.sampled_keys == 0
