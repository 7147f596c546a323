import cv2
import numpy as np
import pytest

from endolens.media.images import read_image
from endolens.media.resizing import resize_image
from endolens.results.quality import measure_quality

DEGRADATIONS = {
    "blur": lambda image, amount: cv2.GaussianBlur(image, (0, 0), 7 * amount),
    "fog": lambda image, amount: (image + 0.7 * amount * (205.0 - image)).astype(np.uint8),
    "glare": lambda image, amount: cv2.circle(image.copy(), (200, 150), round(110 * amount), (255, 255, 255), -1),
    "stool": lambda image, amount: cv2.circle(image.copy(), (176, 176), round(110 * amount), (170, 125, 40), -1),
    "red_out": lambda image, amount: cv2.circle(image.copy(), (176, 176), round(130 * amount), (225, 75, 35), -1),
    "darkness": lambda image, amount: (image * (1 - 0.87 * amount)).astype(np.uint8),
}


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_each_reading_grows_with_its_degradation_and_names_it(predictor, scene, name):
    image = predictor(scene.polyp).network_input
    clear, mild, severe = (
        measure_quality(each) for each in (image, DEGRADATIONS[name](image, 0.4), DEGRADATIONS[name](image, 1))
    )
    assert getattr(clear, name) <= getattr(mild, name) < getattr(severe, name) <= 1
    assert (clear.problem, severe.problem) == (None, name.replace("_", "-"))


@pytest.mark.parametrize("level", [0, 128, 255])
def test_uniform_frame_is_not_usable(level):
    quality = measure_quality(np.full((352, 352, 3), level, np.uint8))
    assert quality.problem is not None
    assert all(type(reading) is float and 0 <= reading <= 1 for reading in quality)


def test_readings_hardly_depend_on_the_models_input_size(real_data_directory):
    frames = [read_image(path) for path in sorted((real_data_directory / "train/kvasir/images").iterdir())[:12]]
    small, large = (
        np.mean([measure_quality(resize_image(frame, size, size)) for frame in frames], 0) for size in (288, 352)
    )
    assert small == pytest.approx(large, abs=0.012)


def test_real_smoke_is_fog_and_a_clean_colon_with_a_yellow_cast_is_usable(predictor, real_data_directory):
    def compute_problem_fraction(name, problem):
        results = predictor.stream(real_data_directory / "other/video" / name, every=10, restore=False)
        return np.mean([each.quality.problem == problem for each in results])

    assert compute_problem_fraction("smoke.avi", "fog") > 0.7
    assert compute_problem_fraction("colonoscopy.mp4", None) == 1
