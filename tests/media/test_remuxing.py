from fractions import Fraction

import numpy as np
import pytest
from clips import read_video

from endolens.media.buffers import RgbBuffer
from endolens.media.video.remuxing import concatenate_videos, cut_video
from endolens.media.video.writer import open_video_writer

RATE = 5


@pytest.fixture
def joined_path(tmp_path):
    """Twelve seconds in two parts, with a keyframe every two. Frame i has the gray level 4 i."""
    parts = [(tmp_path / "0.mp4", 0), (tmp_path / "1.mp4", 6)]
    for path, start_s in parts:
        with open_video_writer(path, Fraction(RATE), quantizer=1) as write_frame:
            for index in range(6 * RATE):
                write_frame(RgbBuffer(np.full((16, 16, 3), 4 * (start_s * RATE + index), np.uint8)), index / RATE)
    concatenate_videos(tmp_path / "joined.mp4", parts)
    return tmp_path / "joined.mp4"


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([(-1, 20)], range(60)),
        ([(5.1, 6.5)], range(20, 33)),
        ([(0.3, 1.1), (8.5, 9.1)], [*range(6), *range(40, 46)]),
        ([(2.1, 4.5), (4.1, 4.3), (5.1, 5.5)], range(10, 28)),
    ],
)
def test_cut_has_each_frame_once_with_no_gap(joined_path, intervals, expected):
    cut_video(path := joined_path.with_name("cut.mp4"), joined_path, intervals)
    frames, times_s = zip(*read_video(path), strict=True)
    assert [round(frame.mean() / 4) for frame in frames] == list(expected)
    assert times_s == pytest.approx(np.arange(len(frames)) / RATE)
