import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import endolens
from endolens.core.errors import FileError, UsageError
from endolens.core.files import compute_sha256
from endolens.datasets.hashes import unpack_hashes
from endolens.modelfile.architectures import BUILT_IN_ARCHITECTURES, BUNDLED_MODELS
from endolens.modelfile.header import read_model_info
from endolens.modelfile.info import ClassSpec, ModelInfo
from endolens.modelfile.locate import BUNDLED_DIRECTORY, INT8_GRAPHS, locate_model

VERSION_1 = {
    "format_version": 1,
    "architecture": "lite",
    "options": {"encoder": "mobilenetv3_large_100.ra_in1k", "width": 160},
    "input_size": 352,
    "restores": True,
    "parameters": 3828519,
    "gmac": 1.176,
    "target": "barretts",
    "threshold": 0.4,
    "min_confidence": 0.8,
    "training": {"data": "d", "method": "m", "terms": "t", "recipe": {"a": 1}, "validation": {}, "frame_hashes": ""},
}


def parse_metadata(stored):
    return ModelInfo.from_metadata({"endolens": json.dumps(stored)}, Path("model.safetensors"))


def test_format_version_1_loads_every_field():
    expected = VERSION_1 | {"format_version": 2, "training": VERSION_1["training"] | {"datasets": []}}
    assert json.loads(parse_metadata(VERSION_1).to_metadata()["endolens"]) == expected


@pytest.mark.extras
def test_a_lite_file_from_before_mask_waits_keeps_its_network():
    from endolens.models.registry import build

    assert build("lite", VERSION_1["options"]).options.mask_waits


def test_several_classes_round_trip_with_their_own_operating_points():
    classes = (ClassSpec(name='ureter, "left"', threshold=0.3), ClassSpec(name="Niere ü", min_confidence=0.2))
    info = parse_metadata(VERSION_1).replace(classes=classes)
    stored = json.loads(info.to_metadata()["endolens"])
    assert parse_metadata(stored).classes == classes
    assert stored.keys().isdisjoint({"target", "threshold", "min_confidence"})
    assert [(spec.threshold, spec.min_confidence) for spec in info.replace(threshold=0.7).classes] == [
        (0.7, 0.9),
        (0.7, 0.2),
    ]


@pytest.mark.parametrize(
    ("names", "message"), [([], "at least 1"), (["a", "a"], "unique"), (list(map(str, range(256))), "at most 255")]
)
def test_invalid_class_lists_are_rejected(names, message):
    with pytest.raises(UsageError, match=message):
        parse_metadata(VERSION_1).replace(classes=[ClassSpec(name=name) for name in names])


def test_newer_format_asks_for_an_upgrade():
    with pytest.raises(FileError, match="upgrade"):
        parse_metadata(VERSION_1 | {"format_version": 3, "more": 1})


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from(sorted([*VERSION_1, "classes"])),
    st.none()
    | st.floats()
    | st.integers()
    | st.text()
    | st.lists(st.integers())
    | st.dictionaries(st.text(), st.none()),
)
def test_any_damaged_metadata_is_valid_or_rejected(key, value):
    try:
        info = parse_metadata(VERSION_1 | {key: value})
    except FileError:
        return
    assert 0 < info.threshold < 1 and info.input_size >= 32
    assert [type(field) for field in (info.architecture, info.target, info.options, info.restores)] == [
        str,
        str,
        dict,
        bool,
    ]


@pytest.mark.parametrize(
    ("name", "graph_path"), [*((name, locate_model(name)) for name in BUNDLED_MODELS), *INT8_GRAPHS.items()]
)
def test_bundled_graph_reads_the_bundled_weights(name, graph_path):
    weights_path = locate_model(name, for_torch=True)
    session = onnxruntime.InferenceSession(graph_path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert ModelInfo.from_metadata(metadata, graph_path) == read_model_info(weights_path)
    assert metadata["weights_sha256"] == compute_sha256(weights_path)
    assert graph_path.stat().st_size < 0.25 * weights_path.stat().st_size
    assert b"site-packages" not in graph_path.read_bytes()


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_outlines_the_synthetic_polyp(name, scene):
    predictor = endolens.load(name)
    mask = predictor(scene.polyp).mask
    assert predictor.runtime.name == "ONNX Runtime"
    assert 2 * (mask & scene.mask).sum() / (mask.sum() + scene.mask.sum()) > 0.7


@pytest.mark.parametrize("name", INT8_GRAPHS)
def test_int8_graph_is_the_cpu_default_and_agrees_with_float32(name, scene):
    actual, expected = (endolens.load(model)(scene.polyp) for model in (name, locate_model(name)))
    assert 0 < np.abs(actual.logits - expected.logits).mean() < 0.15
    assert (actual.mask != expected.mask).sum() < 0.02 * expected.mask.sum()
    assert np.abs(actual.restoration_residual - expected.restoration_residual).mean() < 0.3


@pytest.mark.skipif(cv2.__version__.startswith("4."), reason="OpenCV 4 has no If operator")
def test_bundled_graph_runs_in_opencv(predictor, scene):
    result, network = predictor(scene.polyp), cv2.dnn.readNetFromONNX(str(locate_model("lite")))
    network.setInput(cv2.dnn.blobFromImage(result.network_input, 1 / 255), "image")
    np.testing.assert_allclose(network.forward(["logits", "restored", "presence"])[0][0], result.logits, atol=1e-2)


def test_bundled_files_fit_the_wheel_size_limit():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.iterdir()) < 59e6


@pytest.mark.parametrize(("recipe", "expected"), [({}, True), ({"data": {"crop": False}}, False), ({"data": 1}, True)])
def test_crop_follows_the_training_recipe(recipe, expected):
    assert parse_metadata(VERSION_1 | {"training": {"recipe": recipe}}).crop is expected


def test_the_bundled_endocaver_is_the_papers_network_on_the_papers_data():
    info = read_model_info(locate_model("endocaver", for_torch=True))
    assert (info.options["encoder"], info.parameters, info.input_size) == ("nvidia/mit-b0", 7_555_117, 224)
    assert 800 < len(set(unpack_hashes(info.training.frame_hashes))) <= 810


def test_export_runs_from_its_own_metadata_at_another_batch_size(predictor, scene):
    session = onnxruntime.InferenceSession(locate_model("lite"))
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    result = predictor(scene.polyp)
    assert list(result.network_input.shape[:2]) == steps["resize"]
    image = ((result.network_input / steps["divide_by"] - steps["mean"]) / steps["std"]).astype(steps["dtype"])
    logits, restored = session.run(["logits", "restored"], {steps["input"]: np.stack([image.transpose(2, 0, 1)] * 3)})
    assert np.abs(logits[2] - result.logits).max() < 1e-2
    assert np.abs(255 * (restored[2].transpose(1, 2, 0) - image) - result.restoration_residual).max() < 0.1


@pytest.mark.parametrize("name", sorted(BUILT_IN_ARCHITECTURES.keys() - BUNDLED_MODELS))
@pytest.mark.extras
def test_listed_costs_match_the_network(name):
    from endolens.models.registry import build
    from endolens.models.storage import describe

    network = build(name)
    info = describe(name, network, network.input_size)
    expected = (info.parameters, pytest.approx(info.gmac, abs=0.006), info.input_size)
    assert BUILT_IN_ARCHITECTURES[name].default_cost == expected


def test_models_command(run_command):
    output = run_command("models").stdout
    assert "fast: choose it for speed\n  3.08 M parameters, 0.79 GMAC, input 320x320" in output
    assert "large: choose it for accuracy" in output and "No weights ship" in output.partition("pfnet:")[2]
