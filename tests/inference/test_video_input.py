import cv2
import numpy as np
import pytest
from clips import read_video, write_video

from endolens.synthetic.clip import render_synthetic_frames


def read_with_opencv(path):
    capture = cv2.VideoCapture(str(path))
    while (bgr := capture.read()[1]) is not None:
        yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


@pytest.mark.parametrize("size", [(562, 380), (1280, 720)])
def test_video_file_and_its_rgb_frames_give_the_same_network_input(predictor, tmp_path, size):
    path = write_video(
        tmp_path / "a.mp4", [frame.pixels for frame in render_synthetic_frames(*size, indices=[144, 145])]
    )
    expected = list(predictor.stream(path, restore=False))
    assert expected[0].findings
    pyav_frames = [pixels for pixels, _ in read_video(path)]
    for frames in (pyav_frames, read_with_opencv(path), [result.image for result in expected]):
        for result, reference in zip(predictor.stream(frames, restore=False), expected, strict=True):
            assert result.field == reference.field
            np.testing.assert_array_equal(result.network_input, reference.network_input)
            np.testing.assert_array_equal(result.mask, reference.mask)
