"""Writing H.264 in MP4, which every browser plays."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace

from endolens.core.errors import FileError
from endolens.core.files import write_atomically
from endolens.core.parallel import get_codec_thread_count
from endolens.media.buffers import ImageBuffer
from endolens.media.video.yuv import YuvBuffer, is_full_range

TIME_BASE = Fraction(1, 120_000)  # whole ticks for 24, 25, 30, 50 and 60 frames/s, also when divided by 1.001
DEFAULT_QUANTIZER, DEFAULT_PRESET = 25, "ultrafast"
FRAGMENT_DURATION_S = 0.5
FASTSTART_OPTIONS = {"movflags": "faststart"}
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": str(round(FRAGMENT_DURATION_S * 1e6)),
    "flush_packets": "1",
}

WriteFrame = Callable[[ImageBuffer, float], None]


@contextmanager
def open_video_writer(
    path: Path,
    frame_rate: Fraction,
    pixel_aspect: Fraction = Fraction(1),
    quantizer: int = DEFAULT_QUANTIZER,
    preset: str = DEFAULT_PRESET,
) -> Iterator[WriteFrame]:
    """Yield a function that encodes an ImageBuffer at a time in seconds. `path` is written atomically at exit.

    `quantizer` and `preset` are x264's `qp` and `preset`. `pixel_aspect` is a pixel's width over its height.
    """
    with (
        write_atomically(path) as temporary_path,
        open_mp4(temporary_path, FASTSTART_OPTIONS) as container,
        _open_encoder(container, frame_rate, pixel_aspect, quantizer, preset) as write_frame,
    ):
        yield write_frame


@contextmanager
def open_fragmented_writer(path: Path, frame_rate: Fraction, pixel_aspect: Fraction) -> Iterator[WriteFrame]:
    """Like `open_video_writer`, but writes `path` in place as fragmented MP4, playable to its last whole fragment.

    If a write fails, the incomplete fragment is removed and FileError is raised.
    """
    path.unlink(missing_ok=True)
    container, complete_size = open_mp4(path, _FRAGMENTED), 0

    def write_and_measure(buffer: ImageBuffer, time_s: float) -> None:
        nonlocal complete_size
        write_frame(buffer, time_s)
        complete_size = path.stat().st_size

    try:
        with container, _open_encoder(container, frame_rate, pixel_aspect, low_latency=True) as write_frame:
            yield write_and_measure
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, complete_size)
        raise FileError(path, f"the recording stopped ({error.strerror}); the part before that is saved") from error


def defragment_video(path: Path) -> None:
    """Replace a fragmented MP4 by one with an index, which every player can seek in. Nothing is re-encoded."""
    with (
        write_atomically(path, durable=True) as temporary_path,
        av.open(f"file:{os.fspath(path)}") as source,
        open_mp4(temporary_path, FASTSTART_OPTIONS) as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                container.mux(packet)


def open_mp4(path: Path, options: dict[str, str]) -> OutputContainer:
    """Open `path` for writing, with the MP4 muxer's `options`."""
    return av.open(f"file:{os.fspath(path)}", "w", "mp4", container_options=options)


@contextmanager
def _open_encoder(
    container: OutputContainer,
    frame_rate: Fraction,
    pixel_aspect: Fraction,
    quantizer: int = DEFAULT_QUANTIZER,
    preset: str = DEFAULT_PRESET,
    *,
    low_latency: bool = False,
) -> Iterator[WriteFrame]:
    """`low_latency` splits each frame between the threads, so that the encoder delays no frame."""
    # A fixed quantizer disables x264's look-ahead, a quarter of its time, for about the same size and quality.
    options = {"preset": preset, "qp": str(quantizer)} | ({"tune": "zerolatency"} if low_latency else {})
    stream = container.add_stream("libx264", frame_rate, options)
    codec = stream.codec_context
    stream.time_base = codec.time_base = TIME_BASE
    codec.thread_type, codec.thread_count = "SLICE" if low_latency else "FRAME", get_codec_thread_count()
    codec.gop_size = max(1, round(2 * frame_rate))  # so that a player can seek to a finding quickly
    codec.sample_aspect_ratio = pixel_aspect
    last_tick = -1

    def write_frame(buffer: ImageBuffer, time_s: float) -> None:
        nonlocal last_tick
        frame = _to_video_frame(buffer)
        if last_tick < 0:
            codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, frame.format.name
            codec.colorspace = frame.colorspace
            codec.color_range = ColorRange.JPEG if is_full_range(frame) else ColorRange.MPEG
        last_tick = max(last_tick + 1, round(time_s / TIME_BASE))
        frame.pts, frame.time_base, frame.pict_type = last_tick, TIME_BASE, PictureType.NONE
        mux_packets(stream.encode(frame))

    def mux_packets(packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = round(1 / (frame_rate * TIME_BASE))  # without it, players drop the last frame
            container.mux(packet)

    yield write_frame
    mux_packets(stream.encode(None))


def _to_video_frame(buffer: ImageBuffer) -> av.VideoFrame:
    if isinstance(buffer, YuvBuffer):
        return buffer.frame
    pixels = buffer.rgb
    if buffer.width % 2 or buffer.height % 2:  # 4:2:0 needs an even width and height
        pixels = np.pad(pixels, ((0, buffer.height % 2), (0, buffer.width % 2), (0, 0)), mode="edge")
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace=Colorspace.ITU601)
    frame.colorspace, frame.color_range = 6, ColorRange.MPEG  # AVCOL_SPC_SMPTE170M
    return frame
