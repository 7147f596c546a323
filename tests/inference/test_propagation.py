import cv2
import numpy as np
import pytest
from color_model import GREEN, draw_discs, save_color_model

import endolens
from endolens.core.errors import UsageError
from endolens.inference import propagate_outline

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return endolens.load(save_color_model(tmp_path_factory.mktemp("model") / "colors.onnx"), threads=1, crop=False)


def make_tissue(seed):
    coarse = np.random.default_rng(seed).uniform(0.4, 1, (24, 48, 1)) * (240, 130, 110)
    return cv2.resize(coarse.astype(np.uint8), (480, 240), interpolation=cv2.INTER_CUBIC)


def make_disc_mask(x, radius=30):
    return draw_discs(np.zeros((240, 240), np.uint8), ((x, 120), radius, 1)) > 0


def compute_iou(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


@pytest.mark.parametrize("step", [5, -5, 0])
@pytest.mark.parametrize("discs", [[], [((220, 120), 15, GREEN)]], ids=["missed", "partly-found"])
def test_outline_follows_the_tissue_whatever_the_model_finds(predictor, discs, step):
    tissue = draw_discs(make_tissue(0), *discs)
    frames = [tissue[:, 100 + step * index :][:, :240] for index in range(7)]
    proposals = list(propagate_outline(predictor, frames, make_disc_mask(120)))
    assert len(proposals) == 6
    assert compute_iou(proposals[-1], make_disc_mask(120 - 6 * step)) > 0.85


def test_propagation_stops_at_a_cut(predictor):
    frames = [make_tissue(0)[:, :240]] * 2 + [cv2.resize(np.tile(make_tissue(1), (2, 1, 1)), (240, 240))] * 2
    assert len(list(propagate_outline(predictor, frames, make_disc_mask(120)))) == 1


def test_propagation_stops_when_the_outline_leaves_the_frame(predictor):
    frames = [make_tissue(0)[:, 8 * index :][:, :240] for index in range(10)]
    assert 1 <= len(list(propagate_outline(predictor, frames, make_disc_mask(20, 10)))) <= 5


def test_mask_of_another_size_is_refused(predictor):
    with pytest.raises(UsageError, match=r"\(240, 480\)"):
        next(propagate_outline(predictor, [make_tissue(0)] * 2, make_disc_mask(120)))
