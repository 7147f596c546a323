"""Running a safetensors model through torch in plain float32, on any device."""

import threading
from pathlib import Path

import torch
from torch import Tensor

from endolens.core.arrays import Pixels
from endolens.core.errors import UsageError
from endolens.core.parallel import get_core_count
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.runtimes.providers import DEVICE_NAMES
from endolens.models.network import Network
from endolens.models.storage import load_network


def select_device(name: str) -> torch.device:
    """Return the device called `name`. `auto` is the accelerator if there is one. Raises UsageError if absent."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"Unknown device {name!r}. Use {DEVICE_NAMES}.") from error
    device_count = torch.accelerator.device_count() if accelerator and device.type == accelerator.type else 0
    if device.type != "cpu" and (device.index or 0) >= device_count:
        raise UsageError(f"torch finds no device {name!r} on this machine. Use --device cpu.")
    return device


def to_network_input(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert uint8 `images` (B, H, W, 3) to `dtype` values from 0 to 1, shaped (B, 3, H, W)."""
    return images.permute(0, 3, 1, 2).to(dtype) / 255


def run_network(network: Network, images: Tensor, restore: bool) -> dict[str, Tensor]:
    """Return the fields of `RuntimeOutputs`, batched and in float32, for uint8 `images` (B, H, W, 3)."""
    batch = to_network_input(images, torch.float32)
    outputs = network.compute_named_outputs(batch, restore)
    restored = outputs.pop("restored", None)
    outputs = {name: output.contiguous() for name, output in outputs.items()}
    if restored is not None:
        outputs["restoration_residual"] = ((restored - batch) * 255).permute(0, 2, 3, 1).contiguous()
    return outputs


class TorchRuntime:
    """The `Runtime` for safetensors files."""

    def __init__(self, path: Path, device: str, threads: int | None = None) -> None:
        self.path, self.device = path, select_device(device)
        self.name = f"torch ({self.device.type})"
        self.concurrency = threads or get_core_count()
        network, self.info = load_network(path)
        self.network = network.to(self.device).to(memory_format=network.memory_format)
        self._lock = threading.Lock()  # torch parallelises each call across the cores

    def run(self, image: Pixels, *, restore: bool, alone: bool) -> RuntimeOutputs:
        """See `Runtime.run`."""
        with self._lock, torch.inference_mode():
            outputs = run_network(self.network, torch.tensor(image, device=self.device)[None], restore)
            return RuntimeOutputs(**{name: output[0].cpu().numpy() for name, output in outputs.items()})
