import cv2
import numpy as np
import pytest

from endolens.media.buffers import add_resized_residual


@pytest.mark.parametrize("max_residual", [0, 20, 255])
def test_residual_of_any_magnitude_matches_floating_point_addition(max_residual):
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (90, 120, 3), np.uint8)
    residual = random.uniform(-max_residual, max_residual, (12, 12, 3)).astype(np.float32)
    expected = (pixels + cv2.resize(residual, (120, 90))).clip(0, 255)
    add_resized_residual(pixels, residual)
    assert np.abs(pixels - expected).max() <= {0: 0, 20: 1.5, 255: 3}[max_residual]
