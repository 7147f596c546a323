"""The CUDA path: on a GPU if there is one, and otherwise on a mock."""

import copy
import threading
import warnings

import mock_cuda
import numpy as np
import pytest
import torch
from torch import nn

import endolens
from endolens.core.parallel import map_in_order
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.inference.runtimes.cuda import graphs
from endolens.inference.runtimes.cuda.fusing import fuse_layers
from endolens.inference.runtimes.cuda.graphs import CudaGraphRunner, GraphKey, InferenceRequest
from endolens.inference.runtimes.cuda.runtime import CudaRuntime
from endolens.inference.runtimes.torch_runtime import run_network
from endolens.modelfile.info import ClassSpec
from endolens.modelfile.locate import locate_model
from endolens.models.registry import build
from endolens.models.storage import describe, load_network, save_network

INPUT_SIZE = 64
IMAGES = (
    np.random.default_rng(0)
    .integers(0, 256, (6, INPUT_SIZE // 16, INPUT_SIZE // 16, 3), np.uint8)
    .repeat(16, 1)
    .repeat(16, 2)
)


@pytest.fixture(params=["gpu" if torch.cuda.is_available() else "mock"])
def device(request, monkeypatch):
    """The test's id names gpu or mock, and the mock adds a note to pytest's warnings summary."""
    if request.param == "gpu":
        return "cuda"
    mock_cuda.install_mock(monkeypatch.setattr)
    warnings.warn("No GPU: CUDA tests ran on a CPU mock, without streams or synchronisation.", stacklevel=1)
    return "cpu"


def save_small_lite(directory, modify_network=lambda network: None):
    network, _ = load_network(locate_model("lite", for_torch=True))
    modify_network(network)
    save_network(directory / "model.safetensors", network, describe("lite", network, INPUT_SIZE))
    return directory / "model.safetensors"


def run_batch(runner, requests, stream_index=0):
    """Return the `RuntimeOutputs` of `requests`, which are run as one batch."""
    return [
        RuntimeOutputs(row["logits"], row["restored"] - np.float32(image) if restore else None, row.get("presence"))
        for (image, restore), row in zip(requests, runner.run_batch(stream_index, requests), strict=True)
    ]


def assert_outputs_close(actual, expected):
    assert actual[0].dtype == np.float32 and np.abs(actual[0] - expected[0]).max() < 0.03 * np.abs(expected[0]).max()
    assert (actual[1] is None) == (expected[1] is None)
    assert actual[1] is None or np.abs(actual[1] - expected[1]).mean() < 0.5
    assert (actual.presence is None) == (expected.presence is None)
    assert actual.presence is None or np.abs(actual.presence - expected.presence).mean() < 0.1


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("lite", {"tone_blocks": 1, "presence_width": 8}),
        ("lite", {"encoder": "resnet26"}),
        ("endocaver", {}),
        ("pfnet", {"encoder": "pvt_v2_b0", "width": 16}),
        ("large", {"encoder_size": 28}),
    ],
)
def test_every_network_is_unchanged_by_fusing_and_can_be_captured(device, architecture, options):
    torch.manual_seed(0)
    network = build(architecture, options).eval().requires_grad_(False)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        for name, values in norm.state_dict().items():
            if name in ("running_mean", "bias"):
                values.normal_(0, 0.1)
            elif name in ("running_var", "weight"):
                values.uniform_(0.7, 1.1)
    fuse_layers(fused := copy.deepcopy(network))
    images = torch.from_numpy(IMAGES[:1])
    with torch.no_grad():
        expected = run_network(network, images, True)
        torch.testing.assert_close(run_network(fused, images, True), expected, atol=2e-3, rtol=1e-4)
    assert "encoder" in options or not any(
        isinstance(module, nn.BatchNorm2d) and module.affine for module in fused.modules()
    )
    runner = CudaGraphRunner(fused, INPUT_SIZE, torch.device(device))
    (outputs,) = run_batch(runner, [InferenceRequest(IMAGES[0], network.restores)])
    assert_outputs_close(outputs, RuntimeOutputs(**{name: output[0].numpy() for name, output in expected.items()}))


