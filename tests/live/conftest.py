import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from clips import write_video


def make_numbered_frame(index):
    """Return a frame whose red level encodes `index`."""
    return np.full((96, 128, 3), (100 + 5 * (index % 25), 70, 60), np.uint8)


class StreamServer(ThreadingHTTPServer):
    """A loopback camera that sends 25 frames/s at /FORMAT, and a finished recording at /file.mp4."""

    def __init__(self, recording):
        super().__init__(("127.0.0.1", 0), StreamHandler)
        self.recording, self.address = recording, f"127.0.0.1:{self.server_port}"
        self.disconnect, self.pause, self.closed = (threading.Event() for _ in range(3))
        self.credentials = None


class StreamHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        format_name = self.path[1:].partition("?")[0]
        if self.server.credentials not in (None, self.headers["Authorization"]):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        self.send_response(200)
        if format_name == "file.mp4":
            self.send_header("Content-Length", self.server.recording.stat().st_size)
        self.end_headers()
        try:
            self.wfile.write(self.server.recording.read_bytes()) if format_name == "file.mp4" else self.stream(
                format_name
            )
        except (OSError, av.FFmpegError):
            return None

    def stream(self, format_name):
        codec, pixels = ("mjpeg", "yuvj420p") if format_name == "mpjpeg" else ("libx264", "yuv420p")
        with av.open(self.wfile, "w", format_name, container_options={"flush_packets": "1"}) as output:
            stream = output.add_stream(
                codec,
                25,
                {"g": "5"} | ({"tune": "zerolatency"} if codec == "libx264" else {}),
                width=128,
                height=96,
                pix_fmt=pixels,
            )
            index = 0
            while not self.server.closed.wait(0.04) and not self.server.disconnect.is_set():
                if not self.server.pause.is_set():
                    output.mux(stream.encode(av.VideoFrame.from_ndarray(make_numbered_frame(index), "rgb24")))
                    index += 1

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def recording(tmp_path_factory):
    """Ten frames, 0.05 s apart."""
    path, frames = tmp_path_factory.mktemp("live") / "clip.mp4", [make_numbered_frame(index) for index in range(10)]
    write_video(path, frames, rate=20, container_options={"movflags": "faststart"})
    return path


@pytest.fixture
def stream_server(recording, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with StreamServer(recording) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.closed.set()
        server.shutdown()
