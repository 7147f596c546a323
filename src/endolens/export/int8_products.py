"""8-bit arithmetic for a graph's wide matrix products, in ONNX Runtime on a CPU."""

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from endolens.export.graph_passes import add_initializer, replace_entries

MIN_INPUT_WIDTH, MIN_OUTPUT_WIDTH = 160, 112
"""In a narrower product, converting the activations costs more than 8 bits save."""
MAX_WEIGHT = 63
"""Without VNNI, x86 adds pairs of uint8 by int8 products in 16 bits, which 7-bit weights cannot saturate."""
_DOMAIN = "com.microsoft"


def quantize_wide_products(model: ModelProto) -> None:
    """Make each wide linear layer and 1x1 convolution quantise its input at run time, which needs no calibration.

    The float weights stay in the graph, behind nodes that the runtime folds, so `link_stored_weights` finds them.
    """
    graph, nodes = model.graph, []
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    # ONNX Runtime fuses HardSwish into a float convolution. As a separate pass, it would cancel the gain.
    activated = {node.input[0] for node in graph.node if node.op_type == "HardSwish"}
    for node in graph.node:
        weight = weights.get(node.input[1]) if node.op_type in ("Conv", "MatMul") else None
        source, output = node.input[0], node.output[0]
        if weight is not None and node.op_type == "MatMul" and _is_wide(weight):
            nodes += _build_product(graph, [source, node.input[1]], weight, output)
        elif (
            weight is not None
            and weight.shape[2:] == (1, 1)
            and _is_wide(weight[:, :, 0, 0].T)
            and _is_plain_convolution(node)
            and output not in activated
            and source in shapes
            and shapes[source][2].dim_value > 1
        ):
            axes = add_initializer(graph, f"{output}.axes", np.array([2, 3], np.int64))
            inputs = [f"{output}.pixels", f"{output}.matrix", *node.input[2:]]
            nodes += [
                helper.make_node("Transpose", [source], [inputs[0]], perm=[0, 2, 3, 1]),
                helper.make_node("Squeeze", [node.input[1], axes], [f"{output}.rows"]),
                helper.make_node("Transpose", [f"{output}.rows"], [inputs[1]], perm=[1, 0]),
                *_build_product(graph, inputs, weight[:, :, 0, 0].T, f"{output}.product"),
                helper.make_node("Transpose", [f"{output}.product"], [output], perm=[0, 3, 1, 2]),
            ]
        else:
            nodes.append(node)
    replace_entries(graph, "node", nodes)
    model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))


def _is_wide(matrix: NDArray) -> bool:
    return matrix.ndim == 2 and matrix.shape[0] >= MIN_INPUT_WIDTH and matrix.shape[1] >= MIN_OUTPUT_WIDTH


def _is_plain_convolution(node: NodeProto) -> bool:
    """Return whether `node` has one group, a stride of 1 and no padding."""
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return values.get("group", 1) == max(values.get("strides", [1])) == 1 and not any(values.get("pads", []))


def _build_product(graph: GraphProto, inputs: list[str], matrix: NDArray, output: str) -> list[NodeProto]:
    """Return the nodes for `inputs`: the activations, the (K, N) weights with the value `matrix`, and any bias."""
    source, weight, *bias = inputs
    scale = add_initializer(graph, f"{output}.scale", np.abs(matrix).max(0).clip(1e-12) / np.float32(MAX_WEIGHT))
    operands = [source, f"{output}.int8", scale, *(["", *bias] if bias else [])]
    return [
        helper.make_node("Div", [weight, scale], [f"{output}.steps"]),
        helper.make_node("Round", [f"{output}.steps"], [f"{output}.rounded"]),
        helper.make_node("Cast", [f"{output}.rounded"], [operands[1]], to=TensorProto.INT8),
        helper.make_node("DynamicQuantizeMatMul", operands, [output], domain=_DOMAIN),
    ]
