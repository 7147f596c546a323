"""Networks to and from safetensors model files."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from endolens.core.errors import FileError, UsageError
from endolens.core.files import write_bytes
from endolens.modelfile.architectures import get_architecture
from endolens.modelfile.header import read_model_info
from endolens.modelfile.info import ModelInfo
from endolens.modelfile.locate import locate_model
from endolens.models.network import Network
from endolens.models.quantization import dequantize_weights, quantize_weights
from endolens.models.registry import build


def describe(architecture: str, network: Network, input_size: int, **settings: Any) -> ModelInfo:
    """Return the metadata of `network`, with its cost at `input_size`.

    `settings` are further fields of `ModelInfo`. For several classes, give `classes`, with a `ClassSpec` for each.
    """
    if (spec_count := len(settings.get("classes", [None]))) != network.class_count:
        raise UsageError(f"classes must have {network.class_count} entries, as the network has, got {spec_count}.")
    with torch.random.fork_rng(devices=[]):  # building the copy must not change a seeded run
        gmac = count_gmac(network.build_variant(network.class_count), input_size)
    return ModelInfo(
        architecture=architecture,
        options=network.options.model_dump(mode="json"),
        input_size=input_size,
        restores=network.restores,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        gmac=gmac,
        **settings,
    )


def count_gmac(network: Network, input_size: int) -> float:
    """Return the billions of multiply-adds for one frame, attention products included."""
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        network.eval()(torch.zeros(1, 3, input_size, input_size))
    return round(counter.get_total_flops() / 2e9, 3)


def save_network(path: Path, network: Network, info: ModelInfo, *, half: bool = False, int8: bool = False) -> None:
    """Write a safetensors model file. `half` stores floats in 16 bits, and `int8` the large matrices in 8 bits."""
    state = network.state_dict()
    weights = {
        name: (tensor.half() if half and tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in state.items()
    }
    if int8:
        weights |= quantize_weights(state)
    write_bytes(path, save(weights, info.to_metadata()))


def load_network(model: str | os.PathLike[str]) -> tuple[Network, ModelInfo]:
    """Load a model as a torch module.

    Args:
        model: A bundled model's name, a run directory or a .safetensors file.

    Returns:
        The network, in float32 and eval mode on the CPU, and its metadata.
    """
    path = locate_model(model, for_torch=True)
    info = read_model_info(path)
    try:
        get_architecture(info.architecture)
    except UsageError as error:
        raise FileError(path, f"its architecture is not installed. {error} An ONNX export needs no plug-in.") from error
    try:
        network = build(info.architecture, info.options, len(info.classes))
        network.check_input_size(info.input_size)
        network.load_state_dict(dequantize_weights(load_file(path)))
    except (UsageError, RuntimeError) as error:
        cause = f"its weights do not match architecture={info.architecture!r} and its options: {str(error)[:200]}"
        raise FileError(path, cause) from error
    return network.eval(), info
