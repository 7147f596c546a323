import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def save_image():
    def save_array(path, array):
        path.parent.mkdir(parents=True, exist_ok=True)
        (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path)

    return save_array


@pytest.fixture
def make_square():
    """A 100×100 mask, as 0 and `value`, with a square of `size` pixels."""

    def make_mask(size, left=10, value=255):
        mask = np.zeros((100, 100), np.uint8)
        mask[10 : 10 + size, left : left + size] = value
        return mask

    return make_mask


@pytest.fixture
def write_dataset(tmp_path, save_image):
    """Write {name: (truth, prediction)} as a dataset and a directory of predictions, and return both directories."""

    def write_frames(frames, dataset="set", predictions="maps"):
        generator = np.random.default_rng(0)
        for name, (truth, prediction) in frames.items():
            save_image(
                tmp_path / dataset / "images" / f"{name}.png", generator.integers(60, 200, (*truth.shape, 3), np.uint8)
            )
            save_image(tmp_path / dataset / "masks" / f"{name}.png", truth)
            save_image(tmp_path / predictions / f"{name}.png", prediction)
        return tmp_path / dataset, tmp_path / predictions

    return write_frames
