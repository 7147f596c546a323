"""Synthetic inputs for interfaces.py, each created on first use."""

import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from endolens.media.images import write_image
from endolens.synthetic.clip import FRAME_RATE, SyntheticFrame, render_synthetic_frames

Size = tuple[int, int]
BITS_PER_PIXEL = 8_000_000 / (1920 * 1080 * FRAME_RATE)
NOISE_SIGMA = 6
"""In grey levels: enough to use up the bit rate, as a sensor's noise does."""


@cache
def render_scene(size: Size) -> list[SyntheticFrame]:
    """A polyp is in every frame, which is the costly case."""
    return list(render_synthetic_frames(*size, range(40, 48)))


@dataclass(frozen=True)
class Inputs:
    directory: Path

    def create_dataset(self, size: Size, count: int) -> Path:
        """JPEGs in images/ and PNGs in masks/. Past the first few, files are links to those."""
        root, frames = self.directory / "{}x{}-{}".format(*size, count), render_scene(size)
        for index in range(0 if root.exists() else count):
            for pattern, attribute in (("images/{}.jpg", "pixels"), ("masks/{}.png", "mask")):
                if index < len(frames):
                    write_image(root / pattern.format(index), getattr(frames[index], attribute))
                else:
                    (root / pattern.format(index)).hardlink_to(root / pattern.format(index % len(frames)))
        return root

    def create_images(self, size: Size, count: int) -> Path:
        return self.create_dataset(size, count) / "images"

    def create_video(self, size: Size, seconds: int) -> Path:
        """Grainy High-profile H.264, at 8 Mbit/s for 1080p and in proportion for other sizes. One second repeats."""
        second, path = (self.directory / "{}x{}-{}.mp4".format(*size, name) for name in ("second", seconds))
        if not second.exists():
            _encode_second(second, size)
        if not path.exists():
            _repeat_video(second, path, seconds)
        return path


def _encode_second(path: Path, size: Size) -> None:
    frames, noise = render_scene(size), np.empty((size[1], size[0] * 3), np.int8)
    with av.open(path, "w") as output:
        rate = str(round(BITS_PER_PIXEL * size[0] * size[1] * FRAME_RATE))
        settings = {"preset": "veryfast", "b": rate, "maxrate": rate, "bufsize": rate}
        stream = output.add_stream("libx264", FRAME_RATE, settings, width=size[0], height=size[1])
        for frame in itertools.islice(itertools.cycle(frames + frames[::-1]), FRAME_RATE):
            cv2.randn(noise, 0, NOISE_SIGMA)
            pixels = cv2.add(frame.pixels, noise.reshape(frame.pixels.shape), dtype=cv2.CV_8U)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode(None))


def _repeat_video(video: Path, target: Path, repeat_count: int) -> None:
    with av.open(video) as source, av.open(target, "w") as output:
        stream = source.streams.video[0]
        copy, length = output.add_stream_from_template(stream), stream.duration
        for repeat_index in range(repeat_count):
            source.seek(0)
            for packet in source.demux(stream):
                if packet.dts is not None:
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + repeat_index * length,
                        packet.dts + repeat_index * length,
                        copy,
                    )
                    output.mux(packet)
