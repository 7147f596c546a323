"""The time to open a large workspace, and to seek in an hour of 1080p video: workspace.py DIR [KEYFRAME_INTERVAL].

DIR/study gets 200 procedures with 100,000 findings in 5,000 tracks, a fifth of them decided. The predictions are
generated, not analysed. Every procedure is DIR/hour.mp4: ten seconds of synthetic H.264 video, repeated.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import httpx
import numpy as np

import endolens
from endolens.core.arrays import Box
from endolens.core.files import compute_fingerprint
from endolens.core.parallel import configure_process_threads
from endolens.media.field_of_view import detect_field_of_view
from endolens.media.sources import MediaKind, open_clip
from endolens.server import AccessPolicy, create_app, run_server
from endolens.synthetic.clip import render_synthetic_frames
from endolens.workflows.review import open_study
from endolens.workspace import Author, SourceRecord, Workspace, apply_edit, is_workspace
from endolens.workspace.editing.edits import SetTrack
from endolens.workspace.predictions import PredictedFinding, PredictedFrame, PredictionTables, TrackRow
from endolens.workspace.regions import pack_mask
from endolens.workspace.source_files import compute_frame_checksum, format_paths
from endolens.workspace.store import SourceStatus

WIDTH, HEIGHT, FRAME_RATE = 1920, 1080, 25
LOOP_FRAME_COUNT, FRAME_COUNT = 250, 90_000
PROCEDURE_COUNT, TRACK_COUNT, TRACK_FRAME_COUNT = 200, 25, 20
SEEK_COUNT = 20


def write_hour(path: Path, keyframe_interval: int) -> None:
    """Encode LOOP_FRAME_COUNT frames with B-frames, and write their packets repeatedly."""
    options = {"preset": "veryfast", "crf": "23", "x264-params": f"keyint={keyframe_interval}:scenecut=0"}
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, options, width=WIDTH, height=HEIGHT)
        frames = render_synthetic_frames(WIDTH // 2, HEIGHT // 2, range(LOOP_FRAME_COUNT))
        inputs = (av.VideoFrame.from_ndarray(frame.pixels, "rgb24") for frame in frames)
        packets = [packet for frame in inputs for packet in stream.encode(frame)] + stream.encode(None)
        for offset in range(0, FRAME_COUNT, LOOP_FRAME_COUNT):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts, copy.is_keyframe = packet.pts + offset, packet.dts + offset, packet.is_keyframe
                copy.stream, copy.time_base = stream, Fraction(1, FRAME_RATE)
                container.mux(copy)


def create_large_workspace(directory: Path, keyframe_interval: int = 50) -> Path:
    """Return `directory / "study"`, after creating it if needed. Only the first procedure has a row for every frame."""
    if is_workspace(study_directory := directory / "study"):
        return study_directory
    study_directory.mkdir(parents=True)
    write_hour(path := directory / "hour.mp4", keyframe_interval)
    with open_clip(path) as clip:
        buffers = (frame.buffer for _, frame in zip(range(LOOP_FRAME_COUNT), clip, strict=False))
        field = detect_field_of_view(first := next(buffers))
        checksums = [compute_frame_checksum(first), *map(compute_frame_checksum, buffers)]
    box, mask = Box.from_rect(900, 400, 300, 300), pack_mask(np.hypot(*np.ogrid[-150:150, -150:150]) < 150)
    starts = dict(enumerate(range(1000, FRAME_COUNT, FRAME_COUNT // TRACK_COUNT), 1))
    findings = [
        PredictedFinding(start + offset, track, 0, 0.95, 0.05, box, mask)
        for track, start in starts.items()
        for offset in range(TRACK_FRAME_COUNT)
    ]

    def make_frame(index: int) -> PredictedFrame:
        frame = PredictedFrame(index, index / FRAME_RATE, checksums[index % LOOP_FRAME_COUNT], field, field)
        return frame._replace(uncertainty=None if index % 50 else random.random())

    def make_track(track: int, start: int) -> TrackRow:
        end, start_s = start + TRACK_FRAME_COUNT - 1, start / FRAME_RATE
        times_s = start_s, start_s, end / FRAME_RATE
        return TrackRow(track, start, end, *times_s, TRACK_FRAME_COUNT, start, start_s, 0.95, 0.05, 0, [[start, end]])

    with Workspace(study_directory, ["polyp"]) as workspace, workspace.transaction():
        template = SourceRecord(
            name="",
            kind=MediaKind.VIDEO,
            paths=format_paths(workspace, path),
            size=path.stat().st_size,
            fingerprint=compute_fingerprint(path),
            status=SourceStatus.DONE,
            width=WIDTH,
            height=HEIGHT,
            frame_count=FRAME_COUNT,
            duration_s=FRAME_COUNT / FRAME_RATE,
            poor_stretches=[(start_s, start_s + 2, "blur") for start_s in range(0, 3600, 30)],
        )
        for number in range(PROCEDURE_COUNT):
            source = workspace.add_source(template.model_copy(update={"name": f"procedure-{number:03}.mp4"}))
            tables = PredictionTables(workspace, source)
            tables.add_frames(map(make_frame, (each.frame for each in findings) if number else range(FRAME_COUNT)))
            tables.add_findings(findings)
            tables.add_tracks(make_track(*item) for item in starts.items())
            for track in list(starts)[::5]:
                apply_edit(workspace, source, Author("reader", "reader"), SetTrack(track=track, decision="confirmed"))
    return study_directory


def print_times(label: str, *calls: Callable[[], object]) -> None:
    """Print the median and the maximum over `calls`. The CPU time includes the client's."""
    samples = []
    for call in calls:
        start = time.perf_counter(), time.process_time()
        call()
        samples.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    texts = (f"{statistics.median(each):.3f} s (max {max(each):.3f})" for each in zip(*samples, strict=True))
    print("{:<40} wall {}, CPU {}".format(label, *texts))


def main(directory: Path, keyframe_interval: int) -> None:
    study_directory, predictor, access = (
        create_large_workspace(directory, keyframe_interval),
        endolens.load(),
        AccessPolicy(),
    )
    configure_process_threads()
    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=600))

        def start_server() -> None:
            study = stack.enter_context(open_study(predictor, study_directory))
            url = stack.enter_context(run_server(create_app(predictor, access, study=study), access, 0))
            client.base_url = f"{url}api"

        def get_paths(*paths: str) -> None:
            for path in paths:
                client.get(f"workspace{path}").raise_for_status()

        def show_frame(index: int) -> Callable[[], None]:
            return partial(get_paths, f"/sources/1/frames/{index}", f"/sources/1/frames/{index}/image")

        print_times("Open the store and start the server", start_server)
        print_times("First list of procedures, and one's tracks", partial(get_paths, "", "/sources/1"))
        print_times("List again", *[partial(get_paths, "")] * 5)
        print_times("Queue", partial(get_paths, "/queue"))
        print_times("Seek", *map(show_frame, random.Random(0).sample(range(FRAME_COUNT), SEEK_COUNT)))
        print_times("Next frame", *map(show_frame, range(50_000, 50_020)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 50)
