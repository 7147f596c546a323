"""Helpers of the scripts that add a module to a frozen, trained network."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.datasets.hashes import compute_frame_hash, pack_hashes, unpack_hashes
from endolens.media.images import read_image
from endolens.modelfile.info import ModelInfo
from endolens.models.network import Network
from endolens.models.registry import build
from endolens.models.storage import describe, load_network, save_network

STORED_SIZE = 448
"""Frames are cropped to the field of view and resized to this size before augmentation."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="a model's name, a run directory or a model file")
    parser.add_argument("data_directory", type=Path, help="laid out as docs/how-to/reproducing.md describes")
    parser.add_argument("cache_directory", type=Path, help="keeps this model's frozen features between runs")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the model file to write")
    return parser


def load_frozen_network(model: str, **options: int) -> tuple[Network, ModelInfo]:
    """Return the network in eval mode. A module that `options` adds has random weights."""
    trained, info = load_network(model)
    network = build(info.architecture, info.options | options, trained.class_count)
    network.load_state_dict(trained.state_dict(), strict=False)
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last), info


def resize_batch(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True).contiguous(memory_format=torch.channels_last)


def save_extended_network(
    path: Path, network: Network, info: ModelInfo, frame_paths: Iterable[Path], module_name: str, data: str
) -> None:
    """Write the model file, with the new module's `data` and frames added to its training metadata."""
    hashes = [
        *unpack_hashes(info.training.frame_hashes),
        *(compute_frame_hash(read_image(each)) for each in set(frame_paths)),
    ]
    changes = {
        "data": f"{info.training.data}; for its {module_name}, also {data}",
        "method": f"{info.training.method}; then a {module_name} on frozen features",
        "frame_hashes": pack_hashes(hashes),
    }
    cost = describe(info.architecture, network, info.input_size).model_dump(include={"options", "parameters", "gmac"})
    save_network(path, network, info.replace(**cost, training=info.training.model_copy(update=changes)))
