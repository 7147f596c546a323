"""The bundled scene classifier, on inputs that it was not trained on."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import skimage.data

from endolens.inference.runtimes.onnx_runtime import open_session
from endolens.inference.scenes import MODEL_PATH, classify_scene
from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.results.scene import OUT_OF_BODY_CLASS, Scene
from endolens.synthetic.clip import render_synthetic_frames


def crop_field_of_view(pixels, size=352):
    return resize_image(pixels[find_field(pixels).slices], size, size)


def apply_circular_mask(image):
    radius = len(image) // 2
    return image * cv2.circle(np.zeros(image.shape, np.uint8), (radius, radius), radius, (1, 1, 1), -1)


TRANSFORMS = {
    "unmodified": lambda image: image,
    "blurred": lambda image: cv2.GaussianBlur(image, (0, 0), 4),
    "warm": lambda image: cv2.transform(image, np.diag([1.1, 0.75, 0.6])),
    "overexposed": lambda image: cv2.convertScaleAbs(image, alpha=1.6),
    "dark": lambda image: image // 3,
    "grayscale": lambda image: cv2.transform(image, np.full((3, 3), 1 / 3)),
    "masked": apply_circular_mask,
}
PHOTOGRAPH_LOADERS = {
    "portrait": skimage.data.astronaut,
    "face": lambda: skimage.data.astronaut()[50:190, 155:295],
    "cat": skimage.data.chelsea,
    "document": lambda: np.dstack([skimage.data.page()] * 3),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("photograph", PHOTOGRAPH_LOADERS)
def test_photographs_are_out_of_body(photograph, transform):
    image = TRANSFORMS[transform](resize_image(PHOTOGRAPH_LOADERS[photograph](), 352, 352))
    assert classify_scene(image).name == OUT_OF_BODY_CLASS


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_colon_frames_are_in_body(scene, transform):
    assert classify_scene(TRANSFORMS[transform](crop_field_of_view(scene.polyp))).is_in_body


@pytest.mark.parametrize("size", [64, 224, 448])
def test_clear_blurred_foggy_and_glaring_frames_are_in_body_at_any_input_size(size):
    frames = list(render_synthetic_frames(indices=[5, 60, 95, 130, 145]))
    assert {frame.degradation for frame in frames} == {None, "blur", "fog", "glare"}
    assert all(classify_scene(crop_field_of_view(frame.pixels, size)).is_in_body for frame in frames)


def test_red_out_is_in_body():
    assert classify_scene(np.full((224, 224, 3), (180, 50, 35), np.uint8)).is_in_body


def test_name_is_an_in_body_class_when_those_classes_together_reach_the_threshold():
    result = Scene({"cecum": 0.25, "colon": 0.35, OUT_OF_BODY_CLASS: 0.4})
    assert (result.name, result.is_in_body, result.in_body_probability) == ("colon", True, pytest.approx(0.6))
    assert Scene({"cecum": 0.1, "colon": 0.3, OUT_OF_BODY_CLASS: 0.6}).name == OUT_OF_BODY_CLASS


def test_probabilities_sum_to_one(scene):
    assert sum(classify_scene(crop_field_of_view(scene.polyp)).probabilities.values()) == pytest.approx(1, abs=1e-5)


def test_concurrent_calls_match_sequential_calls(scene):
    views = [crop_field_of_view(scene.polyp), crop_field_of_view(scene.empty), skimage.data.astronaut()] * 8
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(classify_scene, views)) == [classify_scene(image) for image in views]


def test_classification_does_not_import_torch():
    code = (
        "import sys, numpy; from endolens.inference.scenes import classify_scene;"
        "classify_scene(numpy.zeros((8, 8, 3), 'uint8')); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_model_file_is_small_and_states_its_classes_data_and_terms():
    metadata = open_session(MODEL_PATH, 1).get_modelmeta().custom_metadata_map
    assert {"cecum", "upper-gi", "laparoscopy", OUT_OF_BODY_CLASS} <= set(json.loads(metadata["class_names"]))
    assert "GastroVision" in metadata["data"] and "research" in metadata["terms"]
    assert MODEL_PATH.stat().st_size < 3e6
    assert b"site-packages" not in MODEL_PATH.read_bytes()


@pytest.mark.parametrize("name", ["test/polypgen", "degraded/shifted/colondb", "smoke/test"])
def test_real_endoscopic_frames_are_in_body(real_data_directory, name):
    paths = sorted((real_data_directory / name / "images").iterdir())[::8]
    assert len(paths) >= 8
    assert [path.name for path in paths if not classify_scene(crop_field_of_view(read_image(path))).is_in_body] == []


@pytest.mark.parametrize(("prefix", "expected"), [("icv", "ileocecal-valve"), ("ileum", "ileum"), ("normal", "colon")])
def test_most_validation_landmarks_are_recognised(real_data_directory, prefix, expected):
    paths = sorted((real_data_directory / "validation/polyp-free").glob(f"{prefix}_*"))[:30]
    names = [classify_scene(crop_field_of_view(read_image(path))).name for path in paths]
    assert names.count(expected) > len(paths) / 2


def test_cecum_probability_is_higher_on_cecum_frames_than_on_colon_frames(real_data_directory):
    def compute_median_probability(prefix):
        paths = sorted((real_data_directory / "validation/polyp-free").glob(f"{prefix}_*"))[:30]
        return np.median(
            [classify_scene(crop_field_of_view(read_image(path))).probabilities["cecum"] for path in paths]
        )

    assert compute_median_probability("cecum") > 2 * compute_median_probability("normal")
