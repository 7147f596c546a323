"""`endolens live` when its process is killed or frozen, or its disk fills."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace

import av
import httpx
import numpy as np
import pytest
from clips import read_video
from playwright.sync_api import expect

from endolens.core.errors import FileError, UsageError
from endolens.media.buffers import RgbBuffer
from endolens.workflows.live.recorder import LiveRecorder

resource = pytest.importorskip("resource")


@contextmanager
def start_live(*arguments):
    command = [sys.executable, "-m", "endolens", "live", "--loop", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[1]
        finally:
            process.kill()


def add_noise_frame(recorder, time_s, pixel_aspect=Fraction(1)):
    pixels = np.random.default_rng(recorder.frame_count).integers(0, 256, (96, 128, 3), np.uint8)
    recorder.write_frame(SimpleNamespace(overlay_buffer=RgbBuffer(pixels), time_s=time_s), pixel_aspect)


def test_recording_is_locked_and_plays_after_sigkill(recording, tmp_path):
    path, deadline = tmp_path / "a.mp4", time.monotonic() + 120
    with start_live(recording, "--record", path) as (process, address):
        while (frame_count := httpx.get(f"{address}api/health", trust_env=False).json()["live"]["analysed"]) < 50:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        with pytest.raises(UsageError, match="in use by another endolens process"):
            LiveRecorder(path, overwrite=True)
        process.kill()
    assert len(read_video(path)) >= frame_count - 20  # one second of the source
    LiveRecorder(path, overwrite=True).close()
    assert list(tmp_path.iterdir()) == [path]


def test_recording_plays_up_to_a_failed_write(tmp_path):
    recorder, limits = LiveRecorder(tmp_path / "a.mp4"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(FileError, match="the recording stopped"):
            for index in range(1000):
                add_noise_frame(recorder, index / 20)
        recorder.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    times = [time_s for _, time_s in read_video(tmp_path / "a.mp4")]
    assert recorder.frame_count > 30 and len(times) >= recorder.frame_count - 10
    assert times == pytest.approx([index / 20 for index in range(len(times))])
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_closed_recording_has_an_index_its_times_and_its_pixel_aspect(tmp_path):
    recorder, times = LiveRecorder(tmp_path / "a.mp4"), [0, 0.1, 0.45, 0.6, 3, 3.01, 3.7]
    for time_s in times:
        add_noise_frame(recorder, time_s, Fraction(4, 3))
    recorder.close()
    with av.open(tmp_path / "a.mp4") as video:
        assert (video.streams.video[0].frames, video.streams.video[0].sample_aspect_ratio) == (7, Fraction(4, 3))
    assert [time_s for _, time_s in read_video(tmp_path / "a.mp4")] == pytest.approx(times)


def test_page_does_not_say_live_while_the_server_is_frozen(page, recording):
    with start_live(recording) as (process, address):
        page.goto(address)
        expect(page.locator("#state")).to_have_text("Live", timeout=60_000)
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#message")).to_have_text("endolens live is not responding.", timeout=8000)
        assert page.inner_text("#state") == "Stalled" and page.inner_text("#rate") == "–"
        process.send_signal(signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("Live", timeout=60_000)
