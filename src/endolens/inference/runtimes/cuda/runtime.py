"""The runtime for `--device cuda`."""

import math
import warnings
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from endolens.core.arrays import Pixels
from endolens.core.parallel import get_core_count
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.runtimes.batching import DynamicBatcher
from endolens.inference.runtimes.cuda import graphs
from endolens.inference.runtimes.cuda.fusing import fuse_layers
from endolens.inference.runtimes.torch_runtime import TorchRuntime, select_device
from endolens.models.storage import load_network

EXTRA_THREAD_COUNT = 4
"""Threads that wait for the GPU use no core, so there are more threads than cores."""


class CudaRuntime:
    """The `Runtime` that batches concurrent calls into CUDA graphs, and reruns in float32 after an overflow."""

    name = "torch (cuda, float16 graphs)"

    def __init__(self, path: Path, device: str, threads: int | None = None) -> None:
        self.path, self.device = path, select_device(device)
        self.concurrency = threads or get_core_count() + EXTRA_THREAD_COUNT
        graphs.start_library_initialization(self.device)
        network, self.info = load_network(path)
        fuse_layers(network)
        self.graph_runner = graphs.CudaGraphRunner(network, self.info.input_size, self.device)
        self._batcher = DynamicBatcher(self.graph_runner.run_batch, graphs.BATCH_SIZES[-1], graphs.STREAM_COUNT)

    @cached_property
    def float32_runtime(self) -> TorchRuntime:
        """The same model in eager float32, loaded on first use."""
        return TorchRuntime(self.path, str(self.device))

    def run(self, image: Pixels, *, restore: bool, alone: bool) -> RuntimeOutputs:
        """See `Runtime.run`."""
        restore = restore and self.info.restores
        outputs = self._batcher(graphs.InferenceRequest(image, restore))
        if math.isnan(outputs["logits"].item(0)):
            warnings.warn(f"{self.path} overflows in float16; such frames run in float32, more slowly.", stacklevel=1)
            return self.float32_runtime.run(image, restore=restore, alone=alone)
        # A result can be long-lived, so it must not hold pinned memory.
        residual = (
            np.asarray(cv2.subtract(outputs["restored"], image, dtype=cv2.CV_32F), np.float32) if restore else None
        )
        presence = outputs["presence"].copy() if "presence" in outputs else None
        return RuntimeOutputs(outputs["logits"].copy(), residual, presence)
