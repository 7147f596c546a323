"""The bundled `lite` gives its stored outputs. After replacing its weights, run this file to store the new ones."""

from pathlib import Path

import numpy as np
import pytest

import endolens
from endolens.synthetic.clip import render_synthetic_frames

EXPECTED_PATH = Path(__file__).with_name("lite_outputs.npz")


def compute_outputs(predictor):
    clear, foggy = (predictor(frame.pixels) for frame in render_synthetic_frames(indices=[145, 95]))
    return {
        "masks": np.stack([clear.mask, foggy.mask]),
        "confidences": [finding.confidence for result in (clear, foggy) for finding in result.findings],
        "residual": (foggy.restored.astype(np.int16) - foggy.image)[::16, ::16],
    }


def test_lite_gives_the_stored_outputs(predictor):
    """The tolerances cover OpenCV 4 against 5, whose renderings differ enough to change 0.6% of the mask pixels."""
    actual, expected = compute_outputs(predictor), np.load(EXPECTED_PATH)
    assert np.count_nonzero(actual["masks"] != expected["masks"]) < 0.012 * np.count_nonzero(expected["masks"])
    assert actual["confidences"] == pytest.approx(expected["confidences"], abs=0.002)
    assert np.abs(actual["residual"] - expected["residual"]).mean() < 0.02 * np.abs(expected["residual"]).mean()


if __name__ == "__main__":
    np.savez_compressed(EXPECTED_PATH, **compute_outputs(endolens.load()))
