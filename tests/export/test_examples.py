"""The reference programs in examples/, on their test vectors."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
from manual import ROOT

from endolens.export.end_to_end import make_end_to_end
from endolens.media.images import write_image
from endolens.modelfile.locate import locate_model

EXAMPLES_DIRECTORY = ROOT / "examples"
VECTORS_DIRECTORY = EXAMPLES_DIRECTORY / "test_vectors"
CROPS = json.loads((VECTORS_DIRECTORY / "crops.json").read_text())


@pytest.fixture(scope="module")
def model_path(tmp_path_factory, predictor):
    """The end-to-end `lite`, from the bundled graph, which saves tracing the network."""
    model, path = onnx.load(locate_model("lite")), tmp_path_factory.mktemp("examples") / "lite.onnx"
    make_end_to_end(model, predictor.info)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module", params=["python", "cpp"])
def command(request, tmp_path_factory):
    if request.param == "python":
        return [sys.executable, EXAMPLES_DIRECTORY / "reference.py"]
    directory = tmp_path_factory.mktemp("build")
    if not shutil.which("cmake"):
        pytest.skip("needs cmake on PATH")
    process = subprocess.run(["cmake", "-S", EXAMPLES_DIRECTORY, "-B", directory], capture_output=True, text=True)
    if "Could not find" in process.stderr:
        pytest.skip("needs the C++ libraries of OpenCV and ONNX Runtime in CMAKE_PREFIX_PATH")
    assert process.returncode == 0, process.stderr
    subprocess.run(["cmake", "--build", directory], check=True)
    return [directory / "reference"]


def run_program(command, model_path, frame_paths, directory):
    """Return each frame's crop and mask."""
    mask_paths = [directory / f"{index}.mask.png" for index in range(len(frame_paths))]
    arguments = [path for pair in zip(frame_paths, mask_paths, strict=True) for path in pair]
    lines = subprocess.run([*command, model_path, *arguments], capture_output=True, check=True).stdout.splitlines()
    return [(list(map(int, line.split())), read_mask(path)) for line, path in zip(lines, mask_paths, strict=True)]


def read_mask(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) > 0


def assert_masks_agree(actual, expected):
    """A Dice of at least 0.99, or both empty."""
    assert (actual != expected).sum() <= 0.01 * (actual.sum() + expected.sum())


def test_vectors_are_the_packages_outputs(predictor):
    for name, crop in CROPS.items():
        result = predictor(VECTORS_DIRECTORY / f"{name}.png", restore=False)
        assert list(result.field) == crop
        assert_masks_agree(result.mask, read_mask(VECTORS_DIRECTORY / f"{name}.mask.png"))
        assert ((result.probability > 0.5) & ~result.mask).any() == (name == "low_confidence")


def test_program_reproduces_the_vectors(command, model_path, tmp_path):
    outputs = run_program(command, model_path, [VECTORS_DIRECTORY / f"{name}.png" for name in CROPS], tmp_path)
    for name, (crop, mask) in zip(CROPS, outputs, strict=True):
        assert crop == CROPS[name]
        assert_masks_agree(mask, read_mask(VECTORS_DIRECTORY / f"{name}.mask.png"))


def test_program_crops_as_the_package_does(command, model_path, tmp_path, predictor, scene):
    with_inset = scene.polyp.copy()
    with_inset[380:, :260] = 20, 160, 140
    frames = {"inset": with_inset, "no_margin": scene.polyp[120:400, 300:680], "blank": np.zeros((90, 99, 3), np.uint8)}
    for name, frame in frames.items():
        write_image(tmp_path / f"{name}.png", frame)
    outputs = run_program(command, model_path, [tmp_path / f"{name}.png" for name in frames], tmp_path)
    for (name, frame), (crop, mask) in zip(frames.items(), outputs, strict=True):
        result = predictor(frame, restore=False)
        assert crop == ([0] * 4 if name == "blank" else list(result.field))
        assert_masks_agree(mask, result.mask)
