import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from clips import write_video

import endolens
from endolens.media.images import write_image
from endolens.media.video.capture import CaptureSource
from endolens.server.access_control import AccessPolicy
from endolens.server.app import create_app
from endolens.server.lifecycle import run_server
from endolens.server.live_app import create_live_app
from endolens.server.request_limiter import RequestLimits
from endolens.synthetic.clip import render_synthetic_frames
from endolens.workflows.live import FrameReader, LiveSession


@pytest.fixture(scope="package")
def predictor():
    """One stream, so that a test knows how far ahead a video is read."""
    return endolens.load(threads=1)


@pytest.fixture(scope="package")
def frames():
    """A synthetic polyp in clear view."""
    return [frame.pixels for frame in render_synthetic_frames(600, 400, range(40, 48))]


@pytest.fixture(scope="package")
def still(frames, predictor, tmp_path_factory):
    write_image(path := tmp_path_factory.mktemp("still") / "polyp.png", frames[-1])
    assert predictor(path).findings
    return path


@pytest.fixture(scope="package")
def video(frames, tmp_path_factory):
    write_video(path := tmp_path_factory.mktemp("video") / "clip.mp4", frames)
    return path


@pytest.fixture
def wait_until():
    def poll(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "wait_until timed out"
            time.sleep(0.01)

    return poll


@pytest.fixture
def temp_directory(tmp_path, monkeypatch):
    """The server's temporary directory."""
    (directory := tmp_path / "server-tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def start_server(predictor, temp_directory):
    """Start a real server on loopback, and get a client for it. No test may leave an upload behind."""
    with ExitStack() as stack:

        def start(access=None, predictor=predictor, redact=True, **limits):
            access = access or AccessPolicy()
            app = create_app(predictor, access, RequestLimits(**limits), redact=redact)
            url = stack.enter_context(run_server(app, access, 0))
            return stack.enter_context(httpx.Client(base_url=url.partition("?")[0], timeout=60, trust_env=False))

        yield start
    assert not list(temp_directory.glob("endolens-*"))


@pytest.fixture
def run_live_server():
    """Return a context manager that serves a live session on the frames of `connect`, and yields its URL."""

    @contextmanager
    def run_session(predictor, connect, **options):
        reader = FrameReader(CaptureSource("theatre 2", connect), stop_event := threading.Event())
        session = LiveSession(predictor, reader, **options)
        app, on_result = create_live_app(session, AccessPolicy())
        worker = threading.Thread(target=session.run, args=(on_result,))
        with run_server(app, AccessPolicy(), 0) as url, ExitStack() as stack:
            worker.start()
            stack.callback(worker.join)
            stack.callback(stop_event.set)
            yield url

    return run_session


@pytest.fixture
def open_page(page):
    """The page must not break its own content policy, which Chromium reports on the console."""
    console_messages = []
    page.on("console", lambda message: "Failed to load" in message.text or console_messages.append(message.text))
    page.set_default_timeout(60_000)

    def open_url(url):
        page.goto(str(url))
        page.wait_for_selector("body.ready")
        return page

    yield open_url
    assert not console_messages
