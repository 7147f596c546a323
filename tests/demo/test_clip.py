import numpy as np
import pytest

from endolens.media.field_of_view import find_field
from endolens.synthetic.clip import render_synthetic_frames


def test_frame_depends_only_on_index_and_seed():
    first, later, again = (frame.pixels for frame in render_synthetic_frames(indices=[70, 75, 70]))
    [single] = render_synthetic_frames(indices=[70])
    [other] = render_synthetic_frames(indices=[70], seed=1)
    assert np.array_equal(first, again) and np.array_equal(first, single.pixels)
    assert not np.array_equal(first, later) and not np.array_equal(first, other.pixels)


@pytest.mark.parametrize(("width", "height"), [(1920, 1080), (321, 403)])
def test_any_size_has_margins_and_a_mask_inside_the_field_of_view(width, height):
    [frame] = render_synthetic_frames(width, height, [149])
    assert frame.pixels.shape == (height, width, 3) and frame.pixels.dtype == np.uint8
    field = find_field(frame.pixels)
    assert field.x0 > 0.2 * width and field.size[0] / field.size[1] == pytest.approx(1.15, abs=0.02)
    assert frame.mask[field.slices].sum() == frame.mask.sum() > 0.02 * field.area
