from fractions import Fraction

import av
import numpy as np
import pytest
from clips import compute_mae, read_video, write_video
from PIL import Image

from endolens.core.errors import FileError
from endolens.media.sources import MediaKind, detect_media_kind, open_clip
from endolens.media.video.writer import open_video_writer


def read_clip(path):
    with open_clip(path) as clip:
        return list(clip), clip


def transcode_video(path, target):
    decoded, clip = read_clip(path)
    with open_video_writer(target, clip.frame_rate, clip.pixel_aspect) as write:
        for frame in decoded:
            write(frame.buffer, frame.time_s)
    return read_video(target)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mkv", "libx264", "yuv420p10le"),
        ("a.ts", "libx264", "yuv422p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a: b.avi", "mjpeg", "yuvj420p"),
        ("a.mov", "mjpeg", "yuvj422p"),
    ],
)
def test_every_frame_at_its_time_in_its_colors(tmp_path, frames, name, codec, pix_fmt):
    rate = Fraction(30000, 1001)
    decoded, clip = read_clip(write_video(tmp_path / name, frames, codec=codec, pix_fmt=pix_fmt, rate=rate))
    assert not clip.decode_error
    assert [frame.time_s for frame in decoded] == pytest.approx([i / rate for i in range(12)], abs=1e-3)
    assert max(compute_mae(frame.buffer.rgb, pixels) for frame, pixels in zip(decoded, frames, strict=True)) < 3
    written = transcode_video(tmp_path / name, tmp_path / "out.mp4")
    assert [time_s for _, time_s in written] == pytest.approx([frame.time_s for frame in decoded], abs=1e-4)
    assert compute_mae(written[5][0], frames[5]) < 4
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        assert container.streams.video[0].codec_context.format.name in ("yuv420p", "yuvj420p")


def test_a_title_that_is_not_utf8_is_ignored(tmp_path, frames):
    path = tmp_path / "a.avi"
    write_video(path, frames, codec="mjpeg", pix_fmt="yuvj420p")
    content = path.read_bytes()
    assert b"ISFT" in content
    path.write_bytes(content.replace(b"ISFT", b"INAM", 1).replace(b"Lavf", "Böhm".encode("latin-1"), 1))
    assert len(read_clip(path)[0]) == len(frames)


def test_animated_gif_is_a_video(tmp_path, frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    assert detect_media_kind(tmp_path / "a.gif") is MediaKind.VIDEO
    decoded, clip = read_clip(tmp_path / "a.gif")
    assert [frame.time_s for frame in decoded] == pytest.approx([i / 10 for i in range(12)])
    assert not clip.decode_error


def test_variable_frame_rate_is_preserved(tmp_path, frames):
    times = [0, 0.04, 0.08, 0.5, 0.52, 0.54, 1.5, 1.6, 1.7, 1.72, 2.5, 2.54]
    path = write_video(tmp_path / "a.mp4", frames, times=times)
    assert not read_clip(path)[1].decode_error
    assert [time_s for _, time_s in transcode_video(path, tmp_path / "out.mp4")] == pytest.approx(times)


def test_bt709_is_not_read_as_bt601(tmp_path, frames):
    options = {"crf": "8", "colorspace": "bt709"}
    path = write_video(tmp_path / "a.mp4", frames, options=options)
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    expected, wrong = (frame.to_ndarray(format="rgb24", src_colorspace=name) for name in ("ITU709", "ITU601"))
    actual = read_clip(path)[0][0].buffer.rgb
    assert compute_mae(actual, expected) < 1.6 < compute_mae(actual, wrong)


def test_odd_dimensions_are_kept_on_reading_and_padded_on_writing(tmp_path, frames):
    odd = [np.ascontiguousarray(pixels[:95, :127]) for pixels in frames]
    path = write_video(tmp_path / "a.avi", odd, codec="mpeg4")
    assert compute_mae(read_clip(path)[0][3].buffer.rgb, odd[3]) < 4
    assert transcode_video(path, tmp_path / "out.mp4")[0][0].shape == (96, 128, 3)


@pytest.mark.parametrize("quarter_turn_count", [1, 2, 3])
def test_rotation_tag_is_applied(tmp_path, frames, quarter_turn_count):
    decoded, _ = read_clip(write_video(tmp_path / "a.mp4", frames, rotation=90 * quarter_turn_count))
    assert compute_mae(decoded[0].buffer.rgb, np.rot90(frames[0], quarter_turn_count)) < 3


def test_non_square_pixels_keep_their_shape(tmp_path, frames):
    transcode_video(write_video(tmp_path / "a.mp4", frames, aspect=Fraction(16, 11)), tmp_path / "out.mp4")
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(16, 11)


def test_interlaced_video_loses_its_combing_and_no_frame(tmp_path, frames):
    interlaced = [pixels.copy() for pixels in frames]
    for pixels in interlaced:
        pixels[1::2] = np.roll(pixels[1::2], 12, axis=1)
    path = write_video(tmp_path / "a.mp4", interlaced, options={"crf": "12", "x264-params": "tff=1", "flags": "+ildct"})
    decoded, _ = read_clip(path)
    assert [frame.time_s for frame in decoded] == pytest.approx([i / 25 for i in range(12)])
    deinterlaced = decoded[5].buffer.rgb
    assert compute_mae(deinterlaced[::2], deinterlaced[1::2]) < compute_mae(interlaced[5][::2], interlaced[5][1::2]) / 2


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mjpeg")])
def test_video_cut_short_keeps_its_frames_and_sets_decode_error(tmp_path, frames, name, codec):
    pix_fmt, container_options = (
        ("yuvj420p" if codec == "mjpeg" else "yuv420p"),
        {"movflags": "faststart"} if "mp4" in name else {},
    )
    path = write_video(tmp_path / name, frames * 6, codec=codec, pix_fmt=pix_fmt, container_options=container_options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    decoded, clip = read_clip(path)
    assert 5 < len(decoded) < 72
    assert "cut short" in clip.decode_error


def test_threaded_decoder_keeps_every_intact_frame_of_a_truncated_video(tmp_path, frames, monkeypatch):
    path = write_video(tmp_path / "a.mp4", frames * 3, container_options={"movflags": "faststart"})
    with av.open(str(path)) as container:
        last = list(container.demux())[20]
    path.write_bytes(path.read_bytes()[: last.pos + last.size // 2])
    monkeypatch.setattr("endolens.media.video.reader.get_codec_thread_count", lambda: 4)
    decoded, clip = read_clip(path)
    assert len(decoded) == 20 and "cut short" in clip.decode_error


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"not a video" * 99, "not a video")])
def test_unreadable_video_names_the_cause(tmp_path, content, cause):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(FileError, match=cause):
        read_clip(tmp_path / "a.mp4")


def test_playlist_with_a_video_suffix_opens_no_other_file(tmp_path, frames):
    write_video(tmp_path / "other.mp4", frames)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(FileError):
        read_clip(tmp_path / "a.mp4")
