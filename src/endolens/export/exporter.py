"""Exporting a model to ONNX, checked against torch."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endolens.core.errors import EndolensError, UsageError
from endolens.core.files import compute_sha256, write_atomically
from endolens.export import graph_passes
from endolens.export.end_to_end import make_end_to_end
from endolens.export.int8_products import quantize_wide_products
from endolens.export.portability import make_portable
from endolens.export.weight_links import link_stored_weights
from endolens.inference.runtimes.onnx_runtime import open_session
from endolens.modelfile.info import ModelInfo
from endolens.models.network import Network
from endolens.models.storage import load_network

OPSET = 18
TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE = 2e-3, 3e-2, 0.15
"""The largest difference allowed in any probability or restored value."""


class ExportWrapper(nn.Module):
    """Returns a network's named outputs as a tuple, as the ONNX exporter requires."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network.compute_named_outputs(image).values())


def export_onnx(
    model_file: Path,
    output: Path,
    *,
    half: bool = False,
    restore_switch: bool = False,
    end_to_end: bool = False,
    threshold: float | None = None,
    min_confidence: float | None = None,
    link_weights: bool = False,
    int8: bool = False,
) -> float:
    """Write an ONNX file, but only if it agrees with torch.

    Args:
        model_file: A safetensors model.
        output: The file to write.
        half: Store the weights in 16 bits, which halves the file. The arithmetic stays in 32.
        restore_switch: Add an input that skips restoration. Not every runtime takes a graph with a branch.
        end_to_end: Include resizing and the confidence filter. See `make_end_to_end`.
        threshold: Replaces the threshold of every class.
        min_confidence: Replaces the minimum confidence of every class.
        link_weights: Read the weights from `model_file`, which must stay in the directory of `output`.
        int8: Compute the wide matrix products in 8 bits, for ONNX Runtime on a CPU. Check the accuracy on real data.

    Returns:
        The largest difference between the network's outputs in ONNX Runtime and in torch.
    """
    if end_to_end and restore_switch:
        raise UsageError("An end-to-end export does not restore, so it cannot have the restore switch.")
    network, info = load_network(model_file)
    operating_point = {"threshold": threshold, "min_confidence": min_confidence}
    info = info.replace(**{name: value for name, value in operating_point.items() if value is not None})
    wrapper = ExportWrapper(network).eval()
    try:
        model = trace_network(wrapper, info)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise EndolensError(f"The network {info.architecture!r} cannot be exported to ONNX: {cause}") from error
    make_portable(model)
    graph_passes.split_unaligned_concat_convs(model.graph)
    if int8:
        quantize_wide_products(model)
    properties = {}
    if link_weights:
        link_stored_weights(model.graph, model_file)
        properties["weights_sha256"] = compute_sha256(model_file)  # so that the graph's own hash identifies the model
    if half:
        graph_passes.store_in_half_precision(model.graph)
    if restore_switch := restore_switch and info.restores:
        graph_passes.make_restoration_optional(model.graph)
    processing = _build_processing_metadata(info, restore_switch, network.presence is not None)
    onnx.helper.set_model_props(model, info.to_metadata() | processing | properties)
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        difference = _measure_max_difference(temporary_path, wrapper, info)
        if not difference <= (INT8_TOLERANCE if int8 else HALF_TOLERANCE if half else TOLERANCE):
            raise EndolensError(
                f"The export of {model_file} differs from torch by {difference:.2g}; nothing was written."
            )
        if end_to_end:
            make_end_to_end(model, info)
            onnx.helper.set_model_props(model, info.to_metadata() | _build_end_to_end_metadata(info) | properties)
            temporary_path.write_bytes(model.SerializeToString())
    return difference


def trace_network(wrapper: ExportWrapper, info: ModelInfo) -> onnx.ModelProto:
    """Return the ONNX model of `wrapper` at `info.input_size`, with a dynamic batch size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            wrapper,
            (_create_test_batch(2, info.input_size),),
            input_names=["image"],
            output_names=list(wrapper.network.compute_named_outputs(_create_test_batch(1, info.input_size))),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph_passes.strip_trace_metadata(model.graph)
    return model


def _create_test_batch(batch_size: int, size: int) -> Tensor:
    """Return smooth reddish images with slight noise, which are closer to the training data than white noise."""
    generator = torch.Generator().manual_seed(batch_size)
    shapes = F.interpolate(torch.rand(batch_size, 1, 7, 7, generator=generator), size=size, mode="bicubic").clamp(0, 1)
    noise = 0.05 * torch.rand(batch_size, 3, size, size, generator=generator)
    return shapes * torch.tensor([0.9, 0.55, 0.45]).view(1, 3, 1, 1) + noise


def _measure_max_difference(path: Path, wrapper: ExportWrapper, info: ModelInfo) -> float:
    """Return the largest difference between ONNX Runtime and torch, at a batch size that was not traced."""
    image = _create_test_batch(3, info.input_size)
    session = open_session(path, 1, batch=None)
    with torch.no_grad():
        expected = wrapper.network.compute_named_outputs(image)
    differences = []
    for name, array in zip(expected, session.run(list(expected), {"image": image.numpy()}), strict=True):
        activation = nn.Identity() if name == "restored" else nn.Sigmoid()
        differences.append((activation(torch.from_numpy(array)) - activation(expected[name])).abs().max().item())
    return float(np.max(differences))


def _build_processing_metadata(info: ModelInfo, restore_switch: bool, has_presence: bool) -> dict[str, str]:
    """Return the `preprocessing` and `postprocessing` entries, for using the file without endolens."""
    preprocessing = {
        "input": "image",
        "crop": _describe_crop(info),
        "resize": [info.input_size, info.input_size],
        "keep_aspect_ratio": False,
        "interpolation": "bilinear to twice the size, then a 2x2 mean; only bilinear if no side is above the size",
        "channels": "RGB",
        "layout": "NCHW",
        "dtype": "float32",
        "divide_by": 255,
        "mean": [0, 0, 0],
        "std": [1, 1, 1],
    }
    thresholds, min_confidences = zip(*((spec.threshold, spec.min_confidence) for spec in info.classes), strict=True)
    has_one_class = len(info.classes) == 1
    postprocessing: dict[str, object] = {
        "logits": "resize bilinearly to the cropped image, then apply the sigmoid",
        "threshold": info.threshold if has_one_class else thresholds,
    }
    if not has_one_class:
        postprocessing["classes"] = info.class_names
    if has_presence:
        postprocessing["presence"] = "resize bilinearly to the cropped image, average over a region, apply the sigmoid"
    confidence_key = "min_region_presence" if has_presence else "min_region_peak"
    postprocessing[confidence_key] = info.min_confidence if has_one_class else min_confidences
    if info.restores:
        postprocessing["restored"] = "resize (restored - image) to the cropped image and add it"
    if restore_switch:
        postprocessing["restore"] = "an optional boolean input; false skips that work and returns the image"
    return {"preprocessing": json.dumps(preprocessing), "postprocessing": json.dumps(postprocessing)}


def _build_end_to_end_metadata(info: ModelInfo) -> dict[str, str]:
    """Return the `preprocessing` entry of an end-to-end file, which leaves only the crop to its caller."""
    crop = _describe_crop(info)
    preprocessing = {"input": "image", "crop": crop, "channels": "RGB", "layout": "HWC", "dtype": "uint8"}
    return {"preprocessing": json.dumps(preprocessing)}


def _describe_crop(info: ModelInfo) -> str:
    return "to the bounding rectangle of the field of view" if info.crop else "none"
