"""Changes to an exported graph that torch's exporter cannot express."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

CHANNEL_BLOCK_SIZE = 16
"""ONNX Runtime keeps channels in blocks of this many with AVX-512, and of half as many with AVX2."""


def strip_trace_metadata(graph: GraphProto) -> None:
    """Remove the stack traces that torch's exporter stores in `graph`, which contain local paths."""
    for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        entry.ClearField("metadata_props")


def split_unaligned_concat_convs(graph: GraphProto) -> None:
    """Turn a convolution of two concatenated maps into the sum of two convolutions.

    ONNX Runtime converts the memory layout twice to concatenate maps that are not whole blocks of channels.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    use_counts = Counter(name for node in graph.node for name in node.input)
    concats = {node.output[0]: node for node in graph.node if node.op_type == "Concat" and len(node.input) == 2}
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type != "Conv" or not (concat := concats.get(node.input[0])):
            continue
        concatenated, name, *bias = node.input
        widths = [shapes[part][1].dim_value if part in shapes else 0 for part in concat.input]
        is_splittable = name in weights and weights[name].dims[1] == sum(widths) and all(widths)
        is_unaligned = any(width % CHANNEL_BLOCK_SIZE for width in widths)
        if not (is_splittable and is_unaligned and use_counts[concatenated] == use_counts[name] == 1):
            continue
        nodes = [other for other in nodes[:-1] if other is not concat]
        graph.initializer.remove(weights[name])
        weight_parts = np.split(numpy_helper.to_array(weights[name]), widths[:1], axis=1)
        for index, (part, weight) in enumerate(zip(concat.input, weight_parts, strict=True)):
            graph.initializer.append(numpy_helper.from_array(weight, f"{name}.{index}"))
            inputs = [part, f"{name}.{index}", *(bias if index == 0 else ())]
            nodes.append(helper.make_node("Conv", inputs, [f"{concatenated}.{index}"]))
            nodes[-1].attribute.extend(node.attribute)
        nodes.append(helper.make_node("Add", [f"{concatenated}.0", f"{concatenated}.1"], node.output))
    replace_entries(graph, "node", nodes)


def store_in_half_precision(graph: GraphProto) -> None:
    """Keep each large weight in 16 bits behind a cast, which a runtime folds away as it loads."""
    casts = []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > 1024:
            name, stored = tensor.name, f"{tensor.name}.half"
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), stored))
            casts.append(helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT))
    replace_entries(graph, "node", [*casts, *graph.node])


def make_restoration_optional(graph: GraphProto) -> None:
    """Put the work that only `restored` needs behind an optional input, `restore`.

    ONNX Runtime computes every output of a graph, whichever are requested.
    """
    required, needed = _find_required_nodes(graph, {"logits", "presence"})
    skippable = [node for node in graph.node if needed.isdisjoint(node.output)]
    for node in skippable:
        node.output[:] = ["branch_restored" if name == "restored" else name for name in node.output]

    def build_branch(nodes: list[NodeProto], output: str) -> GraphProto:
        return helper.make_graph(nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)])

    restoration_branch = build_branch(_copy_residual_inputs(skippable), "branch_restored")
    # ONNX Runtime gives a convolution its fast memory layout only if the weights and shapes are in its own graph.
    moved = {name for node in skippable for name in node.output}
    for field, is_moved in (("initializer", lambda name: name not in needed), ("value_info", moved.__contains__)):
        entries = list(getattr(graph, field))
        getattr(restoration_branch, field).extend(entry for entry in entries if is_moved(entry.name))
        replace_entries(graph, field, [entry for entry in entries if not is_moved(entry.name)])
    unchanged = build_branch([helper.make_node("Identity", ["image"], ["unchanged"])], "unchanged")
    if_node = helper.make_node("If", ["restore"], ["restored"], then_branch=restoration_branch, else_branch=unchanged)
    replace_entries(graph, "node", [*required, if_node])
    graph.input.append(helper.make_tensor_value_info("restore", TensorProto.BOOL, []))
    graph.initializer.append(numpy_helper.from_array(np.array(True), "restore"))


def _copy_residual_inputs(nodes: list[NodeProto]) -> list[NodeProto]:
    """A residual sum stays in the fast layout only if its shortcut is produced in the same graph, so copy it."""
    produced = {name for node in nodes for name in node.output}
    convolved = {node.input[0] for node in nodes if node.op_type == "Conv"}
    added = {name for node in nodes if node.op_type == "Add" for name in node.input}
    shortcuts = (convolved & added) - produced
    for node in nodes:
        node.input[:] = [f"{name}.copy" if name in shortcuts else name for name in node.input]
    copies = [helper.make_node("MaxPool", [name], [f"{name}.copy"], kernel_shape=[1, 1]) for name in sorted(shortcuts)]
    return [*copies, *nodes]


def remove_unused_nodes(graph: GraphProto) -> None:
    """Remove the nodes and initializers that no output of `graph`, which has no subgraphs, depends on."""
    nodes, needed = _find_required_nodes(graph, {output.name for output in graph.output})
    needed.update(name for node in nodes for name in node.output)
    replace_entries(graph, "node", nodes)
    for field in ("initializer", "value_info"):
        replace_entries(graph, field, [entry for entry in getattr(graph, field) if entry.name in needed])


def _find_required_nodes(graph: GraphProto, outputs: set[str]) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes that `outputs` depend on, in order, and the names of `outputs` and of those nodes' inputs."""
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1], needed


def add_initializer(graph: GraphProto, name: str, array: NDArray) -> str:
    """Add `array` to `graph` as the constant `name`, and return `name`."""
    graph.initializer.append(numpy_helper.from_array(array, name))
    return name


def replace_entries(graph: GraphProto, field: str, entries: list) -> None:
    """Set the repeated `field` of `graph` to `entries`, which may be its own."""
    graph.ClearField(field)
    getattr(graph, field).extend(entries)