def test_each_caller_gets_the_outputs_of_its_own_frame(device, tmp_path):
    runtime = CudaRuntime(save_small_lite(tmp_path), device, threads=4)
    requests = [InferenceRequest(image, index % 2 == 0) for index, image in enumerate(IMAGES)]
    runtime.graph_runner.prepare_graph(GraphKey(4, True))
    padded = run_batch(runtime.graph_runner, requests[:3], 0) + run_batch(runtime.graph_runner, requests[3:], 1)
    threaded = list(map_in_order(lambda each: runtime.run(each.image, restore=each.restore, alone=False), requests, 4))
    for request, *candidates in zip(requests, padded, threaded, strict=True):
        for outputs in candidates:
            assert_outputs_close(
                outputs, runtime.float32_runtime.run(request.image, restore=request.restore, alone=True)
            )


def test_new_batch_size_runs_on_smaller_graphs_until_its_warm_up_ends(device, monkeypatch):
    torch.manual_seed(0)
    runner = CudaGraphRunner(build("lite", {"encoder": "test_resnet"}).eval(), INPUT_SIZE, torch.device(device))
    batch_sizes, run_graph = [], graphs._GraphStream.run_graph

    def record_batch_size(stream, key, images):
        batch_sizes.append(key.batch_size)
        return run_graph(stream, key, images)

    monkeypatch.setattr(graphs._GraphStream, "run_graph", record_batch_size)
    requests, resumed = [InferenceRequest(image, False) for image in IMAGES[:3]], threading.Event()
    runner.prepare_graph(GraphKey(1, False))
    graphs._CAPTURE_EXECUTOR.submit(resumed.wait, 60)  # delays the next warm-up
    split = run_batch(runner, requests)
    resumed.set()
    graphs._CAPTURE_EXECUTOR.submit(int).result()
    assert runner._captured_sizes[False] == {1}, "a capture must not run between calls"
    for actual, expected in zip(run_batch(runner, requests), split, strict=True):
        assert_outputs_close(actual, expected)
    assert batch_sizes == [1, 1, 1, 4]


def test_several_classes_keep_their_planes_in_a_batch(device, tmp_path):
    torch.manual_seed(0)
    network = build("lite", {"encoder": "test_resnet", "presence_width": 8}, 3).eval()
    info = describe("lite", network, INPUT_SIZE, classes=[ClassSpec(name=name) for name in "abc"])
    save_network(tmp_path / "model.safetensors", network, info)
    runtime = CudaRuntime(tmp_path / "model.safetensors", device)
    requests = [InferenceRequest(image, True) for image in IMAGES[:3]]
    runtime.graph_runner.prepare_graph(GraphKey(4, True))
    for request, outputs in zip(requests, run_batch(runtime.graph_runner, requests), strict=True):
        assert outputs.logits.ndim == 3 and len(outputs.logits) == len(outputs.presence) == 3
        assert_outputs_close(outputs, runtime.float32_runtime.run(request.image, restore=True, alone=True))


class ViewNetwork(nn.Module):
    """`view` raises an error on a channels-last tensor."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 2, 1)

    def forward(self, image):
        return self.convolution(image).view(len(image), -1).view(len(image), 2, *image.shape[2:])[:, :1]


def test_plugin_keeps_the_contiguous_memory_format(device, tmp_path, monkeypatch):
    monkeypatch.setattr("endolens.modelfile.architectures._registered_plugins", {})
    endolens.register_architecture("view-network", ViewNetwork)
    network = build("view-network", {}).eval()
    save_network(tmp_path / "model.safetensors", network, describe("view-network", network, INPUT_SIZE))
    runtime = CudaRuntime(tmp_path / "model.safetensors", device)
    runtimes = runtime, runtime.float32_runtime
    assert_outputs_close(*(each.run(IMAGES[0], restore=False, alone=True) for each in runtimes))


def test_a_frame_that_overflows_runs_again_in_float32(device, tmp_path):
    model = save_small_lite(tmp_path, lambda network: next(network.encoder.parameters()).data.mul_(1e6))
    runtime = CudaRuntime(model, device)
    with pytest.warns(UserWarning, match="overflows in float16"):
        logits = runtime.run(IMAGES[0], restore=False, alone=True).logits
    assert np.isfinite(logits).all()
