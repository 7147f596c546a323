"""Rewrites of what torch's exporter emits into equivalent forms that OpenCV's `dnn` module can import."""

import copy
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from endolens.export.graph_passes import add_initializer, remove_unused_nodes, replace_entries

Shapes: TypeAlias = dict[str, list[int]]
_FOLDED_OPERATORS = ("Add", "Sub", "Mul", "Div", "Gather", "Transpose")


def make_portable(model: ModelProto) -> None:
    """Apply all rewrites to `model`, in place. Its outputs change only by rounding."""
    _fold_constants(model.graph)
    _reorder_gelu_products(model.graph)
    _rescale_hard_sigmoids(model.graph)
    shapes = _infer_batch_shapes(model)
    _make_reshapes_constant(model.graph, shapes)
    _make_resizes_constant(model.graph, shapes)
    _separate_broadcast_sums(model.graph, shapes)
    remove_unused_nodes(model.graph)


def _fold_constants(graph: GraphProto) -> None:
    """Evaluate the nodes that read only constants. The exporter leaves large ones, which OpenCV 4 cannot broadcast."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type in _FOLDED_OPERATORS and constants.keys() >= set(node.input):
            (value,) = ReferenceEvaluator(node).run(None, {name: constants[name] for name in node.input})
            constants[add_initializer(graph, node.output[0], np.asarray(value))] = np.asarray(value)
        else:
            nodes.append(node)
    replace_entries(graph, "node", nodes)


def _reorder_gelu_products(graph: GraphProto) -> None:
    """Turn x * (0.5 * (1 + erf)) into (x * (1 + erf)) * 0.5.

    OpenCV's GELU fusion matches both, then reads the last factor as a constant, and segfaults on the first form.
    """
    producers = {output: node for node in graph.node for output in node.output}

    def get_producer(node: NodeProto | None, input_index: int, operator: str) -> NodeProto | None:
        producer = producers.get(node.input[input_index]) if node else None
        return producer if producer and producer.op_type == operator else None

    for outer in graph.node:
        inner = get_producer(outer, 1, "Mul") if outer.op_type == "Mul" else None
        is_gelu = get_producer(get_producer(inner, 1, "Add"), 0, "Erf")
        if inner and is_gelu and sum(inner.output[0] in node.input for node in graph.node) == 1:
            x, half = outer.input[0], inner.input[0]
            inner.input[0], outer.input[:] = x, [inner.output[0], half]


def _rescale_hard_sigmoids(graph: GraphProto) -> None:
    """Move each HardSigmoid's `alpha` into a product before it.

    OpenCV fuses x * HardSigmoid(y) into HardSwish(y) even if x is not y, which breaks squeeze-and-excitation blocks.
    """
    nodes = []
    for node in graph.node:
        if node.op_type == "HardSigmoid" and (alpha := next((x for x in node.attribute if x.name == "alpha"), None)):
            scaled = f"{node.output[0]}.scaled"
            factor = add_initializer(graph, f"{scaled}.factor", np.array(alpha.f, np.float32))
            nodes.append(helper.make_node("Mul", [node.input[0], factor], [scaled]))
            node.input[0], alpha.f = scaled, 1
        nodes.append(node)
    replace_entries(graph, "node", nodes)


def _make_reshapes_constant(graph: GraphProto, shapes: Shapes) -> None:
    """Replace each target shape that is computed at run time by a constant."""
    for node in graph.node:
        if node.op_type == "Reshape" and (target := shapes.get(node.output[0])) and target.count(-1) <= 1:
            node.input[1] = add_initializer(graph, f"{node.output[0]}.shape", np.array(target, np.int64))
            node.ClearField("attribute")


def _make_resizes_constant(graph: GraphProto, shapes: Shapes) -> None:
    """Replace each output size that is computed at run time by constant scales, if they are exact in float32."""
    for node in graph.node:
        if node.op_type == "Resize" and node.input[0] in shapes and node.output[0] in shapes:
            source, target = shapes[node.input[0]], shapes[node.output[0]]
            scales = np.divide(target, source).astype(np.float32)
            if np.array_equal(scales.astype(float) * source, target):
                node.input[1:] = ["", add_initializer(graph, f"{node.output[0]}.scales", scales)]


def _separate_broadcast_sums(graph: GraphProto, shapes: Shapes) -> None:
    """Put a Reshape after a convolution whose output is broadcast in a sum, which OpenCV 5 would fuse as a residual."""
    convolved, nodes = {node.output[0] for node in graph.node if node.op_type == "Conv"} & shapes.keys(), []
    for node in graph.node:
        if node.op_type == "Add":
            for index, name in enumerate(node.input):
                if name in convolved and shapes[name] != shapes.get(node.output[0]):
                    node.input[index] = f"{node.output[0]}.operand{index}"
                    target = add_initializer(graph, f"{node.input[index]}.shape", np.array(shapes[name], np.int64))
                    nodes.append(helper.make_node("Reshape", [name, target], [node.input[index]]))
        nodes.append(node)
    replace_entries(graph, "node", nodes)


def _infer_batch_shapes(model: ModelProto) -> Shapes:
    """Return the shapes that are fully known, with -1 for each dimension that depends on the batch size."""
    shapes, other_shapes = (_infer_shapes(model, batch_size) for batch_size in (1, 2))
    return {
        name: [size if size == other_size else -1 for size, other_size in zip(shape, other_shapes[name], strict=True)]
        for name, shape in shapes.items()
        if all(shape)
    }


def _infer_shapes(model: ModelProto, batch_size: int) -> Shapes:
    """Return the shape of each value at `batch_size`, with 0 for an unknown dimension."""
    fixed = copy.deepcopy(model)
    fixed.graph.ClearField("value_info")
    fixed.graph.ClearField("output")
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch_size
    values = [*fixed.graph.input, *shape_inference.infer_shapes(fixed, data_prop=True).graph.value_info]
    tensors = {value.name: value.type.tensor_type for value in values if value.type.tensor_type.HasField("shape")}
    return {name: [dimension.dim_value for dimension in tensor.shape.dim] for name, tensor in tensors.items()}
