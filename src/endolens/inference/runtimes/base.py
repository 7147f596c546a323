"""The interface of a runtime, and the selection of one for a model file."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from endolens.core.arrays import FloatMap, Pixels
from endolens.core.errors import UsageError
from endolens.core.extras import has_extra, require_extra
from endolens.inference.runtimes.providers import CPU_PROVIDER, find_provider
from endolens.modelfile.architectures import BUNDLED_MODELS
from endolens.modelfile.info import ModelInfo
from endolens.modelfile.locate import INT8_GRAPHS, is_onnx, locate_model


class RuntimeOutputs(NamedTuple):
    """A network's float32 outputs for one image."""

    logits: FloatMap
    """(C, h, w), with one plane for each of the model's classes."""
    restoration_residual: FloatMap | None = None
    """(S, S, 3): what restoration adds to the image, in grey levels. None unless it was requested."""
    presence: FloatMap | None = None
    """(C, h, w) presence logits on a coarser grid than `logits`. None from a model without a presence head."""


class Runtime(Protocol):
    """A loaded model file. Thread-safe."""

    path: Path
    info: ModelInfo
    name: str
    concurrency: int
    """The number of concurrent calls that gives the best throughput."""

    def run(self, image: Pixels, *, restore: bool, alone: bool) -> RuntimeOutputs:
        """Run the network on one (S, S, 3) RGB uint8 `image` of the model's input size.

        With `alone`, the call may use every core. Otherwise it uses one, and calls run concurrently.
        """


def open_runtime(model: str | os.PathLike[str], device: str, threads: int | None) -> Runtime:
    """Return ONNX Runtime for an ONNX file and torch for a safetensors file. See `locate_model_for_device`."""
    path = locate_model_for_device(model, device)
    if is_onnx(path):
        from endolens.inference.runtimes.onnx_runtime import OnnxRuntime

        return OnnxRuntime(path, threads, device)
    require_extra("train", f"Running {model} on {device}" if device not in ("auto", "cpu") else f"Running {model}")
    from endolens.inference.runtimes.torch_runtime import TorchRuntime, select_device

    if select_device(device).type == "cuda":
        from endolens.inference.runtimes.cuda.runtime import CudaRuntime

        return CudaRuntime(path, device, threads)
    return TorchRuntime(path, device, threads)


def locate_model_for_device(model: str | os.PathLike[str], device: str) -> Path:
    """Return the file of `model` that runs on `device`, or raise `EndolensError` if its format cannot.

    A bundled model has both formats. It runs in ONNX Runtime, unless only torch has the device or torch has CUDA.
    """
    provider = find_provider(device)
    if provider is None or (device.startswith("cuda") and model in BUNDLED_MODELS and _has_torch_cuda()):
        return locate_model(model, for_torch=True)
    if provider == CPU_PROVIDER and isinstance(model, str) and model in INT8_GRAPHS:
        return INT8_GRAPHS[model]
    path = locate_model(model)
    if not is_onnx(path) and provider != CPU_PROVIDER and not device.startswith("cuda"):
        raise UsageError(f"--device {device} runs ONNX files. Convert {path} with `endolens export`.")
    return path


def _has_torch_cuda() -> bool:
    if not has_extra("train"):
        return False
    from endolens.inference.runtimes.torch_runtime import select_device

    return select_device("auto").type == "cuda"
