"""The fraction of a training step that the network takes, against data loading, augmentation and degradation.

python benchmarks/training.py data/train/kvasir [--models lite endocaver] [--batch-size 8] [--stream]
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from endolens.datasets.folder import open_dataset
from endolens.modelfile.architectures import list_architectures
from endolens.training.config.job import TrainingJob
from endolens.training.data.batches import BatchLoader
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.tensor_cache import CacheLocation
from endolens.training.devices import create_fabric
from endolens.training.learner import Learner
from endolens.training.setup import create_training_setup

FRAME_COUNT = 64


def read_clock_s() -> float:
    """Return the time once the GPU, if there is one, has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_training_step(model: str, arguments: argparse.Namespace, directory: Path) -> str:
    """Return a line with the mean times of loading a batch and of training `model` on it."""
    job = TrainingJob(datasets=[arguments.dataset], output=directory, model=model, from_scratch=True)
    fabric, setup = create_fabric("auto", 1, 1), create_training_setup(job)
    recipe, is_cpu = setup.recipe, fabric.device.type == "cpu"
    batch_size = arguments.batch_size or (recipe.schedule.cpu_batch_limit if is_cpu else recipe.schedule.batch_size)
    location = CacheLocation(fabric.device, 0 if arguments.stream else np.inf, directory)
    frames = FrameCache(open_dataset(arguments.dataset).samples[:FRAME_COUNT], recipe.data.cache_size, location)
    learner, warmup_count, times_s = Learner(fabric, setup.network, None, recipe), len(recipe.data.input_sizes), []
    with closing(BatchLoader(frames, np.ones(len(frames)), recipe, batch_size).iterate_from(0)) as batches:
        for step in range(warmup_count + arguments.steps):
            start_s, batch, loaded_s = read_clock_s(), next(batches), read_clock_s()
            learner.train_step(batch, step, 0.5)
            times_s.append((loaded_s - start_s, read_clock_s() - loaded_s))
    data_s, network_s = np.mean(times_s[warmup_count:], axis=0)
    return (
        f"{model:10} batch {batch_size:3}  data {data_s * 1000:6.0f} ms  network {network_s * 1000:6.0f} ms  "
        f"= {network_s / (data_s + network_s):.0%} of a step, {batch_size / (data_s + network_s):.1f} frames/s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--models", nargs="+", default=list(list_architectures()))
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--stream", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for model in arguments.models:
            print(measure_training_step(model, arguments, Path(directory)), flush=True)
