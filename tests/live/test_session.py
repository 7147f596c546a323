import base64
import signal
import subprocess
import sys
import threading
import time

import av
import httpx
import numpy as np
import pytest

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.media.buffers import RgbBuffer
from endolens.media.video.capture import CapturedFrame, CaptureSource
from endolens.workflows.live.frame_reader import FrameReader
from endolens.workflows.live.recorder import LiveRecorder
from endolens.workflows.live.session import LiveSession


def read_frame_times(path):
    with av.open(path) as video:
        assert video.streams.video[0].codec_context.name == "h264"
        return [frame.time for frame in video.decode(video=0)]


def test_reader_keeps_only_newest_frame():
    resume, all_sent = threading.Event(), threading.Event()

    def connect():
        yield 1
        resume.wait(60)
        yield from range(2, 101)
        all_sent.set()

    captures = (reader := FrameReader(CaptureSource("fast", connect), threading.Event())).read_frames()
    assert next(captures) == 1
    resume.set()
    assert all_sent.wait(60) and list(captures) == [100] and reader.frame_count == 100


def test_source_without_frames_times_out(monkeypatch):
    monkeypatch.setattr("endolens.workflows.live.frame_reader.GRACE_PERIOD_S", 0)
    stop = threading.Event()

    def connect():
        stop.wait(60)
        yield "too late"

    with pytest.raises(EndolensError, match="mute sent no frame"):
        list(FrameReader(CaptureSource("mute", connect), stop, connect_timeout_s=0).read_frames())


def test_loop_reopens_source():
    def connect():
        yield "frame"

    reader = FrameReader(CaptureSource("short", connect), stop := threading.Event(), loop=True)
    for _ in reader.read_frames():
        if reader.frame_count > 3:
            stop.set()
    assert reader.frame_count > 3


def test_recording_survives_resolution_change_and_source_error(predictor, tmp_path):
    result_ready = threading.Semaphore(0)

    def connect():
        for time_s, size in ((10, (96, 128)), (10.1, (96, 128)), (12, (75, 101))):
            yield CapturedFrame(RgbBuffer(np.full((*size, 3), 150, np.uint8)), time_s)
            result_ready.acquire(timeout=60)
        raise EndolensError("it broke")

    reader = FrameReader(CaptureSource("odd", connect), threading.Event())
    with pytest.raises(EndolensError, match="it broke"):
        LiveSession(predictor, reader, LiveRecorder(tmp_path / "a.mp4")).run(result_ready.release)
    assert read_frame_times(tmp_path / "a.mp4") == pytest.approx([0, 0.1, 2], abs=1e-3)


def test_recorder_rejects_invalid_paths(recording, tmp_path):
    with pytest.raises(UsageError, match="--overwrite"):
        LiveRecorder(recording)
    with pytest.raises(UsageError, match="is the source"):
        LiveRecorder(recording, overwrite=True, source=str(recording))
    with pytest.raises(UsageError, match="MP4"):
        LiveRecorder(tmp_path / "a.avi")
    with pytest.raises(FileError, match="cannot be written"):
        LiveRecorder(recording / "a.mp4")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_command_reconnects_hides_credentials_and_stops_on_signal(stream_server, tmp_path, stop):
    stream_server.credentials = f"Basic {base64.b64encode(b'admin:secret').decode()}"
    source = f"http://admin:secret@{stream_server.address}/flv?key=secret"
    command = [sys.executable, "-m", "endolens", "live", source, "--port", "0", "--record", tmp_path / "a.mp4"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A test run under nohup, or in the background, would make the child inherit SIG_IGN.
    with subprocess.Popen(
        command, text=True, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL), **pipes
    ) as process:
        try:
            address = process.stdout.readline().split()[1]

            def wait_for(state, analysed=0):
                for _ in range(1200):
                    response = httpx.get(f"{address}api/health", trust_env=False, timeout=60)
                    assert "secret" not in response.text
                    if (status := response.json()["live"])["state"] == state and status["analysed"] >= analysed:
                        return status
                    time.sleep(0.05)
                pytest.fail(f"never {state}: {status}")

            assert wait_for("live", 3)["recording"]
            stream_server.disconnect.set()
            before = wait_for("lost")["analysed"]
            stream_server.disconnect.clear()
            wait_for("live", before + 3)
            process.send_signal(stop)
            output = "".join(process.communicate(timeout=60))
        finally:
            process.kill()
    assert process.returncode == 0 and "secret" not in output and "Traceback" not in output
    assert f"Lost http://{stream_server.address}" in output and "Reconnected" in output
    assert f"Analysed {len(read_frame_times(tmp_path / 'a.mp4'))} of" in output
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_wrong_password_fails_without_printing_it(stream_server, run_command, tmp_path):
    stream_server.credentials, source = "another", f"http://admin:secret@{stream_server.address}/flv"
    done = run_command("live", source, "--port", 0, "--wait", 0, "--record", tmp_path / "a.mp4", expected_status=1)
    assert "401" in done.stderr and "secret" not in done.stdout + done.stderr and not any(tmp_path.iterdir())


def test_file_source_plays_to_end(recording, run_command):
    assert " of 10 frames" in run_command("live", recording, "--port", 0).stderr
