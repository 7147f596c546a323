import cv2
import numpy as np
import pytest

from endolens.core.arrays import Box
from endolens.media.buffers import RgbBuffer
from endolens.media.field_of_view import detect_field_of_view, find_field

FIELD_OF_VIEW = Box(563, 7, 1911, 1075)


def draw_screen(scene, margin):
    frame = np.full((1080, 1920, 3), margin, np.uint8)
    frame[FIELD_OF_VIEW.slices] = np.maximum(
        cv2.resize(scene.polyp[120:400, 320:640], FIELD_OF_VIEW.size), (70, 30, 30)
    )
    for line in range(12):
        cv2.putText(frame, "NAME 01/01/1970 ID 123", (30, 60 + 40 * line), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (255,) * 3, 2)
    return frame


@pytest.mark.parametrize("margin", [0, 16, 35])
def test_field_of_view_is_pixel_exact_beside_text(scene, margin):
    assert find_field(draw_screen(scene, margin)) == FIELD_OF_VIEW


@pytest.mark.parametrize("color", [(20, 190, 140), (0, 0, 128), (128, 128, 128)])
def test_panel_that_touches_the_field_of_view_is_excluded(scene, color):
    frame = draw_screen(scene, 0)
    frame[600:, : FIELD_OF_VIEW.x0] = color
    assert find_field(frame) == pytest.approx(FIELD_OF_VIEW, abs=20)


def test_frame_without_a_margin_is_not_cropped(scene):
    assert find_field(draw_screen(scene, 0)[FIELD_OF_VIEW.slices]) == Box.from_size(*FIELD_OF_VIEW.size)


def test_dark_band_does_not_split_the_field_of_view(scene):
    frame = draw_screen(scene, 0)
    frame[:, 1100:1250] = 0
    assert find_field(frame) == FIELD_OF_VIEW


def test_frame_with_only_text_has_no_field(scene):
    frame = draw_screen(scene, 0)
    frame[FIELD_OF_VIEW.slices] = 0
    assert detect_field_of_view(RgbBuffer(frame)) is None
