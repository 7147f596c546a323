import itertools
import threading
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from endolens.core.errors import EndolensError
from endolens.media.video import capture, packet_buffer
from endolens.media.video.capture import SourceLostError, open_source, redact_url


def decode_frame_index(captured):
    """FFmpeg's conversion to RGB rounds down, by 1.5 levels on average."""
    return round((captured.buffer.rgb[..., 0].mean() + 1.5 - 100) / 5)


@pytest.mark.parametrize("format_name", ["mpjpeg", "flv", "mpegts"])
def test_stream_yields_frames_and_raises_at_end(stream_server, format_name):
    with closing(open_source(f"http://{stream_server.address}/{format_name}").connect()) as captures:
        numbers = [decode_frame_index(each) for each in itertools.islice(captures, 30)]
        assert sum(np.diff(numbers) == 1) > 20
        stream_server.disconnect.set()
        with pytest.raises(SourceLostError):
            list(captures)


def test_read_timeout_raises_source_lost(stream_server, monkeypatch):
    monkeypatch.setattr(capture, "READ_TIMEOUT_S", 1.5)
    with closing(open_source(f"http://{stream_server.address}/mpjpeg").connect()) as captures:
        next(captures)
        stream_server.pause.set()
        with pytest.raises(SourceLostError, match="sent nothing"):
            list(captures)


@pytest.mark.parametrize("over_http", [False, True])
def test_file_plays_at_its_frame_rate_and_ends(stream_server, recording, over_http):
    start = time.monotonic()
    captures = list(open_source(f"http://{stream_server.address}/file.mp4" if over_http else str(recording)).connect())
    assert [decode_frame_index(each) for each in captures] == list(range(10))
    assert time.monotonic() - start >= 0.45


def test_full_packet_buffer_skips_to_keyframe(monkeypatch):
    """Three seconds of packets arrive while the decoder takes none."""
    clock, sent = SimpleNamespace(now=0), threading.Event()
    monkeypatch.setattr(packet_buffer, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def generate_packets():
        for index in range(75):
            clock.now = index / 25
            yield SimpleNamespace(index=index, is_keyframe=index % 10 == 0)
        sent.set()

    with closing(packet_buffer.PacketBuffer(generate_packets())) as buffer:
        assert sent.wait(60)
        assert [packet.index for packet in buffer] == [70, 71, 72, 73, 74]


def test_mock_camera_yields_rgb_and_is_released_on_disconnect(monkeypatch):
    """With a mock of OpenCV's device."""
    device = Mock(grab=Mock(side_effect=[True, False]))
    device.retrieve.return_value = True, np.full((4, 6, 3), (10, 20, 200), np.uint8)
    monkeypatch.setattr(cv2, "VideoCapture", opener := Mock(return_value=device))
    captures = open_source("2", (1280, 720)).connect()
    assert next(captures).buffer.rgb[0, 0].tolist() == [200, 20, 10]
    with pytest.raises(SourceLostError):
        next(captures)
    opener.assert_called_once_with(2)
    device.set.assert_any_call(cv2.CAP_PROP_FRAME_WIDTH, 1280)
    device.release.assert_called_once()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@camera.example:554/main", "rtsp://camera.example:554"),
        ("rtsp://admin:se@cret@camera.example", "rtsp://camera.example"),
        ("rtsp://admin:secret/x@camera.example/main", "rtsp stream"),
        ("http://camera.example/video?user=a&password=x@secret", "http stream"),
        ("http://camera.example?password=secret", "http://camera.example"),
        ("rtmp://camera.example/live/secret", "rtmp://camera.example"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize("url", ["rtsp:/admin:secret@camera.example", "rstp://admin:secret@camera.example"])
def test_invalid_url_is_not_echoed(url):
    with pytest.raises(EndolensError, match="rtsp://") as caught:
        open_source(url)
    assert "secret" not in str(caught.value)
