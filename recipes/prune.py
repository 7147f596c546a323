"""Prune a trained lite: prune.py MODEL DATASET... -o FILE.safetensors

The datasets supply calibration images. The result needs further training, as in the recipe of `fast` in README.md.
"""

import argparse
import math
import random
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from pruning import prune_channels, remove_last_blocks

from endolens.datasets.folder import open_datasets
from endolens.models.lite.network import Lite
from endolens.models.storage import describe, load_network, save_network
from endolens.training.config.loading import build_recipe, read_config
from endolens.training.data.batches import BatchLoader
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.tensor_cache import CacheLocation

BATCH_SIZE = 4


def load_calibration_batches(datasets: list[Path], frame_count: int, size: int) -> list[torch.Tensor]:
    """Return (B, 3, size, size) batches, augmented and degraded as in training."""
    recipe = build_recipe([read_config("lite"), {"data": {"size": size}}])
    samples = [sample for dataset in open_datasets(datasets) for sample in dataset.samples]
    samples = random.Random(0).sample(samples, min(frame_count, len(samples)))
    frames = FrameCache(samples, recipe.data.cache_size, CacheLocation(torch.device("cpu"), math.inf, Path()))
    batches = BatchLoader(frames, np.ones(len(frames)), recipe, BATCH_SIZE).iterate_from(0)
    return [batch.image for batch in islice(batches, math.ceil(frame_count / BATCH_SIZE))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--share", type=float, default=0.7, help="the fraction of the hidden channels' time to keep")
    parser.add_argument("--attention-blocks", type=int, default=2)
    parser.add_argument("--detail-blocks", type=int, default=2)
    parser.add_argument("--frames", type=int, default=640)
    arguments = parser.parse_args()
    network, info = load_network(arguments.model)
    if not isinstance(network, Lite):
        parser.error(f"only lite can be pruned, not {info.architecture}")
    batches = load_calibration_batches(arguments.datasets, arguments.frames, info.input_size)
    network = remove_last_blocks(network, arguments.attention_blocks, arguments.detail_blocks)
    network = prune_channels(network, batches, arguments.share)
    cost = describe("lite", network, info.input_size)
    training = info.training.model_copy(update={"method": f"{info.training.method}; then pruned", "validation": {}})
    info = info.replace(options=cost.options, parameters=cost.parameters, gmac=cost.gmac, training=training)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    save_network(arguments.output, network, info)
    print(f"{info.parameters / 1e6:.2f} M parameters, {info.gmac:.2f} GMAC, {info.options}")
