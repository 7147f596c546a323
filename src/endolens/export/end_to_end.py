"""Wrapping a network's graph in the predictor's resizing, threshold and confidence filter."""

import numpy as np
from onnx import ModelProto, compose, parser

from endolens.export.graph_passes import add_initializer, remove_unused_nodes, replace_entries
from endolens.modelfile.info import ModelInfo
from endolens.results.findings import to_logit

_PREFIX = "network/"

# `media.resizing.resize_image`. Halving bilinearly is a 2x2 mean, which OpenCV rounds half up. Its fixed-point
# bilinear resize truncates intermediate values, so on average it rounds with an offset of 0.375.
_PREPROCESSING = """
preprocessing (uint8[height, width, 3] image) => (float[1, 3, size, size] network_input)
<int64[1] axis0 = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] batch_and_channels = {1, 3},
 float half = {0.5}, float bilinear_offset = {0.375}, float max_level = {255}> {
    image_size = Shape<end = 2>(image)
    max_length = ReduceMax(image_size)
    is_downscaled = Greater(max_length, network_size)
    factor = Where(is_downscaled, two, one)
    first_size = Mul(network_size, factor)
    first_shape = Concat<axis = 0>(batch_and_channels, first_size)
    second_shape = Concat<axis = 0>(batch_and_channels, network_size)
    planes = Transpose<perm = [2, 0, 1]>(image)
    pixels = Unsqueeze(planes, axis0)
    levels = Cast<to = 1>(pixels)
    first = Resize<mode = "linear">(levels, , , first_shape)
    first_offset = Add(first, bilinear_offset)
    first_rounded = Floor(first_offset)
    second = Resize<mode = "linear">(first_rounded, , , second_shape)
    second_offset = Add(second, half)
    second_rounded = Floor(second_offset)
    network_input = Div(second_rounded, max_level)
}
"""

# `results.findings.find_class_regions`. ONNX has no connected components, so this is a union-find over runs: maximal
# horizontal segments of foreground. The planes are padded and flattened, so no run or neighbour crosses a border.
# Two runs in adjacent rows touch if and only if one's first pixel is beside a pixel of the other: in the same column,
# or one to the left. Run 0 is the background.
_POSTPROCESSING = """
postprocessing () => (bool[classes, height, width] masks, float[classes, height, width] probabilities)
<int64[1] zero = {0}, int64[1] flat = {-1}, int64 scalar_zero = {0}, int64 scalar_one = {1}, bool true = {1},
 int64[6] pads = {0, 1, 1, 0, 1, 0}, int64[6] negative_pads = {0, -1, -1, 0, -1, 0},
 int64[4] row_steps = {-1, -1, 1, 1}, int64[4] column_steps = {-1, 0, -1, 0}> {
    map_shape = Concat<axis = 0>(batch_and_classes, image_size)
    batch_logits = Resize<mode = "linear">(network_logits, , , map_shape)
    logits = Squeeze(batch_logits, zero)
    probabilities = Sigmoid(logits)
    foreground = Greater(logits, threshold_logits)
    foreground_bytes = Cast<to = 2>(foreground)
    padded = Pad(foreground_bytes, pads)
    padded_shape = Shape(padded)
    row_stride = Shape<start = 2>(padded)
    plane_shape = Shape<start = 1>(padded)
    plane_stride = ReduceProd(plane_shape)
    flat_foreground = Reshape(padded, flat)
    flat_shape = Shape(flat_foreground)
    pixel_matrix = NonZero(flat_foreground)
    pixel_indices = Squeeze(pixel_matrix, zero)

    left_indices = Sub(pixel_indices, scalar_one)
    left_values = GatherElements(flat_foreground, left_indices)
    has_left = Cast<to = 9>(left_values)
    is_start = Not(has_left)
    start_flags = Cast<to = 7>(is_start)
    pixel_runs = CumSum(start_flags, scalar_zero)
    start_indices = Compress(pixel_indices, is_start)
    start_runs = Compress(pixel_runs, is_start)
    last_run = Size(start_runs)
    run_count = Add(last_run, scalar_one)
    runs = Range(scalar_zero, run_count, scalar_one)
    run_shape = Shape(runs)

    empty_map = ConstantOfShape<value = int32[1] {0}>(flat_shape)
    narrow_runs = Cast<to = 6>(pixel_runs)
    run_map = ScatterElements(empty_map, pixel_indices, narrow_runs)
    row_offsets = Mul(row_steps, row_stride)
    offsets = Add(row_offsets, column_steps)
    start_column = Unsqueeze(start_indices, one)
    neighbour_indices = Add(start_column, offsets)
    narrow_neighbours = Gather(run_map, neighbour_indices)
    neighbours = Cast<to = 7>(narrow_neighbours)
    run_column = Unsqueeze(start_runs, one)
    neighbour_shape = Shape(neighbours)
    own_runs = Expand(run_column, neighbour_shape)
    is_edge = Cast<to = 9>(neighbours)
    flat_is_edge = Reshape(is_edge, flat)
    sources = Compress(own_runs, flat_is_edge)
    targets = Compress(neighbours, flat_is_edge)
    edge_starts = Concat<axis = 0>(zero, sources, targets)
    edge_ends = Concat<axis = 0>(zero, targets, sources)

    roots = Loop(, true, runs) <body = merge_runs (int64 iteration, bool is_running, int64[n] parents)
        => (bool has_difference, int64[n] shortened) {
        start_parents = GatherElements(parents, edge_starts)
        end_parents = GatherElements(parents, edge_ends)
        hooked = ScatterElements<reduction = "min">(parents, start_parents, end_parents)
        shortened = GatherElements(hooked, hooked)
        start_roots = GatherElements(shortened, edge_starts)
        end_roots = GatherElements(shortened, edge_ends)
        differences = Sub(start_roots, end_roots)
        max_difference = ReduceMax<keepdims = 0>(differences)
        has_difference = Greater(max_difference, scalar_zero)
    }>
    pixel_regions = GatherElements(roots, pixel_runs)

    batch_scores = Resize<mode = "linear">(network_scores, , , map_shape)
    scores = Squeeze(batch_scores, zero)
    padded_scores = Pad(scores, pads)
    flat_scores = Reshape(padded_scores, flat)
    pixel_scores = GatherElements(flat_scores, pixel_indices)
    pixel_classes = Div(pixel_indices, plane_stride)
    min_scores = GatherElements(min_confidence_logits, pixel_classes)
    margins = Sub(pixel_scores, min_scores)
    initial_margins = ConstantOfShape<value = float[1] {INITIAL_MARGIN}>(run_shape)
    region_margins = ScatterElements<reduction = "REDUCTION">(initial_margins, pixel_regions, margins)
    pixel_margins = GatherElements(region_margins, pixel_regions)
    float_zero = Cast<to = 1>(scalar_zero)
    is_kept = GreaterOrEqual(pixel_margins, float_zero)
    kept_bytes = Cast<to = 2>(is_kept)
    flat_masks = ScatterElements(flat_foreground, pixel_indices, kept_bytes)
    padded_masks = Reshape(flat_masks, padded_shape)
    mask_bytes = Pad(padded_masks, negative_pads)
    masks = Cast<to = 9>(mask_bytes)
}
"""

