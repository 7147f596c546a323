"""Reading video: every frame, oriented and deinterlaced, with its timestamp."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Self

import av
import av.filter
import numpy as np

from endolens.core.errors import FileError
from endolens.core.parallel import get_codec_thread_count, get_core_count
from endolens.media.buffers import Frame, ImageBuffer, RgbBuffer
from endolens.media.images import check_image_size
from endolens.media.video import yuv
from endolens.media.video.orientation import Orientation
from endolens.media.video.timestamps import MAX_CONTINUOUS_GAP_S, assign_times

# Playlist formats are left out: a playlist with a video suffix could make FFmpeg open other files or URLs.
_CONTAINERS = (
    "mov,avi,matroska,mpeg,mpegts,mpegvideo,m4v,asf,flv,mxf,dv,mjpeg,jpeg_pipe,h264,hevc,ogg,gif,yuv4mpegpipe,nut,ivf"
)
_MPEG2_SEQUENCE_HEADER = b"\0\0\1\xb3"
_SEEK_MARGIN_FRAMES, _TIME_TOLERANCE_S = 4, 0.001
_INDEXED_LEADS_S, _UNINDEXED_LEADS_S = (0, 1), (1, 4, 16)
"""How far before its target each attempt of a seek starts."""
_logger = logging.getLogger(__name__)


class VideoReader:
    """The Frames of a video file, to be iterated once inside a `with` block. Iteration sets `decode_error`."""

    def __init__(self, path: Path, data: BinaryIO | None = None, frame_rate: Fraction | None = None) -> None:
        """`data` and `frame_rate` are for a stream held inside the file at `path`."""
        self.path, self.decode_error = path, ""
        self._skip_before_s: float | None = None
        """During a seek, frames before this time are decoded only if others depend on them."""
        try:
            if path.stat().st_size == 0:
                raise FileError(path, "the file is empty")
            self._container = _open_container(data or path)
        except OSError as error:
            raise FileError(path, str(error.strerror)) from error
        except av.FFmpegError as error:
            raise FileError(path, "not a video, or its recording was cut off before its index was written") from error
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise FileError(path, "it holds no video that can be decoded")
        codec = stream.codec_context
        check_image_size(path, codec.width, codec.height)
        # Decoding 4K costs more than the network does, so it needs a thread on every core.
        thread_count = get_codec_thread_count() * (2 if codec.width * codec.height > 1920 * 1200 else 1)
        codec.thread_type, codec.thread_count = "AUTO", thread_count
        self._stream = stream
        self._has_timestamps = self._container.format.name not in ("h264", "hevc", "mjpeg", "jpeg_pipe")
        self._has_discontinuous_clock = bool(self._container.format.flags & av.format.Flags.ts_discont.value)
        # Either can be far too high: the average for DV, and the guess for interlaced or variable-rate video.
        rates = [stream.guessed_rate, stream.average_rate] if self._has_timestamps else [stream.guessed_rate]
        if self._has_discontinuous_clock:  # a jump among the first frames distorts the average
            rates = [each for each in rates if each and each.num > each.den / 2] or rates
        declared_rate = min(filter(None, rates), default=None)
        self.frame_rate = (not self._has_timestamps and frame_rate) or to_fraction(declared_rate, default=25)
        self.pixel_aspect = to_fraction(stream.sample_aspect_ratio, default=1)
        """A pixel's width over its height, in display orientation."""
        self.frame_count = stream.frames or round(self._get_declared_duration_s() * self.frame_rate) or None
        """From the header, so only an estimate."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def __iter__(self) -> Iterator[Frame]:
        frames = deinterlace_frames(self._decode_frames(), self._stream)
        max_gap_s = MAX_CONTINUOUS_GAP_S if self._has_discontinuous_clock else math.inf
        converter = None
        timed_frames = assign_times(frames, float(1 / self.frame_rate), max_gap_s, has_timestamps=self._has_timestamps)
        for index, (frame, time_s) in enumerate(timed_frames):
            check_image_size(self.path, frame.width, frame.height)
            if converter is None:
                converter = FrameConverter(frame)
                if converter.orientation.transposes:
                    self.pixel_aspect = 1 / self.pixel_aspect
            yield Frame(converter.convert_frame(frame), index, time_s)
        if converter is None:
            raise FileError(self.path, "none of its frames can be decoded")

    def read_buffers_from(self, time_s: float) -> Iterator[ImageBuffer]:
        """Seek, and yield the frames from `time_s` on. Nothing is yielded if no frame has that timestamp."""
        self._stream.codec_context.thread_count = min(get_core_count(), 8)  # a person is waiting for this frame
        first_frame = next(self._decode_frames(), None)
        if not self._has_timestamps or first_frame is None or first_frame.time is None:
            return
        converter, target_s = FrameConverter(first_frame), first_frame.time + time_s
        self._skip_before_s = target_s - _SEEK_MARGIN_FRAMES / self.frame_rate
        # MPEG-TS has no index, so a seek lands on any packet, and decoding starts at the next keyframe.
        for lead_s in _UNINDEXED_LEADS_S if self._has_discontinuous_clock else _INDEXED_LEADS_S:
            try:
                self._container.seek(int(max(0, target_s - lead_s) / self._stream.time_base), stream=self._stream)
            except av.FFmpegError:
                continue
            frames = deinterlace_frames(self._decode_frames(), self._stream)
            if (start := next(frames, None)) is None or start.time is None:
                continue
            timed_frames = assign_times(chain([start], frames), float(1 / self.frame_rate), math.inf)
            for frame, offset_s in timed_frames:
                if (error_s := start.time + offset_s - target_s) > _TIME_TOLERANCE_S:
                    break
                if error_s > -_TIME_TOLERANCE_S:
                    yield from map(converter.convert_frame, chain([frame], (each for each, _ in timed_frames)))
                    return

    def _demux_packets(self) -> Iterator[av.Packet | None]:
        """Yield the packets of every stream. After a container error, yield None, which flushes the decoder."""
        try:
            yield from self._container.demux()
        except av.FFmpegError:
            yield None

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        corrupt_count, end_s, packet_index = 0, 0.0, 0
        corrupt_indices: list[int] = []
        other_packet_counts = Counter[int]()
        for packet in self._demux_packets():
            if packet is not None:
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end_s = max(end_s, float((timestamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream is not self._stream:
                    if isinstance(packet.stream, av.VideoStream) and packet.size:
                        other_packet_counts[packet.stream.index] += 1
                    continue
                if packet.is_corrupt and "mp4" in self._container.format.name:
                    # The file ends inside this packet. A threaded decoder would also lose the frames before it.
                    corrupt_count += 1
                    continue
                packet_index += 1
                corrupt_indices += [packet_index] * packet.is_corrupt
                if packet.is_keyframe and self._container.format.name == "mpegts":
                    # Where two recordings are joined the packet counter restarts, which FFmpeg flags as corruption.
                    while corrupt_indices and corrupt_indices[-1] >= packet_index - 2:
                        corrupt_indices.pop()
            try:
                frames = self._decode_packet(packet)
            except av.FFmpegError:
                corrupt_count += 1
                continue
            corrupt_count += packet is None or any(frame.is_corrupt for frame in frames)
            for frame in frames:
                if self._container.format.name == "avi":  # AVI stores no pts, and FFmpeg's estimate is out of order
                    frame.pts = frame.dts
                yield frame
        # A video stream with one packet is cover art.
        if skipped := ", ".join(str(index) for index, count in other_packet_counts.items() if count > 1):
            _logger.warning("%s: only video stream %d is read, and not %s.", self.path, self._stream.index, skipped)
        duration_s = self._get_declared_duration_s()
        # With a discontinuous clock FFmpeg only derives the duration from the first and last timestamps.
        if end_s and not self._has_discontinuous_clock and duration_s - end_s > max(0.1, 2.5 / self.frame_rate):
            self.decode_error = f"the video is cut short at {end_s:.1f} s of {duration_s:.1f} s"
        elif corrupt_count := max(corrupt_count, len(corrupt_indices)):
            self.decode_error = f"the video is damaged or cut short ({corrupt_count} of its frames are corrupt)"

    def _decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """FFmpeg's MPEG-2 decoder discards its delayed frame when the size changes, so it is drained first."""
        codec, frames = self._stream.codec_context, []
        if self._skip_before_s is not None and packet is not None and packet.pts is not None:
            codec.skip_frame = "NONREF" if packet.pts * packet.time_base < self._skip_before_s else "DEFAULT"
        if packet is not None and packet.is_keyframe and codec.name == "mpeg2video":
            size_field = bytes(packet).partition(_MPEG2_SEQUENCE_HEADER)[2][:3]
            if size_field and codec.width and divmod(int.from_bytes(size_field), 4096) != (codec.width, codec.height):
                frames = self._stream.decode(None)
                for frame in frames:
                    frame.time_base = packet.time_base
                codec.flush_buffers()
        return frames + self._stream.decode(packet)

    def _get_declared_duration_s(self) -> float:
        if self._container.format.name == "avi":  # FFmpeg shrinks an AVI's duration to what is left of the file
            return float(self._stream.frames * (self._stream.time_base or 0))
        return (self._container.duration or 0) / av.time_base


