"""RTSP is the protocol of most network cameras and encoders."""

import itertools
import socketserver
import threading
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import av
import numpy as np

from endolens.media.video.capture import open_source

DESCRIPTION = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
DESCRIPTION += "a=fmtp:96 packetization-mode=1\r\na=control:video\r\n"


class Camera(socketserver.StreamRequestHandler):
    """Responds 200 to each request, and after PLAY sends H.264 down the same connection."""

    def handle(self):
        method = None
        while method != "PLAY":
            first, *lines = iter(lambda: self.rfile.readline().decode().strip(), "")
            method, body = first.split()[0], DESCRIPTION * first.startswith("DESCRIBE")
            echoed = [command for command in lines if command.startswith(("CSeq", "Transport"))]
            reply = ["RTSP/1.0 200 OK", *echoed, "Session: 1", f"Content-Length: {len(body)}", "", body]
            self.wfile.write("\r\n".join(reply).encode())
        with suppress(OSError, av.FFmpegError):
            self.play(SimpleNamespace(write=self.interleave))

    def interleave(self, packet):
        self.wfile.write(b"$\0" + len(packet).to_bytes(2, "big") + packet)
        return len(packet)

    def play(self, sink):
        with av.open(sink, "w", "rtp", container_options={"packetsize": "1400", "rtpflags": "skip_rtcp"}) as output:
            stream = output.add_stream("libx264", 25, {"tune": "zerolatency"}, width=128, height=96)
            for index in range(100):
                pixels = np.full((96, 128, 3), 2 * index, np.uint8)
                output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                time.sleep(0.02)


def test_rtsp():
    with socketserver.TCPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with closing(open_source(f"rtsp://127.0.0.1:{server.server_address[1]}/main").connect()) as captures:
            levels = [each.buffer.rgb.mean() for each in itertools.islice(captures, 30)]
    assert np.abs(np.array(levels) - 2 * np.arange(30)).max() < 3
