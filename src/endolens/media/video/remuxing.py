"""Joining and cutting the MP4 files of `open_video_writer`, without re-encoding. They have no B-frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av

from endolens.core.files import write_atomically
from endolens.media.video.writer import FASTSTART_OPTIONS, TIME_BASE, open_mp4


def concatenate_videos(path: Path, parts: Iterable[tuple[Path, float]]) -> None:
    """Write `parts`, each a file and its start time in seconds, to `path`. Their encoder settings must be equal."""
    with _open_packet_writer(path) as write_packet:
        for part_path, start_s in parts:
            with av.open(f"file:{os.fspath(part_path)}") as source:
                for packet, tick in _read_packets(source):
                    write_packet(packet, tick + round(start_s / TIME_BASE))


def cut_video(path: Path, source_path: Path, intervals: Iterable[tuple[float, float]]) -> None:
    """Write the ascending (start, end) `intervals` of `source_path`, in seconds, to `path` with no gap between them.

    Each interval is extended back to the preceding keyframe. Intervals may overlap.
    """
    with _open_packet_writer(path) as write_packet, av.open(f"file:{os.fspath(source_path)}") as source:
        last_tick, end_tick, skipped_tick_count = -1, 0, 0
        for start_s, end_s in intervals:
            source.seek(max(0, round(start_s / TIME_BASE)), stream=source.streams.video[0])
            packets = ((packet, tick) for packet, tick in _read_packets(source) if tick > last_tick)
            for index, (packet, tick) in enumerate(packets):
                if tick * TIME_BASE > end_s:
                    break
                skipped_tick_count += tick - end_tick if index == 0 else 0
                last_tick, end_tick = tick, tick + (packet.duration or 0)
                write_packet(packet, tick - skipped_tick_count)


def _read_packets(source: av.container.InputContainer) -> Iterator[tuple[av.Packet, int]]:
    """Yield each packet with its time in units of TIME_BASE."""
    return ((packet, packet.pts) for packet in source.demux(video=0) if packet.pts is not None)


@contextmanager
def _open_packet_writer(path: Path) -> Iterator[Callable[[av.Packet, int], None]]:
    with write_atomically(path) as temporary_path, open_mp4(temporary_path, FASTSTART_OPTIONS) as container:
        stream, last_tick = None, -1

        def write_packet(packet: av.Packet, tick: int) -> None:
            nonlocal stream, last_tick
            assert packet.stream is not None
            stream = stream or container.add_stream_from_template(packet.stream)
            packet.stream = stream
            packet.pts = packet.dts = last_tick = max(tick, last_tick + 1)
            container.mux(packet)

        yield write_packet
