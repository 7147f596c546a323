"""`endolens import`, on a checkpoint with the authors' layout and random weights.

`endocaver_reference.npz` holds the key names and shapes of the authors' module (ReaganWu/EndoCaver, commit be4318f),
and that module's outputs for `make_image()` with the weights of `make_tensor`.
"""

import argparse
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from endolens.core.errors import FileError, UsageError
from endolens.models.storage import load_network

REFERENCE_PATH = Path(__file__).with_name("endocaver_reference.npz")


def make_tensor(key, shape):
    """Seeded by `key`, and scaled so that every layer affects the outputs. RandomState's stream never changes."""
    if key.endswith("num_batches_tracked"):
        return torch.tensor(1)
    values = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        values *= (2 / np.prod(shape[1:])) ** 0.5
    else:
        values = 0.3 * values + key.endswith(("weight", "running_var"))
    return torch.from_numpy(values).float()


def make_image():
    return torch.from_numpy(np.random.RandomState(0).rand(1, 3, 64, 64)).float()


@pytest.fixture(scope="module")
def state_dict():
    shapes = json.loads(str(np.load(REFERENCE_PATH)["shapes"]))
    return {key: make_tensor(key, shape) for key, shape in shapes.items()}


@pytest.fixture
def run_import(run_command_in_process, tmp_path):
    def run(checkpoint, *options):
        path, output = tmp_path / "checkpoint.pt", tmp_path / "imported.safetensors"
        path.write_bytes(checkpoint) if isinstance(checkpoint, bytes) else torch.save(checkpoint, path)
        run_command_in_process("import", path, "-o", output, *options)
        return load_network(output)

    return run


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"model": weights, "val_dice": np.float64(0.9), "args": argparse.Namespace(lr=1e-4)},
        lambda weights: {"epoch": 3, "model_state_dict": add_prefix("module._orig_mod.", weights)},
    ],
    ids=["bare", "authors-script", "ddp-compiled"],
)
def test_the_imported_network_gives_the_authors_outputs(run_import, state_dict, wrap):
    network, info = run_import(wrap(state_dict))
    with torch.no_grad():
        logits, restored, *_ = network(make_image())
    reference = np.load(REFERENCE_PATH)
    assert reference["probability"].std() > 0.01
    np.testing.assert_allclose(logits.sigmoid(), reference["probability"], atol=1e-5)
    np.testing.assert_allclose(restored, reference["restored"], atol=1e-5)
    assert (info.input_size, info.threshold, info.min_confidence) == (224, 0.5, 0)
    assert not info.crop


def remove_keys(weights, fragment):
    return {key: tensor for key, tensor in weights.items() if fragment not in key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: remove_keys(weights, "cross_attn_future"), "Missing key.*segmentation.final.align"),
        (lambda weights: remove_keys(weights, "attention.self.key"), "does not match.*attn.k"),
        (lambda weights: weights | {"extra.weight": torch.ones(1)}, "Unexpected key.*extra.weight"),
        (
            lambda weights: weights | {"decoder_seg.final_conv.bias": torch.ones(2)},
            "size mismatch for segmentation.head.bias",
        ),
        (lambda weights: weights | {"decoder_seg.final_conv.bias": torch.tensor([torch.nan])}, "not finite"),
        (lambda _: {"model": torch.nn.Linear(2, 2).state_dict()}, "not an EndoCaver checkpoint"),
        (lambda _: [1, 2], "not an EndoCaver checkpoint"),
        (lambda _: torch.nn.Linear(2, 2), r"Linear object.*state_dict\(\)"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda _: b"<!DOCTYPE html>", "damaged"),
        (lambda _: b"", "damaged"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_the_cause(run_import, state_dict, tmp_path, change, message):
    with pytest.raises(FileError, match=message):
        run_import(change(state_dict))
    assert not (tmp_path / "imported.safetensors").exists()


def test_an_existing_output_needs_overwrite(run_import, state_dict, tmp_path):
    (tmp_path / "imported.safetensors").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        run_import(state_dict)
    assert (tmp_path / "imported.safetensors").read_text() == "mine"
    assert run_import(state_dict, "--overwrite")[1].architecture == "endocaver"
