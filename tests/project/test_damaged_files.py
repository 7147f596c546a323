"""Presets and model files with damaged bytes. Their values, masks and COCO have property tests of their own."""

import numpy as np
import onnx.parser
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import endolens
from endolens.modelfile.header import read_model_info
from endolens.modelfile.info import ModelInfo
from endolens.training.config.loading import PRESET_DIRECTORY, build_recipe, read_config

INFO = ModelInfo(architecture="lite", options={}, input_size=32, restores=False, parameters=1, gmac=0.1)
METADATA = INFO.to_metadata()
GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
tiny (float[batch, 3, 32, 32] image) => (float[batch, 1, 32, 32] logits) { logits = ReduceMean<axes = [1]>(image) }"""


def serialize_onnx_model(metadata=METADATA):
    model = onnx.parser.parse_model(GRAPH)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def predict_blank_image(path):
    assert endolens.load(path, crop=False, threads=1)(np.zeros((8, 9, 3), np.uint8)).probability.shape == (8, 9)


@pytest.mark.parametrize(("input_size", "restores"), [(64, False), (32, True)])
def test_metadata_that_contradicts_the_graph_is_rejected(tmp_path, input_size, restores):
    metadata = INFO.replace(input_size=input_size, restores=restores).to_metadata()
    (tmp_path / "a.onnx").write_bytes(serialize_onnx_model(metadata))
    with pytest.raises(endolens.EndolensError, match="does not match its metadata"):
        endolens.load(tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("name", "content", "read_file"),
    [
        ("a.toml", (PRESET_DIRECTORY / "fine-tune.toml").read_bytes(), lambda path: build_recipe([read_config(path)])),
        ("a.safetensors", save({"weight": np.ones(2)}, METADATA), read_model_info),
        ("a.onnx", serialize_onnx_model(), predict_blank_image),
    ],
    ids=["preset", "safetensors", "onnx"],
)
def test_damaged_file_loads_or_raises_an_error_with_its_name(tmp_path, name, content, read_file):
    (path := tmp_path / name).write_bytes(content)
    read_file(path)
    offsets = st.integers(0, len(content) - 1)

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(st.dictionaries(offsets, st.integers(0, 255) | st.sampled_from(b'09-."[]'), max_size=2), st.none() | offsets)
    @example({len(content) - 20: 128}, None)
    def check_damaged_file(damage, end):
        path.write_bytes(bytes(damage.get(offset, byte) for offset, byte in enumerate(content))[:end])
        try:
            read_file(path)
        except endolens.EndolensError as error:
            assert name in str(error)

    check_damaged_file()
