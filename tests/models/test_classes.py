"""Several classes in each network, in model files and in exports."""

import json

import onnxruntime
import pytest
import torch

from endolens.core.errors import FileError, UsageError
from endolens.export import export_onnx
from endolens.modelfile import ClassSpec
from endolens.models import build, describe, load_network, save_network
from endolens.workflows.catalogue import describe_models

OPTIONS = {"encoder": "test_resnet"}
CLASSES = (ClassSpec(name="ureter", threshold=0.3), ClassSpec(name="kidney", min_confidence=0.6), ClassSpec(name="x"))
for_every_architecture = pytest.mark.parametrize("architecture", ["lite", "endocaver", "pfnet", "large"])


@pytest.fixture
def image():
    return torch.rand(2, 3, 64, 64)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@for_every_architecture
def test_saved_network_has_a_channel_per_class(architecture, image, tmp_path):
    network = build(architecture, OPTIONS, 3).eval()
    save_network(tmp_path / "model.safetensors", network, describe(architecture, network, 64, classes=CLASSES))
    loaded, info = load_network(tmp_path)
    logits = loaded(image).logits
    assert (logits.shape, loaded.class_count, info.classes) == ((2, 3, 64, 64), 3, CLASSES)
    assert not torch.allclose(logits[:, 0], logits[:, 1])
    torch.testing.assert_close(logits, network(image).logits)


@for_every_architecture
def test_every_class_starts_from_a_one_class_source(architecture, image, perturb_weights):
    source, network = perturb_weights(build(architecture, OPTIONS)).eval(), build(architecture, OPTIONS, 3).eval()
    network.load_initial_weights(source)
    torch.testing.assert_close(network(image).logits, source(image).logits.expand(-1, 3, -1, -1))


def test_source_indices_reorder_and_average_classes(image):
    source, network = build("lite", OPTIONS, 3).eval(), build("lite", OPTIONS, 3).eval()
    network.load_initial_weights(source, [2, None, 0])
    logits = source(image).logits
    torch.testing.assert_close(network(image).logits, torch.stack([logits[:, 2], logits.mean(1), logits[:, 0]], 1))


def test_bundled_lite_initialises_two_classes_without_its_presence_head(image):
    source, info = load_network("lite")
    network = build("lite", info.options | {"presence_width": 0}, 2).eval()
    network.load_initial_weights(source)
    outputs = network(image)
    assert outputs.presence is None
    torch.testing.assert_close(outputs.logits[:, 1:], source(image).logits, atol=1e-4, rtol=1e-4)


def test_initial_weights_of_other_options_are_rejected():
    with pytest.raises(RuntimeError, match="size mismatch"):
        build("lite", OPTIONS, 2).load_initial_weights(build("lite", OPTIONS | {"width": 64}))


def test_class_count_must_match_the_metadata(tmp_path):
    network = build("lite", OPTIONS, 3)
    with pytest.raises(UsageError, match="classes must have 3 entries"):
        describe("lite", network, 32)
    info = describe("lite", network, 32, classes=CLASSES).replace(classes=CLASSES[:2])
    save_network(tmp_path / "model.safetensors", network, info)
    with pytest.raises(FileError, match="size mismatch"):
        load_network(tmp_path)


def test_export_has_logits_presence_and_settings_per_class(image, tmp_path):
    network, path = build("large", OPTIONS | {"presence_width": 8}, 3).eval(), tmp_path / "model.onnx"
    save_network(tmp_path / "model.safetensors", network, describe("large", network, 64, classes=CLASSES))
    export_onnx(tmp_path / "model.safetensors", path)
    session = onnxruntime.InferenceSession(path)
    actual = map(torch.from_numpy, session.run(["logits", "presence"], {"image": image.numpy()}))
    expected = network.compute_named_outputs(image)
    assert expected["presence"].shape == (2, 3, 4, 4)
    torch.testing.assert_close(list(actual), list(expected.values()), atol=1e-4, rtol=1e-4)
    settings = json.loads(session.get_modelmeta().custom_metadata_map["postprocessing"])
    assert settings["classes"] == ["ureter", "kidney", "x"]
    assert (settings["threshold"], settings["min_region_presence"]) == ([0.3, 0.5, 0.5], [0.9, 0.6, 0.9])
    assert "Outlines kidney; threshold 0.5, minimum confidence 0.6" in next(describe_models([str(tmp_path)]))
