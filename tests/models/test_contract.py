"""The contract of every network and variant."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from endolens.core.errors import UsageError
from endolens.export.exporter import export_onnx
from endolens.modelfile.architectures import BUILT_IN_ARCHITECTURES
from endolens.models.registry import build
from endolens.models.storage import describe, load_network, save_network

INPUT_SIZE = 64
SMALL_ENCODER = {"encoder": "test_resnet"}
"""For variants of a decoder, where the paper's encoder would only add time."""
DEFAULTS = {
    "lite": ("lite", {}),
    "endocaver": ("endocaver", {}),
    "pfnet": ("pfnet", {}),
    "large": ("large", {"encoder_size": 56}),
}
VARIANTS = {
    "lite-early-mask": ("lite", {"mask_waits": False}),
    "lite-pruned": ("lite", {"attention_blocks": 1, "detail_blocks": 2, "hidden_widths": [16, 24] * 11 + [5]}),
    "lite-heads": ("lite", {"mask_waits": False, "tone_blocks": 1, "presence_width": 8}),
    "large-presence": ("large", SMALL_ENCODER | {"presence_width": 8}),
    "lite-resnet": ("lite", {"encoder": "timm/resnet18.a1_in1k", "width": 64}),
    "lite-swin": ("lite", {"encoder": "swin_tiny_patch4_window7_224"}),
    "large-pyramid": ("large", SMALL_ENCODER),
    "endocaver-swapped": ("endocaver", SMALL_ENCODER),
    "endocaver-no-dsa": ("endocaver", {"dsa_step1": False, "dsa_final": False}),
    "endocaver-no-dsa-no-gam": ("endocaver", {"dsa_step1": False, "dsa_final": False, "gam": False}),
    **{
        f"endocaver-no-{name}": ("endocaver", {name: False})
        for name in ("gam", "dsa_step1", "dsa_step2", "dsa_final", "deblurring", "fused_attention")
    },
    **{
        f"pfnet-no-{name}": ("pfnet", SMALL_ENCODER | {name: False})
        for name in ("nfam", "blam", "aiem", "ffm", "nfam_attention", "aiem_attention", "ffm_attention")
    },
    **{
        f"pfnet-weights-{'-'.join(map(str, weights))}": ("pfnet", SMALL_ENCODER | {"fusion_weights": weights})
        for weights in ([2, 1, 1], [1, 2, 1], [1, 1, 2])
    },
    "pfnet-sum": ("pfnet", SMALL_ENCODER | {"fusion": "sum", "width": 64}),
    **{f"pfnet-heads-{heads}": ("pfnet", SMALL_ENCODER | {"heads": heads}) for heads in (1, 2, 3, 5, 6)},
}
CASES = DEFAULTS | VARIANTS
ALWAYS_EXPORTED = ("lite-heads", "endocaver", "pfnet-heads-5", "large")
"""An export takes seconds. EndoCaver's encoder has the same layers as the one that this PFNet leaves out."""


@pytest.fixture(scope="module")
def case(request, perturb_weights):
    torch.manual_seed(0)
    architecture, options = CASES[request.param]
    network = perturb_weights(build(architecture, options))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        network(
            torch.rand(4, 3, INPUT_SIZE, INPUT_SIZE)
        )  # real batch statistics, or deep layers would output values near zero
    return architecture, network


for_every_case = pytest.mark.parametrize("case", CASES, indirect=True)


def save_case(case, directory):
    architecture, network = case
    path = directory / "model.safetensors"
    save_network(path, network, describe(architecture, network, INPUT_SIZE))
    return path


def test_cases_cover_every_architecture():
    assert set(DEFAULTS) == set(BUILT_IN_ARCHITECTURES)


@for_every_case
def test_gradients_reach_every_parameter(case):
    network = case[1].train()
    outputs = network.compute_named_outputs(torch.rand(4, 3, INPUT_SIZE, INPUT_SIZE))
    sum((output * torch.randn_like(output)).sum() for output in outputs.values()).backward()
    gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
    network.zero_grad()
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    # A bias before BatchNorm or softmax rightly gets zero.
    assert [name for name, gradient in gradients.items() if not name.endswith("bias") and not gradient.any()] == []


