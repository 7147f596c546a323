"""Display matrices, timestamp jumps and resolution changes."""

from fractions import Fraction

import av
import numpy as np
import pytest
from clips import compute_mae

from endolens.media.sources import open_clip
from endolens.media.video.timestamps import assign_times

FRAME_TIMES_S = [index / 25 for index in range(12)]


def read_clip(path):
    with open_clip(path) as clip:
        return list(clip), clip


def write_segment(path, frames, times_s, codec="libx264", matrix=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.bit_rate, stream.codec_context.time_base = 5_000_000, Fraction(1, 25)
        if matrix:
            stream.set_display_matrix(matrix)
        for pixels, time_s in zip(frames, times_s, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(25 * time_s), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
def test_all_eight_display_matrices(tmp_path, frames, swaps, x_sign, y_sign):
    """ISO 14496-12 maps the stored point (x, y) to (ax + cy, bx + dy)."""
    a, b, c, d = (0, y_sign, x_sign, 0) if swaps else (x_sign, 0, 0, y_sign)
    y, x = np.indices(frames[0].shape[:2])
    columns, rows = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1, 3))
    expected[rows - rows.min(), columns - columns.min()] = frames[2]
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    decoded, _ = read_clip(write_segment(tmp_path / "a.mp4", frames[:3], FRAME_TIMES_S[:3], matrix=matrix))
    assert compute_mae(decoded[2].buffer.rgb, expected) < 3


@pytest.mark.parametrize(("suffix", "codec"), [(".ts", "libx264"), (".ts", "mpeg2video"), (".mpg", "mpeg2video")])
@pytest.mark.parametrize(("first_s", "second_s"), [(1, 3600), (1, 20), (3600, 1), (1, 1), (5, 1), (1, 90_000)])
def test_clock_jump_between_joined_recordings_is_removed(tmp_path, frames, suffix, codec, first_s, second_s):
    path = tmp_path / f"a{suffix}"
    parts = [(frames[:6], first_s), (frames[6:], second_s)]
    path.write_bytes(
        b"".join(
            write_segment(path, part, np.add(FRAME_TIMES_S[:6], start_s), codec).read_bytes() for part, start_s in parts
        )
    )
    decoded, clip = read_clip(path)
    assert [frame.time_s for frame in decoded] == pytest.approx(FRAME_TIMES_S, abs=1e-3)
    assert (clip.frame_rate, clip.decode_error) == (25, "")


@pytest.mark.parametrize(
    ("name", "gap_s", "kept_s"), [("a.ts", 3600, 0), ("a.ts", 2, 2), ("a.mkv", 60, 60), ("a.mp4", 60, 60)]
)
def test_a_pause_is_kept_unless_it_is_a_clock_jump(tmp_path, frames, name, gap_s, kept_s):
    is_late = np.arange(12) >= 6
    decoded, clip = read_clip(write_segment(tmp_path / name, frames, FRAME_TIMES_S + gap_s * is_late, bf="0"))
    assert [frame.time_s for frame in decoded] == pytest.approx(FRAME_TIMES_S + kept_s * is_late, abs=1e-3)
    assert not clip.decode_error


@pytest.mark.parametrize("error_s", [-5, -0.04, 3, 3600])
def test_one_outlying_timestamp_shifts_no_other_frame(error_s):
    frames = [av.VideoFrame(2, 2) for _ in FRAME_TIMES_S]
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base = 250 + index + round(25 * error_s) * (index == 4), Fraction(1, 25)
    assert [time_s for _, time_s in assign_times(frames, 0.04, 10)] == pytest.approx(FRAME_TIMES_S)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize(("first_scale", "second_scale"), [((1, 1), (2, 2)), ((2, 2), (1, 1)), ((1, 1), (1, 2))])
def test_every_frame_has_the_size_of_the_first(tmp_path, frames, codec, first_scale, second_scale):
    path, content = tmp_path / "a.ts", b""
    for part, (rows, columns) in ((slice(0, 6), first_scale), (slice(6, 12), second_scale)):
        scaled = [pixels.repeat(rows, 0).repeat(columns, 1) for pixels in frames[part]]
        content += write_segment(path, scaled, np.add(FRAME_TIMES_S[part], 1), codec).read_bytes()
    path.write_bytes(content)
    decoded, clip = read_clip(path)
    expected = [pixels.repeat(first_scale[0], 0).repeat(first_scale[1], 1) for pixels in frames]
    assert max(compute_mae(frame.buffer.rgb, pixels) for frame, pixels in zip(decoded, expected, strict=True)) < 3
    assert [frame.time_s for frame in decoded] == pytest.approx(FRAME_TIMES_S, abs=1e-3) and not clip.decode_error


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_lost_transport_packets_are_reported(tmp_path, frames, codec):
    path = write_segment(tmp_path / "a.ts", frames, FRAME_TIMES_S, codec)
    content, offset = path.read_bytes(), path.stat().st_size // 376 * 188
    path.write_bytes(content[:offset] + content[offset + 5 * 188 :])
    assert "damaged" in read_clip(path)[1].decode_error


def test_a_second_video_stream_is_reported(tmp_path, frames, caplog):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        for stream in [container.add_stream("libx264", 25, width=128, height=96) for _ in range(2)]:
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode(None))
    assert len(read_clip(tmp_path / "a.mkv")[0]) == 12
    assert "only video stream 0 is read" in caplog.text
