"""The delay of `endolens live` on a 1080p stream: `python benchmarks/live.py VIDEO [SECONDS [FORMAT [OPTION...]]]`.

VIDEO is scaled to 1080p and served on loopback as H.264 at 30 frames/s, in FORMAT (flv or mpegts). Each frame carries
its index as a bar code. A client fetches frames as the page does, restored view included, and reads that index back,
so the delay "sent to client" depends on no clock of endolens's own. OPTIONs go to `endolens live`. Linux only.
"""

import http.client
import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import av
import cv2
import numpy as np
from http_api import read_memory_mb

FRAME_RATE, LOOP_FRAMES, BIT_COUNT, BAR_WIDTH = 30, 240, 8, 32


def encode_stream(video: str, container_format: str, seconds: float) -> list[bytes]:
    """The stream's bytes, frame by frame. A short loop is encoded once and repeated."""
    with av.open(video) as source:
        images = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(source.decode(video=0), LOOP_FRAMES)]
    written = bytearray()
    sink = SimpleNamespace(write=lambda data: written.extend(data) or len(data))
    with av.open(sink, "w", container_format, container_options={"flush_packets": "1", "max_delay": "0"}) as output:
        stream = output.add_stream(
            "libx264", FRAME_RATE, {"preset": "veryfast", "tune": "zerolatency", "g": str(FRAME_RATE)}
        )
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate, codec.thread_count = 1920, 1080, 8_000_000, 1
        loop = []
        for index, image in zip(range(LOOP_FRAMES), itertools.cycle(images), strict=False):
            pixels = np.pad(cv2.resize(image, (1350, 1080)), ((0, 0), (570, 0), (0, 0)))
            for bit in range(BIT_COUNT):
                pixels[:BAR_WIDTH, bit * BAR_WIDTH : (bit + 1) * BAR_WIDTH] = 255 * (index >> bit & 1)
            loop += stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
        time_base, chunks = loop[0].time_base, []
        for index, packet in zip(range(round((seconds + 5) * FRAME_RATE)), itertools.cycle(loop), strict=False):
            packet_copy = av.Packet(bytes(packet))
            packet_copy.stream, packet_copy.is_keyframe, packet_copy.time_base = stream, packet.is_keyframe, time_base
            packet_copy.pts = packet_copy.dts = index
            output.mux(packet_copy)
            chunks.append(bytes(written))
            written.clear()
    return chunks


def send_stream(listener: socket.socket, chunks: list[bytes], due_times_s: dict[int, float]) -> None:
    """Times count from when a frame was due, so a receiver that holds the sender up is charged for it."""
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        start = time.monotonic()
        for index, chunk in enumerate(chunks):
            due_times_s[index % LOOP_FRAMES] = start + index / FRAME_RATE
            time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
            try:
                connection.sendall(chunk)
            except OSError:
                return


def decode_frame_index(jpeg: bytes) -> int:
    small = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_8)
    bar = BAR_WIDTH * small.shape[1] / 1920
    return sum(int(small[0, int((bit + 0.5) * bar)] > 128) << bit for bit in range(BIT_COUNT))


def main(video: str, seconds: str = "300", container_format: str = "flv", *options: str) -> None:
    chunks, due_times_s = encode_stream(video, container_format, float(seconds)), {}
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=send_stream, args=(listener, chunks, due_times_s), daemon=True).start()
    source = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    command = [Path(sys.executable).with_name("endolens"), "live", source, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = http.client.HTTPConnection(urlsplit(process.stdout.readline().split()[1]).netloc)
            rows, after, start = [], -1, time.monotonic() + 3  # connecting and probing the stream come first
            while time.monotonic() < start + float(seconds):
                client.request("GET", f"/api/frame?after={after}&restored=true")
                body, now = client.getresponse().read(), time.monotonic()
                end = 4 + int.from_bytes(body[:4], "little")
                if (header := json.loads(body[4:end]))["type"] == "frame":
                    after, sent = (
                        header["frame"],
                        due_times_s[decode_frame_index(body[end : end + header["parts"]["original"]])],
                    )
                    rows.append((now - start, header["delay_ms"], 1000 * (now - sent), read_memory_mb(process.pid)))
        finally:
            process.send_signal(signal.SIGINT)
    table, span = np.array(rows), float(seconds) / 5
    print("seconds    frames/s   arrival to result, ms   sent to client, ms    memory, MB")
    print("                        median    95th          median    95th")
    for first, last in [*((part * span, (part + 1) * span) for part in range(5)), (0, 5 * span)]:
        part = table[(first <= table[:, 0]) & (table[:, 0] < last)]
        delays = "      ".join(f"{a:8.1f}{b:8.1f}" for a, b in np.percentile(part[:, 1:3], (50, 95), axis=0).T)
        print(f"{first:3.0f} to {last:3.0f} {len(part) / (last - first):8.1f}   {delays} {part[:, 3].max():12.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
