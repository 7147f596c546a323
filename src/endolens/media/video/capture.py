"""Live sources: a camera or capture device, a stream URL, or a file played at its own rate."""

import errno
import math
import re
import ssl
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.sources import MediaKind, detect_media_kind, open_clip
from endolens.media.video.packet_buffer import PacketBuffer
from endolens.media.video.reader import FrameConverter, deinterlace_frames, to_fraction

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp", "rtp")
READ_TIMEOUT_S = 3
"""A stream that sends no data for this long is treated as disconnected."""
_STREAM_OPTIONS = {
    "protocol_whitelist": ",".join((*SCHEMES, "tls", "crypto")),  # a playlist must not be able to name local files
    "analyzeduration": "500000",  # microseconds; the default delays the first frame by five seconds
    "rtsp_flags": "prefer_tcp",  # lost UDP packets corrupt the image
    "tls_verify": "1",
}


class SourceLostError(EndolensError):
    """The source is temporarily unreachable. The message never contains its URL."""


@dataclass(frozen=True)
class CapturedFrame:
    """A frame from a live source."""

    buffer: ImageBuffer
    arrival_time_s: float
    """By `time.monotonic`: when a stream's packet was received, or when a file's frame was due."""
    pixel_aspect: Fraction = Fraction(1)


@dataclass(frozen=True)
class CaptureSource:
    """A live source, not yet connected."""

    name: str
    """Free of credentials, so it can be displayed."""
    connect: Callable[[], Generator[CapturedFrame, None, None]]
    """Yields frames. It returns at the end of a recording, and raises SourceLostError when a live source ends."""


def open_source(source: str, size: tuple[int, int] = (1920, 1080)) -> CaptureSource:
    """Return the CaptureSource for a camera index, a device path, a stream URL or a video file.

    `size` is the (width, height) requested from a camera, which selects its nearest mode.
    """
    if source.isdecimal():
        return CaptureSource(f"camera {source}", partial(_capture_camera, int(source), size))
    if "://" in source:
        if source.partition("://")[0] not in SCHEMES:
            raise UsageError(f"A stream URL must start with one of {', '.join(f'{s}://' for s in SCHEMES)}.")
        return CaptureSource(redact_url(source), partial(_capture_stream, source))
    path = Path(source)
    if path.is_char_device() or source.startswith(("/dev/video", "/dev/v4l/")):
        return CaptureSource(source, partial(_capture_camera, source, size))
    if not path.is_file():
        display_name = "The source" if re.search("[@?]", source) else source  # a mistyped URL can contain a password
        raise FileError(display_name, "no such video file. Give a file, a camera index, or a URL such as rtsp://HOST")
    if detect_media_kind(path) is MediaKind.STILL:
        raise FileError(path, "this is not a video; use `endolens predict` for still images")
    return CaptureSource(path.name, partial(_capture_file, path))


def redact_url(url: str) -> str:
    """Return only the scheme and host of `url`, since cameras also take credentials in the path and the query."""
    scheme, _, rest = url.partition("://")
    authority, *remainder = re.split("[/?#]", rest, maxsplit=1)
    if "@" in "".join(remainder):  # possibly a password that contains a slash, so the host is ambiguous
        return f"{scheme} stream"
    return f"{scheme}://{authority.rpartition('@')[2]}"


def _capture_camera(device: int | str, size: tuple[int, int]) -> Generator[CapturedFrame, None, None]:
    camera = cv2.VideoCapture(device)
    try:
        if not camera.isOpened():
            raise SourceLostError("it is not connected, is in use, or may not be opened by this user")
        camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))  # raw 1080p does not fit through USB 2
        camera.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
        camera.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
        while camera.grab():
            arrival_time_s = time.monotonic()
            is_decoded, pixels = camera.retrieve()
            if is_decoded:
                pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)
                yield CapturedFrame(RgbBuffer(pixels), arrival_time_s)
        raise SourceLostError("it stopped sending images")
    finally:
        camera.release()


def _capture_file(path: Path) -> Generator[CapturedFrame, None, None]:
    wait_until = _create_pacer()
    with open_clip(path) as clip:
        for frame in clip:
            yield CapturedFrame(frame.buffer, wait_until(frame.time_s), clip.pixel_aspect)
        if clip.decode_error:
            raise FileError(path, clip.decode_error)


def _capture_stream(url: str) -> Generator[CapturedFrame, None, None]:
    ca_file = ssl.get_default_verify_paths().cafile  # PyAV's own build looks only where Red Hat keeps them
    options = _STREAM_OPTIONS | ({"ca_file": ca_file} if ca_file else {})
    warnings.filterwarnings("ignore", category=av.UnusedOptionWarning)  # each protocol uses only some of `options`
    try:
        with av.open(url, container_options=options, timeout=(2 * READ_TIMEOUT_S, READ_TIMEOUT_S)) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise SourceLostError("it holds no video that can be decoded")
            stream.codec_context.thread_type = "SLICE"  # frame threading adds a frame of latency per thread
            is_recording = bool(container.duration)
            packets: Iterator[av.Packet] = container.demux(stream)
            if is_recording or container.format.name == "hls":  # these arrive as fast as the network allows
                packets = _pace_packets(packets)
            with closing(PacketBuffer(packets)) as buffer:
                converter = None
                for frame in deinterlace_frames(_decode_packets(buffer, stream), stream):
                    converter = converter or FrameConverter(frame)
                    aspect = to_fraction(stream.sample_aspect_ratio, default=1)
                    aspect = 1 / aspect if converter.orientation.transposes else aspect
                    yield CapturedFrame(converter.convert_frame(frame), buffer.arrival_time_s, aspect)
    except av.ExitError:
        raise SourceLostError(f"it sent nothing for {READ_TIMEOUT_S} seconds") from None
    except (av.FFmpegError, OSError) as error:  # their full message contains the URL
        is_tls = error.errno == errno.EIO and "s://" in url[:8]  # FFmpeg reports a rejected certificate as EIO
        raise SourceLostError(f"{error.strerror}{', or its certificate is not trusted' * is_tls}") from None
    if not is_recording:
        raise SourceLostError("the sender closed the stream")


def _decode_packets(packets: PacketBuffer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in packets:
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:  # usual when a stream is joined between key frames
            continue


def _pace_packets(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    wait_until = _create_pacer()
    for packet in packets:
        if packet.dts is not None:
            wait_until(float(packet.dts * packet.time_base))
        yield packet


def _create_pacer() -> Callable[[float], float]:
    """Return a function that sleeps until a recording's `time_s` is due, and returns that monotonic time."""
    origin_s = math.inf

    def wait_until(time_s: float) -> float:
        nonlocal origin_s
        now = time.monotonic()
        if not -0.5 < origin_s + time_s - now < READ_TIMEOUT_S:  # first frame, clock jump or decoder lag
            origin_s = now - time_s
        time.sleep(max(0, origin_s + time_s - now))
        return origin_s + time_s

    return wait_until
