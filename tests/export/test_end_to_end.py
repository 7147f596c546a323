"""The end-to-end graph against the predictor."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import endolens
from endolens.core.arrays import Box
from endolens.core.errors import FileError, UsageError
from endolens.export.end_to_end import make_end_to_end
from endolens.export.exporter import export_onnx
from endolens.modelfile.info import ClassSpec, ModelInfo
from endolens.models.registry import build
from endolens.models.storage import describe, save_network
from endolens.results.findings import find_class_regions
from endolens.workflows.catalogue import describe_models

SIZE = 64
CLASSES = (
    ClassSpec(name="a", min_confidence=0.52),
    ClassSpec(name="b", threshold=0.51, min_confidence=0.6),
    ClassSpec(name="c", threshold=0.49, min_confidence=0),
)


def create_session(has_presence):
    """Each channel minus 0.5 is a class's logits. The presence logits are their transpose, times four."""
    presence = ", float[1, 3, 64, 64] presence" if has_presence else ""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18]>
        network (float[1, 3, 64, 64] image) => (float[1, 3, 64, 64] logits{presence})
        <float half = {{0.5}}, float four = {{4}}> {{
            logits = Sub(image, half)
            transposed = Transpose<perm = [0, 1, 3, 2]>(logits)
            presence = Mul(transposed, four)
        }}""")
    fields = {"architecture": "lite", "options": {}, "restores": False, "parameters": 0, "gmac": 0.0}
    make_end_to_end(model, ModelInfo(input_size=SIZE, classes=CLASSES, **fields))
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString())


def generate_images():
    """Noise has diagonal contacts and winding regions that touch every border."""
    yield from (np.full((SIZE, SIZE, 3), level, np.uint8) for level in (0, 255))
    for seed in range(30):
        random = np.random.default_rng(seed)
        noise = random.integers(0, 220 + seed, (*[(64, 32, 9)[seed % 3]] * 2, 3), np.uint8)
        yield cv2.resize(noise, (SIZE, SIZE))


@pytest.mark.parametrize("has_presence", [False, True])
def test_confidence_filter_keeps_exactly_the_predictors_regions(has_presence):
    session, dropped_count, kept_count = create_session(has_presence), 0, 0
    for image in generate_images():
        logits = np.ascontiguousarray(image.transpose(2, 0, 1) / np.float32(255) - 0.5)
        presence = np.ascontiguousarray(4 * logits.transpose(0, 2, 1)) if has_presence else None
        expected = np.zeros(logits.shape, bool)
        for finding in find_class_regions(logits, Box.from_size(SIZE, SIZE), CLASSES, presence):
            expected[finding.class_index][finding.box.slices] |= finding.region
        mask, probability = session.run(["mask", "probability"], {"image": image})
        np.testing.assert_array_equal(mask, expected, strict=True)
        np.testing.assert_allclose(probability, 1 / (1 + np.exp(-logits)), atol=1e-6)
        dropped_count, kept_count = dropped_count + ((logits[0] > 0) & ~mask[0]).sum(), kept_count + mask[0].sum()
    assert min(dropped_count, kept_count) > 100


def build_red_detector():
    convolution = nn.Conv2d(3, 1, 1, stride=2)
    convolution.load_state_dict({"weight": torch.tensor([20.0, -20, 0]).view(1, 3, 1, 1), "bias": torch.tensor([-1])})
    return convolution


def test_command_exports_a_graph_for_any_image_size(run_command_in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("endolens.modelfile.architectures._registered_plugins", {})
    endolens.register_architecture("red-detector", build_red_detector)
    network, source, path = build("red-detector").eval(), tmp_path / "model.safetensors", tmp_path / "model.onnx"
    save_network(source, network, describe("red-detector", network, SIZE))
    run_command_in_process("export", source, "-o", path, "--end-to-end", "--threshold=0.7", "--min-confidence=0.999")
    session = onnxruntime.InferenceSession(path)
    predictor = endolens.load(source, device="cpu", threshold=0.7, min_confidence=0.999, crop=False)
    noise = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    for size in ((1, 1), (50, 40), (200, 30), (333, 401)):
        result = predictor(image := cv2.resize(noise, size))
        mask, probability = session.run(["mask", "probability"], {"image": image})
        assert mask.shape == result.mask.shape and (mask != result.mask).mean() < 0.003
        assert np.abs(probability - result.probability).mean() < 0.003
    assert mask.any() and ((probability > 0.7) & ~mask).any()
    assert "threshold 0.7, minimum confidence 0.999" in next(describe_models([str(path)]))
    with pytest.raises(FileError, match="without --end-to-end"):
        endolens.load(path)
    with pytest.raises(UsageError, match="restore switch"):
        export_onnx(source, path, end_to_end=True, restore_switch=True)
