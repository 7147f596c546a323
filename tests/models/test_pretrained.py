"""Random weights, saved by the libraries that publish the real ones, must give the same features in our encoders."""

import re

import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

from endolens.core.errors import EndolensError, FileError
from endolens.models.pretrained import load_pretrained_encoder
from endolens.models.registry import build


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock of the model hub: a directory with one subdirectory per repository."""

    def download(repo_id, filename, **_):
        if not (path := tmp_path / repo_id / filename).exists():
            raise EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    return tmp_path


def assert_same_levels(network, compute_expected):
    image = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        actual = network.pyramid.select_levels(network.encoder.eval()(image))
        torch.testing.assert_close(actual, list(compute_expected(image)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("storage", ["hub safetensors", "hub pickle", "directory", "keys in memory"])
def test_mit_b0_equals_transformers_segformer(storage, hub, perturb_weights):
    reference = perturb_weights(transformers.SegformerForImageClassification(transformers.SegformerConfig())).eval()
    directory = hub / "nvidia/mit-b0"
    reference.save_pretrained(directory)
    weights = load_file(directory / "model.safetensors")
    assert "segformer.encoder.block.0.0.attention.self.sr.weight" in weights, "no longer the hub's spelling"
    if storage == "hub pickle":
        torch.save(weights, directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        (directory / "model.safetensors").rename(hub / "moved away")
    if storage == "keys in memory":
        save_file(reference.segformer.state_dict(), directory / "model.safetensors")
    network = build("endocaver")
    load_pretrained_encoder(network, None if storage.startswith("hub") else str(directory))
    assert_same_levels(network, lambda image: reference(image, output_hidden_states=True).hidden_states)


@pytest.mark.parametrize(("architecture", "name"), [("pfnet", "pvt_v2_b2.in1k"), ("lite", "resnet18.a1_in1k")])
def test_timm_encoders_equal_timms_classifiers(architecture, name, hub, perturb_weights):
    reference = perturb_weights(timm.create_model(name)).eval()
    (hub / "timm" / name).mkdir(parents=True)
    save_file(reference.state_dict(), hub / "timm" / name / "model.safetensors")
    network = build(architecture, {"encoder": name})
    load_pretrained_encoder(network)
    assert_same_levels(network, lambda image: reference.forward_intermediates(image, 4, intermediates_only=True))


def test_pvt_loads_from_its_authors_own_checkpoint(tmp_path, perturb_weights):
    reference = perturb_weights(timm.create_model("pvt_v2_b0")).eval()
    names = {"blocks": "block", "downsample": "patch_embed", "norm": "norm"}

    def to_original_key(key):
        key = key.replace("patch_embed", "stages.0.downsample").replace("dwconv", "dwconv.dwconv")
        return re.sub(r"stages\.(\d)\.(\w+)", lambda stage: f"{names[stage[2]]}{int(stage[1]) + 1}", key)

    torch.save(
        {to_original_key(key): tensor for key, tensor in reference.state_dict().items()}, tmp_path / "pvt_v2_b0.pth"
    )
    network = build("pfnet", {"encoder": "pvt_v2_b0"})
    load_pretrained_encoder(network, str(tmp_path / "pvt_v2_b0.pth"))
    assert_same_levels(network, lambda image: reference.forward_intermediates(image, 4, intermediates_only=True))


def test_lites_encoder_loads_without_its_last_stage(tmp_path, perturb_weights):
    weights = perturb_weights(timm.create_model("mobilenetv3_large_100")).state_dict()
    save_file(weights, tmp_path / "any name.safetensors")
    network = build("lite")
    load_pretrained_encoder(network, str(tmp_path / "any name.safetensors"))
    assert all(torch.equal(tensor, weights[key]) for key, tensor in network.encoder.state_dict().items())


@pytest.mark.parametrize("keys_in_memory", [False, True])
def test_dinov2_equals_transformers(keys_in_memory, hub, perturb_weights):
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=56)
    reference, directory = perturb_weights(transformers.Dinov2Model(config)).eval(), hub / "facebook/dinov2-small"
    reference.save_pretrained(directory)
    if keys_in_memory:
        save_file(reference.state_dict(), directory / "model.safetensors")
    network, image = build("large", {"encoder_size": 56}).eval(), torch.rand(1, 3, 56, 56)
    load_pretrained_encoder(network)
    with torch.no_grad():
        expected = reference(network.normalise(image)).last_hidden_state[:, 1:]
        torch.testing.assert_close(network(image).features.flatten(2).mT, expected, atol=1e-4, rtol=1e-4)
    load_pretrained_encoder(build("large", {"encoder_size": 84}))  # the position table is stretched to fit


def test_a_failed_download_lists_the_options(hub):
    with pytest.raises(EndolensError, match=r"(?s)download nvidia/mit-b0.*--encoder-weights.*--encoder,.*--from-scr"):
        load_pretrained_encoder(build("endocaver"))


@pytest.mark.parametrize(
    ("other", "cause"), [("resnet10t", "Missing"), ("resnet34", "deeper"), ("mobilenetv3_small_050", "Missing")]
)
def test_another_encoders_weights_are_refused(other, cause, tmp_path):
    save_file(timm.create_model(other).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(FileError, match=f"not weights of the encoder 'resnet18'.*{cause}"):
        load_pretrained_encoder(build("lite", {"encoder": "resnet18"}), str(tmp_path))


def test_missing_and_damaged_files_are_named(tmp_path):
    network = build("lite")
    with pytest.raises(FileError, match="no such directory"):
        load_pretrained_encoder(network, str(tmp_path / "absent"))
    with pytest.raises(FileError, match=r"contains no model\.safetensors"):
        load_pretrained_encoder(network, str(tmp_path))
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(FileError, match=r"model\.safetensors: damaged"):
        load_pretrained_encoder(network, str(tmp_path))


def test_a_pickle_cannot_run_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Marker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(FileError, match="more than plain tensors"):
        load_pretrained_encoder(build("lite"), str(tmp_path))
    assert not (tmp_path / "ran").exists()
