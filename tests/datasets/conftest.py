import cv2
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def ellipse():
    """A 96x128 mask with no flip or rotation symmetry."""
    mask = cv2.ellipse(np.zeros((96, 128), np.uint8), (48, 40), (30, 20), 30, 0, 360, 1, -1)
    return mask > 0


@pytest.fixture
def save_image(tmp_path):
    """Save an array or a PIL image under the test's directory."""

    def save_file(name, image, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image * np.uint8(255) if image.dtype == bool else image)
        image.save(path, **options)
        return path

    return save_file


@pytest.fixture(scope="session")
def make_frame():
    """A smooth, tissue-coloured image for each seed."""

    def generate_frame(seed=0, height=96, width=128):
        coarse = np.random.default_rng(seed).uniform(0.4, 1, (12, 16, 1)) * (240, 150, 120)
        return cv2.resize(coarse.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)

    return generate_frame
