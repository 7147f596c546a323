"""A network captured as CUDA graphs, each of which launches all its kernels in one call."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from endolens.core.arrays import Pixels
from endolens.inference.runtimes.torch_runtime import to_network_input
from endolens.models.network import Network

BATCH_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32)
"""A batch is padded to the next of these."""
STREAM_COUNT = 2
"""While one stream computes a batch, the other's is staged and transferred."""
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Without cuDNN's, which compiles a kernel for each new shape."""
_CAPTURE_EXECUTOR = ThreadPoolExecutor(1, "endolens-capture")
"""torch allows one capture at a time in a process, and caches cuDNN's plans per thread."""
_LAUNCH_LOCK = threading.Lock()
"""Keeps replays out of a capture: both use the state of torch's random number generator."""

FrameOutputs: TypeAlias = dict[str, NDArray[Any]]
"""One frame of `compute_graph_outputs`, in pinned memory."""


class InferenceRequest(NamedTuple):
    """An (S, S, 3) RGB uint8 `image`, and whether to restore it."""

    image: Pixels
    restore: bool


class GraphKey(NamedTuple):
    """What a graph was captured for."""

    batch_size: int
    restore: bool


def compute_graph_outputs(network: Network, images: Tensor, restore: bool) -> dict[str, Tensor]:
    """Run a float16 `network` on uint8 `images` (B, S, S, 3).

    Returns:
        Float32 `logits` and `presence`, and `restored` as uint8 (B, S, S, 3), which is a quarter of the bytes to
        transfer. All the logits of a frame are NaN if any of its outputs overflowed.
    """
    outputs = network.compute_named_outputs(to_network_input(images, torch.float16), restore)
    checksum = torch.stack([output.sum((1, 2, 3), dtype=torch.float32) for output in outputs.values()]).sum(0)
    outputs["logits"] = outputs["logits"] + 0 * checksum.view(-1, 1, 1, 1)
    restored = outputs.pop("restored", None)
    outputs = {name: output.float().contiguous() for name, output in outputs.items()}
    if restored is not None:
        levels = torch.add(restored.new_full((), 0.5), restored, alpha=255)  # the cast truncates
        outputs["restored"] = torch.empty_like(images).copy_(levels.permute(0, 2, 3, 1))
    return outputs


def start_library_initialization(device: torch.device) -> None:
    """Create the CUDA context and load cuDNN and cuBLAS on the capture thread, while the caller builds its network."""

    def run_operators() -> None:
        image = torch.ones(1, 8, 8, 8, dtype=torch.float16, device=device).to(memory_format=torch.channels_last)
        matrix = F.conv2d(image, image, padding=4)[0, 0]
        torch.addmm(matrix[0], matrix, matrix)

    _CAPTURE_EXECUTOR.submit(run_operators)  # an error here recurs in the first warm-up, which raises it


class _GraphStream:
    """A CUDA stream with its own input buffers, memory pool and graphs. It runs one batch at a time."""

    def __init__(self, network: Network, input_size: int, device: torch.device) -> None:
        self._network, self._pool = network, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        # Any thread that frees a pinned output records an event on `_stream`, so that stream must never be capturing.
        # cuBLAS has a workspace for each capture stream, so graphs that run concurrently cannot share one.
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._graphs: dict[GraphKey, tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]] = {}
        self._host_images = torch.zeros(BATCH_SIZES[-1], input_size, input_size, 3, dtype=torch.uint8).pin_memory()
        self._device_images = self._host_images.to(device, copy=True)

    def warm_up(self, key: GraphKey) -> None:
        """Run the network eagerly. cuDNN and cuBLAS initialise per stream and shape, which a capture forbids."""
        with torch.cuda.stream(self._capture_stream):
            self._compute_outputs(key)

    def capture_graph(self, key: GraphKey) -> None:
        """Capture the graph for `key`, after `warm_up` on the same thread."""
        with _LAUNCH_LOCK, torch.cuda.stream(self._capture_stream):
            graph = torch.cuda.CUDAGraph()
            # The default mode would forbid other threads to allocate memory or to synchronise their streams.
            with torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"):
                outputs = self._compute_outputs(key)
        self._graphs[key] = graph, outputs

    def run_graph(self, key: GraphKey, images: Sequence[Pixels]) -> list[FrameOutputs]:
        """Return the outputs of up to `key.batch_size` `images`."""
        count, (graph, outputs) = len(images), self._graphs[key]
        host_images = self._host_images[:count]
        np.stack(images, out=host_images.numpy())
        with _LAUNCH_LOCK, torch.cuda.stream(self._stream):
            self._device_images[:count].copy_(host_images, non_blocking=True)
            graph.replay()
            # Each copy is in new pinned memory, so the callers can read it while the next batch runs.
            arrays = [output[:count].to("cpu", non_blocking=True, copy=True).numpy() for output in outputs.values()]
        self._stream.synchronize()
        return [dict(zip(outputs, rows, strict=True)) for rows in zip(*arrays, strict=True)]

    def _compute_outputs(self, key: GraphKey) -> dict[str, Tensor]:
        with torch.no_grad(), sdpa_kernel(_ATTENTION_BACKENDS):
            return compute_graph_outputs(self._network, self._device_images[: key.batch_size], key.restore)


