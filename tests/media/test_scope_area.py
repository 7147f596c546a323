import itertools

import cv2
import numpy as np
import pytest
from clips import read_video, write_video
from layouts import EXTRAS, SHAPES, SURROUNDS, draw_layout, draw_shape

from endolens.core.arrays import Box
from endolens.media.buffers import RgbBuffer
from endolens.media.field_of_view import find_field
from endolens.media.layout.scope_area import find_scope_area


@pytest.fixture(scope="module")
def tissue(scene):
    return np.ascontiguousarray(scene.polyp[120:400, 320:640])


@pytest.fixture(scope="module")
def inset():
    blotches = np.random.default_rng(0).integers(40, 255, (6, 8, 3), np.uint8)
    return cv2.resize(blotches, (160, 120), interpolation=cv2.INTER_CUBIC)


def find_mask(pixels):
    height, width = pixels.shape[:2]
    return find_scope_area(RgbBuffer(pixels)).rasterise_mask(Box.from_size(width, height), width, height)


def assert_shows_only_scope_pixels(pixels, layout):
    mask = find_mask(pixels)
    is_outside = cv2.dilate(layout.scope_mask.view(np.uint8), np.ones((9, 9), np.uint8)) == 0
    assert (mask & is_outside & layout.private_mask).sum() < 16  # part of one letter that runs into the scope area
    assert (mask & is_outside).mean() < 0.001
    assert mask[layout.scope_mask].mean() > 0.97


@pytest.mark.parametrize(("surround", "extra"), list(itertools.product(SURROUNDS, EXTRAS)))
def test_only_scope_pixels_are_inside_the_area(tissue, inset, surround, extra):
    seed = SURROUNDS.index(surround) * len(EXTRAS) + EXTRAS.index(extra)
    shape, text_position = SHAPES[seed % len(SHAPES)], ("left", "right")[seed // 3 % 2]
    layout = draw_layout(
        tissue, inset, shape=shape, surround=surround, extra=extra, text_position=text_position, seed=seed
    )
    assert_shows_only_scope_pixels(layout.pixels, layout)


@pytest.mark.parametrize("surround", ["black", "white", "navy", "noisy-grey"])
def test_compression_does_not_change_the_area(tissue, inset, surround, tmp_path):
    layout = draw_layout(tissue, inset, surround=surround, extra="thumbnails", size=(1280, 720))
    path = write_video(tmp_path / "a.mp4", [layout.pixels], options={"crf": "30"})
    assert_shows_only_scope_pixels(read_video(path)[0][0], layout)
    assert_shows_only_scope_pixels(cv2.imdecode(cv2.imencode(".jpg", layout.pixels, [1, 60])[1], 1), layout)


@pytest.mark.parametrize("surround", SURROUNDS)
def test_crop_is_the_scope_area_on_any_surround(tissue, inset, surround):
    layout = draw_layout(tissue, inset, surround=surround, seed=1)
    expected = Box.from_rect(*cv2.boundingRect(layout.scope_mask.view(np.uint8)))
    assert find_field(layout.pixels) == pytest.approx(expected, abs=3)


def blend_spot(pixels, color, x, y, radius):
    """A spot of solid `color` that fades into the tissue, as a lumen or glare does."""
    rows, columns = np.indices(pixels.shape[:2])
    weight = np.clip(2 - np.hypot(columns - x, rows - y) / radius, 0, 1)[..., None]
    return (pixels * (1 - weight) + weight * color).round().astype(np.uint8)


@pytest.mark.parametrize("color", [0, 255])
@pytest.mark.parametrize("position", [(0, 0), (160, 0), (320, 280), (160, 140)])
def test_edge_to_edge_tissue_loses_nothing(tissue, color, position):
    assert find_mask(blend_spot(tissue, color, *position, radius=60)).all()


@pytest.mark.parametrize(("surround", "color"), [("black", 0), ("white", 255)])
def test_lumen_or_glare_in_the_color_of_the_surround_is_kept(tissue, inset, surround, color):
    layout = draw_layout(blend_spot(tissue, color, 160, 0, radius=50), inset, surround=surround, seed=2)
    mask = find_mask(layout.pixels)
    assert mask[layout.scope_mask].mean() > 0.97
    assert not (mask & layout.private_mask).any()


@pytest.mark.parametrize("background", [0, 255])
def test_frame_with_only_text_has_no_area(background):
    frame = np.full((540, 960, 3), background, np.uint8)
    cv2.putText(frame, "DOE, JANE 01/02/1960", (100, 200), 0, 1.5, (255 - background,) * 3, 3)
    assert find_scope_area(RgbBuffer(frame)) is None


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (13, 13), (15, 15), (30, 2000), (2000, 30), (101, 103)])
def test_any_frame_size_is_accepted(tissue, shape):
    pixels = cv2.resize(tissue, shape[::-1])
    pixels[:, : shape[1] // 4] = 255
    assert find_mask(pixels)[:, shape[1] // 2 :].mean() > 0.9


def test_banded_black_corners_are_outside_the_area(tissue):
    bands = np.resize(np.array([11, 11, 11, 11, 13, 15, 17, 17], np.uint8).repeat(8), 480)
    frame = np.broadcast_to(bands[:, None, None], (480, 560, 3)).copy()
    octagon = draw_shape("octagon", 560, 480, np.random.default_rng(0))
    frame[octagon] = np.maximum(cv2.resize(tissue, (560, 480)), (70, 30, 30))[octagon]
    assert (find_mask(frame) != octagon).mean() < 0.01