_ONE_CLASS_OUTPUTS = """
one_class () => (bool[height, width] mask, float[height, width] probability) {
    mask = Squeeze(masks, zero)
    probability = Squeeze(probabilities, zero)
}
"""
_SEVERAL_CLASS_OUTPUTS = """
several_classes () => (bool[classes, height, width] mask, float[classes, height, width] probability) {
    mask = Identity(masks)
    probability = Identity(probabilities)
}
"""


def make_end_to_end(model: ModelProto, info: ModelInfo) -> None:
    """Change `model` in place to map `image`, uint8 (H, W, 3) RGB, to the predictor's `mask` and `probability`.

    They are bool and float32, (H, W) or, with several classes, (C, H, W). The restoration layers are removed.
    """
    graph = model.graph
    replace_entries(graph, "output", [output for output in graph.output if output.name != "restored"])
    remove_unused_nodes(graph)
    has_presence = any(output.name == "presence" for output in graph.output)
    compose.add_prefix_graph(graph, _PREFIX, inplace=True)
    # A region's mean or maximum score reaches a minimum if the sum or maximum of its differences from it is at least 0.
    reduction, initial_margin = ("add", "0") if has_presence else ("max", "-1")
    postprocessing = _POSTPROCESSING.replace("REDUCTION", reduction).replace("INITIAL_MARGIN", initial_margin)
    output_text = _ONE_CLASS_OUTPUTS if len(info.classes) == 1 else _SEVERAL_CLASS_OUTPUTS
    before, after, outputs = map(parser.parse_graph, (_PREPROCESSING, postprocessing, output_text))
    network_names = {
        "network_logits": f"{_PREFIX}logits",
        "network_scores": f"{_PREFIX}presence" if has_presence else f"{_PREFIX}logits",
    }
    before.node[-1].output[0] = graph.input[0].name
    for node in after.node:
        node.input[:] = [network_names.get(name, name) for name in node.input]
    replace_entries(graph, "node", [*before.node, *graph.node, *after.node, *outputs.node])
    replace_entries(graph, "input", list(before.input))
    replace_entries(graph, "output", list(outputs.output))
    graph.ClearField("value_info")  # its batch dimension is no longer an input's
    graph.initializer.extend([*before.initializer, *after.initializer])
    thresholds = [[[to_logit(spec.threshold)]] for spec in info.classes]
    min_confidences = [to_logit(spec.min_confidence) for spec in info.classes]
    if len(info.classes) > 1:
        for output in graph.output:
            output.type.tensor_type.shape.dim[0].dim_value = len(info.classes)
    add_initializer(graph, "threshold_logits", np.array(thresholds, np.float32))
    add_initializer(graph, "min_confidence_logits", np.array(min_confidences, np.float32))
    add_initializer(graph, "network_size", np.array([info.input_size] * 2, np.int64))
    add_initializer(graph, "batch_and_classes", np.array([1, len(info.classes)], np.int64))