def _open_container(source: Path | BinaryIO) -> av.container.InputContainer:
    file = f"file:{os.fspath(source)}" if isinstance(source, Path) else source
    return av.open(file, "r", container_options={"format_whitelist": _CONTAINERS})


def has_video_stream(path: Path) -> bool:
    """Return whether FFmpeg detects video in `path`. Documents with embedded JPEG images and cover art are not."""
    with suppress(av.FFmpegError, OSError), _open_container(path) as container:
        streams = [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]
        return container.format.name != "mjpeg" and any(
            each.codec_context and each.codec_context.width for each in streams
        )
    return False


def to_fraction(rational: av.AVRational | None, default: int) -> Fraction:
    """Return `rational` as a Fraction, or `default` if it is missing or 0."""
    return Fraction(rational.num, rational.den) if rational else Fraction(default)


def deinterlace_frames(frames: Iterator[av.VideoFrame], stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield one deinterlaced frame for each of `frames` of `stream`. Progressive video bypasses the filter."""
    for first_frame in frames:
        if first_frame.interlaced_frame:
            break
        yield first_frame
    else:
        return
    graph = av.filter.Graph()
    width, height, pixel_format = first_frame.width, first_frame.height, first_frame.format
    source = graph.add_buffer(width=width, height=height, format=pixel_format, time_base=stream.time_base)
    graph.link_nodes(source, graph.add("yadif", "mode=send_frame:deint=interlaced"), graph.add("buffersink"))
    graph.configure()
    graph.vpush(first_frame)
    while True:
        try:
            yield graph.vpull()
        except av.BlockingIOError:
            frame = next(frames, None)
            graph.vpush(frame and frame.reformat(width, height, pixel_format.name))
        except av.EOFError:
            return


class FrameConverter:
    """Gives every frame of a stream the size and the orientation of `first_frame`, as the ffmpeg command does."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self.orientation, self._size = Orientation.from_frame(first_frame), (first_frame.width, first_frame.height)

    def convert_frame(self, frame: av.VideoFrame) -> ImageBuffer:
        """Return `frame` as a YuvBuffer if it needs no conversion, and otherwise as an RgbBuffer."""
        if (frame.width, frame.height) != self._size:
            frame = frame.reformat(*self._size, interpolation="BICUBIC")
        if not any(self.orientation) and frame.format.name in yuv.FORMATS and frame.width % 2 == frame.height % 2 == 0:
            return yuv.YuvBuffer(frame)
        return RgbBuffer(self.orientation.transform_pixels(np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)))
