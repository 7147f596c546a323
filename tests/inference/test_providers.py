"""Selecting an execution provider. None of the real ones is installed here, so others stand in for them."""

import numpy as np
import onnxruntime
import pytest

import endolens
from endolens.core.errors import EndolensError, UsageError
from endolens.inference.runtimes import base, providers
from endolens.modelfile.locate import locate_model


@pytest.fixture(autouse=True)
def hide_torch(monkeypatch):
    monkeypatch.setattr(base, "has_extra", lambda extra: False)


@pytest.mark.parametrize(
    ("device", "package"), [("cuda:1", "onnxruntime-gpu"), ("directml", "onnxruntime-directml"), ("coreml", "macOS")]
)
def test_missing_provider_names_its_package(device, package, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UsageError, match=package):
        endolens.load("fast", device=device)


@pytest.mark.parametrize("device", ["cuda", "directml", "coreml"])
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_fallback_to_the_cpu_is_an_error(device, monkeypatch):
    """As with a missing driver, the provider is listed, but ONNX Runtime creates the session without it."""
    if (provider := providers.PROVIDERS[device]).is_installed():
        pytest.skip(f"{provider.name} is installed")
    monkeypatch.setattr(providers.ExecutionProvider, "is_installed", lambda provider: True)
    with pytest.raises(UsageError, match=f"{provider.name} (ran no part|cannot run)"):
        endolens.load("fast", device=device)


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_provider_that_runs_the_model_is_accepted(monkeypatch, scene):
    monkeypatch.setitem(providers.PROVIDERS, "coreml", providers.CPU_PROVIDER._replace(package="substitute"))
    predictor = endolens.load("fast", device="coreml", threads=2)
    assert predictor.runtime.name == "ONNX Runtime (coreml)"
    (result,) = predictor.map([scene.polyp])
    np.testing.assert_allclose(result.logits, endolens.load(locate_model("fast"))(scene.polyp).logits, atol=1e-3)


def test_device_selects_the_file_and_the_index(monkeypatch):
    assert providers.find_provider("directml:2").options == {"device_id": "2"}
    assert [providers.find_provider(device) for device in ("mps", "coreml:1", "cuda:x")] == [None] * 3
    assert base.locate_model_for_device("lite", "cuda").suffix == ".onnx"
    monkeypatch.setattr(base, "_has_torch_cuda", lambda: True)
    suffixes = [base.locate_model_for_device("lite", device).suffix for device in ("auto", "cuda", "mps", "directml")]
    assert suffixes == [".onnx", ".safetensors", ".safetensors", ".onnx"]
    with pytest.raises(EndolensError, match="endolens export"):
        base.locate_model_for_device(locate_model("lite", for_torch=True), "coreml")