class CudaGraphRunner:
    """Runs `network` in float16 on `STREAM_COUNT` streams.

    Only the first call waits for a warm-up, which takes about a second. Other batch sizes are warmed up in the
    background, and meanwhile run on the graphs that exist. The capture itself is short and always happens within a
    call, because it fails if the application synchronises the device at the same time.
    """

    def __init__(self, network: Network, input_size: int, device: torch.device) -> None:
        self.network = network.half().to(memory_format=network.memory_format).to(device)
        self._streams = [_GraphStream(self.network, input_size, device) for _ in range(STREAM_COUNT)]
        self._lock = threading.RLock()
        self._captured_sizes: dict[bool, set[int]] = {False: set(), True: set()}
        self._pending_warm_up: tuple[GraphKey, Future[None]] | None = None

    def run_batch(self, stream_index: int, requests: Sequence[InferenceRequest]) -> list[FrameOutputs]:
        """Return each request's outputs. Concurrent calls must differ in `stream_index`."""
        key = self._select_graph(len(requests), any(request.restore for request in requests))
        images, stream = [request.image for request in requests], self._streams[stream_index]
        chunks = (images[start : start + key.batch_size] for start in range(0, len(images), key.batch_size))
        return [outputs for chunk in chunks for outputs in stream.run_graph(key, chunk)]

    def prepare_graph(self, key: GraphKey) -> None:
        """Block until the graph for `key` is captured on every stream."""
        with self._lock:
            self._finish_capture()
            if key.batch_size not in self._captured_sizes[key.restore]:
                self._start_warm_up(key)
                self._finish_capture()

    def _select_graph(self, image_count: int, restore: bool) -> GraphKey:
        """Return the smallest captured graph that holds `image_count` images or, if none does, the largest."""
        best_size, sizes = next(size for size in BATCH_SIZES if size >= image_count), self._captured_sizes[restore]
        with self._lock:
            if not sizes:
                self.prepare_graph(GraphKey(1, restore))
            if self._pending_warm_up and self._pending_warm_up[1].done():
                self._finish_capture()
            if best_size not in sizes and not self._pending_warm_up:
                self._start_warm_up(GraphKey(best_size, restore))
            return GraphKey(min((size for size in sizes if size >= image_count), default=max(sizes)), restore)

    def _start_warm_up(self, key: GraphKey) -> None:
        def warm_up_streams() -> None:
            for stream in self._streams:
                stream.warm_up(key)

        self._pending_warm_up = key, _CAPTURE_EXECUTOR.submit(warm_up_streams)

    def _finish_capture(self) -> None:
        if self._pending_warm_up:
            (key, warm_up), self._pending_warm_up = self._pending_warm_up, None
            warm_up.result()
            for stream in self._streams:
                _CAPTURE_EXECUTOR.submit(stream.capture_graph, key).result()
            self._captured_sizes[key.restore].add(key.batch_size)
