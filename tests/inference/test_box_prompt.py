import numpy as np
import pytest
from color_model import BLUE, GREEN, draw_discs, save_color_model

import endolens
from endolens.core.arrays import Box
from endolens.core.errors import UsageError
from endolens.inference import outline_box

pytestmark = pytest.mark.extras
TISSUE = np.full((240, 320, 3), (200, 110, 90), np.uint8)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return endolens.load(save_color_model(tmp_path_factory.mktemp("model") / "colors.onnx"), threads=1)


def compute_iou(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


@pytest.mark.parametrize(("class_index", "color"), [(0, GREEN), (1, BLUE)])
def test_loose_box_outlines_only_its_own_object(predictor, class_index, color):
    image = draw_discs(TISSUE, ((100, 120), 30, color), ((200, 120), 30, color))
    expected = (image == color).all(2) & (np.arange(320) < 150)
    assert compute_iou(outline_box(predictor, image, Box(65, 75, 145, 155), class_index), expected) > 0.95


def test_object_without_a_response_becomes_the_inscribed_ellipse(predictor):
    mask = outline_box(predictor, TISSUE, Box(40, 60, 140, 120), 2)
    assert mask.sum() == mask[60:120, 40:140].sum() == pytest.approx(np.pi * 50 * 30, rel=0.01)


@pytest.mark.parametrize("box", [(-20, -20, 30, 30), (5, 5, 6, 6), (0, 100, 320, 101), (300.4, 200.6, 999, 999)])
def test_extreme_box_gives_a_region_inside_it(predictor, box):
    rows, columns = outline_box(predictor, TISSUE, box).nonzero()
    assert box[0] - 1 < columns.min() <= columns.max() < box[2]
    assert box[1] - 1 < rows.min() <= rows.max() < box[3]


@pytest.mark.parametrize(
    ("box", "class_index", "cause"),
    [((400, 0, 500, 50), 0, "320x240"), ((50, 50, 50, 90), 0, "cover a pixel"), ((0, 0, 9, 9), 3, "from 0 to 2")],
)
def test_invalid_arguments_are_refused(predictor, box, class_index, cause):
    with pytest.raises(UsageError, match=cause):
        outline_box(predictor, TISSUE, box, class_index)