@for_every_case
def test_input_size_is_accepted_or_rejected(case):
    network = case[1].eval()
    for height, width in [(32, 32), (96, 64), (70, 64)]:
        image = torch.rand(1, 3, height, width)
        if height % network.size_multiple:
            with pytest.raises(UsageError, match=r"not 70\. The nearest valid one is 64"):
                network(image)
            continue
        with torch.no_grad():
            logits, restored, features, _ = network(image)
        assert logits.shape == (1, 1, height, width)
        assert restored.shape == image.shape if network.restores else restored is None
        assert features.shape[:2] == (1, network.feature_width)


@for_every_case
def test_a_saved_network_gives_the_same_outputs(case, tmp_path, forbid_network_access):
    network, image = case[1].eval(), torch.rand(1, 3, INPUT_SIZE, INPUT_SIZE)
    loaded, info = load_network(save_case(case, tmp_path))
    assert (loaded.options, info.restores) == (network.options, network.restores)
    with torch.no_grad():
        torch.testing.assert_close(loaded(image), network(image))


@pytest.mark.parametrize("case", ["lite", "lite-early-mask", "lite-heads", "endocaver-swapped"], indirect=True)
def test_the_mask_is_the_same_without_restoration(case):
    network, image = case[1].eval(), torch.rand(1, 3, INPUT_SIZE, INPUT_SIZE)
    with torch.no_grad():
        expected = network.compute_named_outputs(image)
        del expected["restored"]
        torch.testing.assert_close(network.compute_named_outputs(image, restore=False), expected)


@pytest.mark.parametrize("case", ["lite-early-mask"], indirect=True)
def test_the_restore_switch_skips_the_fine_blocks(case, tmp_path):
    export_onnx(save_case(case, tmp_path), path := tmp_path / "model.onnx", half=True, restore_switch=True)
    branch = {attribute.name: attribute.g for attribute in onnx.load(path).graph.node[-1].attribute}["then_branch"]
    assert sum(node.op_type == "Conv" for node in branch.node) == 3 * 3 + 2
    session, image = onnxruntime.InferenceSession(path), torch.rand(1, 3, INPUT_SIZE, INPUT_SIZE).numpy()
    on, off = (session.run(None, {"image": image, "restore": np.array(flag)}) for flag in (True, False))
    assert np.array_equal(on[0], off[0]) and np.array_equal(off[1], image) and not np.allclose(on[1], image)


@pytest.mark.parametrize("case", ["lite-early-mask"], indirect=True)
def test_export_avoids_memory_layout_conversions(case, tmp_path):
    export_onnx(save_case(case, tmp_path), path := tmp_path / "model.onnx", restore_switch=True)
    graph = onnx.load(path).graph
    concatenated = {node.output[0] for node in graph.node if node.op_type == "Concat"}
    assert not any(node.op_type == "Conv" and node.input[0] in concatenated for node in graph.node)
    branch = {attribute.name: attribute.g for attribute in graph.node[-1].attribute}["then_branch"]
    produced = {name for node in branch.node for name in node.output}
    assert set(next(node for node in branch.node if node.op_type == "Add").input) <= produced


def test_set_input_size_resizes_the_large_encoder():
    network = build("large", {"encoder_size": 56}).eval()
    network.set_input_size(28)
    with torch.no_grad():
        assert network(torch.rand(1, 3, 28, 28)).features.shape[2:] == (2, 2)
    with pytest.raises(UsageError, match="multiple of 14"):
        network.set_input_size(32)


@pytest.mark.parametrize("case", DEFAULTS, indirect=True)
def test_mixed_precision_still_gives_float32(case):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits, restored, *_ = case[1].eval()(torch.rand(1, 3, 32, 32))
    assert {output.dtype for output in (logits, restored) if output is not None} == {torch.float32}


@pytest.mark.parametrize(
    "case",
    [pytest.param(name, marks=() if name in ALWAYS_EXPORTED else pytest.mark.slow) for name in CASES],
    indirect=True,
)
def test_export_agrees_with_torch_in_onnx_runtime_and_opencv(case, tmp_path):
    export_onnx(save_case(case, tmp_path), tmp_path / "model.onnx")
    image = torch.rand(1, 3, INPUT_SIZE, INPUT_SIZE)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    with torch.no_grad():
        expected = case[1].eval().compute_named_outputs(image)
    outputs = zip(session.get_outputs(), session.run(None, {"image": image.numpy()}), strict=True)
    actual = {output.name: torch.from_numpy(array) for output, array in outputs}
    assert expected["logits"].std() > 0.01, "flat logits would agree whatever the export did"
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    network = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    network.setInput(image.numpy())
    actual = dict(zip(expected, map(torch.from_numpy, network.forward(list(expected))), strict=True))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
