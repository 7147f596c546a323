"""Making an ONNX graph read its weights from a safetensors file, so that both runtimes share one copy."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from safetensors.torch import load_file

from endolens.export.graph_passes import replace_entries
from endolens.models.quantization import SCALE_SUFFIX, dequantize_weights

MIN_LINKED_SIZE = 1024
_DATA_TYPES = {"F32": TensorProto.FLOAT, "F16": TensorProto.FLOAT16, "I8": TensorProto.INT8}


class _WeightSource(NamedTuple):
    """An initializer, as a stored tensor that the exporter has transposed or multiplied by a BatchNorm's factor."""

    name: str
    is_transposed: bool = False
    factor: NDArray[np.float32] | None = None


def link_stored_weights(graph: GraphProto, weights_path: Path) -> None:
    """Replace each large initializer by external data and the operations that a runtime folds as it loads."""
    state = dequantize_weights(load_file(weights_path))
    weights = {name: tensor.float().numpy() for name, tensor in state.items() if tensor.numel() > MIN_LINKED_SIZE}
    external = _read_external_tensors(weights_path)
    nodes: list[NodeProto] = []
    initializers: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        if not (source := next(_find_sources(numpy_helper.to_array(tensor), weights), None)):
            initializers[tensor.name] = tensor
            continue
        steps: list[tuple[str, list[TensorProto], dict]] = [("Cast", [], {"to": TensorProto.FLOAT})]
        if source.name + SCALE_SUFFIX in external:
            steps.append(("Mul", [external[source.name + SCALE_SUFFIX]], {}))
        if source.is_transposed:
            steps.append(("Transpose", [], {}))
        if source.factor is not None:
            steps.append(("Mul", [numpy_helper.from_array(source.factor, f"{tensor.name}.factor")], {}))
        value = external[source.name].name
        initializers[value] = external[source.name]
        for index, (operator, operands, attributes) in enumerate(steps, 1):
            output = tensor.name if index == len(steps) else f"{tensor.name}.step{index}"
            operands_by_name = {operand.name: operand for operand in operands}
            nodes.append(helper.make_node(operator, [value, *operands_by_name], [output], **attributes))
            initializers |= operands_by_name
            value = output
    replace_entries(graph, "node", [*nodes, *graph.node])
    replace_entries(graph, "initializer", list(initializers.values()))


def _find_sources(array: NDArray, weights: Mapping[str, NDArray[np.float32]]) -> Iterator[_WeightSource]:
    for name, weight in weights.items():
        if np.array_equal(array, weight):
            yield _WeightSource(name)
        elif np.array_equal(array, weight.T):
            yield _WeightSource(name, is_transposed=True)
        elif array.shape == weight.shape and weight.ndim == 4:
            for axes in ((1, 2, 3), (0, 2, 3)):  # a transposed convolution has its output channels second
                norm = np.square(weight, dtype=float).sum(axes, keepdims=True)
                factor = ((array * weight).sum(axes, float, keepdims=True) / norm.clip(1e-30)).astype(np.float32)
                if np.allclose(weight * factor, array, rtol=1e-5, atol=1e-9):
                    yield _WeightSource(name, factor=factor)


def _read_external_tensors(weights_path: Path) -> dict[str, TensorProto]:
    """Return a reference to the bytes of each tensor in the file. The safetensors library does not give offsets."""
    with weights_path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    tensors = {}
    for name, entry in header.items():
        if entry.get("dtype") in _DATA_TYPES:
            start, end = entry["data_offsets"]
            tensor = tensors[name] = TensorProto(name=f"stored.{name}", dims=entry["shape"])
            tensor.data_type, tensor.data_location = _DATA_TYPES[entry["dtype"]], TensorProto.EXTERNAL
            location = {"location": weights_path.name, "offset": data_offset + start, "length": end - start}
            for key, value in location.items():
                tensor.external_data.add(key=key, value=str(value))
    return tensors
