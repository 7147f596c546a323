"""ONNX Runtime's execution providers for GPUs and neural engines, and the check that one really runs a model."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from endolens.core.errors import UsageError


class ExecutionProvider(NamedTuple):
    """An execution provider's `name` in ONNX Runtime, the `package` that has it, and its `options`."""

    name: str
    package: str
    options: dict[str, str]

    def is_installed(self) -> bool:
        """Return whether the installed ONNX Runtime was built with this provider. It may still find no device."""
        return self.name in onnxruntime.get_available_providers()


CPU_PROVIDER = ExecutionProvider("CPUExecutionProvider", "onnxruntime", {})
PROVIDERS = {
    "cuda": ExecutionProvider("CUDAExecutionProvider", "onnxruntime-gpu", {"device_id": "0"}),
    "directml": ExecutionProvider("DmlExecutionProvider", "onnxruntime-directml, on Windows", {"device_id": "0"}),
    "coreml": ExecutionProvider("CoreMLExecutionProvider", "onnxruntime, on macOS", {"ModelFormat": "MLProgram"}),
}
DEVICE_NAMES = "auto, cpu, cuda, cuda:N, mps, coreml, directml or directml:N"


def find_provider(device: str) -> ExecutionProvider | None:
    """Return the provider for `device`, installed or not, or None if `device` is not one of ONNX Runtime's."""
    if device in ("auto", "cpu"):
        return CPU_PROVIDER
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", device)
    if not match or not (provider := PROVIDERS.get(match[1])):
        return None
    if match[2] is None:
        return provider
    return provider._replace(options={"device_id": match[2]}) if "device_id" in provider.options else None


def check_profile(profile_path: Path, provider: ExecutionProvider) -> None:
    """Raise UsageError unless `provider` ran an operator in the ONNX Runtime profile at `profile_path`.

    ONNX Runtime falls back to the CPU with only a log message if a provider fails to load or supports no operator.
    """
    events = json.loads(profile_path.read_text("utf-8"))
    if not any(event.get("args", {}).get("provider") == provider.name for event in events):
        raise UsageError(
            f"{provider.name} ran no part of the model, so it would run on the CPU. "
            "Check its driver and libraries, or use --device cpu."
        )
