"""The page of `endolens live`, in Chromium."""

import threading
import time

from browser import wait_for_text

from endolens.media.buffers import RgbBuffer
from endolens.media.video.capture import CapturedFrame, SourceLostError


def test_live_page_shows_statistics_disconnection_and_reconnection(run_live_server, open_page, predictor, frames):
    is_down = threading.Event()

    def connect():
        while not is_down.wait(0.1):
            yield CapturedFrame(RgbBuffer(frames[-1]), time.monotonic())
        raise SourceLostError("the cable is out")

    with run_live_server(predictor, connect) as address:
        page = open_page(address)
        wait_for_text(page, "#findings", "#1")
        page.locator("#rate").filter(has_not_text="–").wait_for()
        (finding,) = predictor.copy_with_thresholds(0.05)(frames[-1]).findings
        assert finding.box.size != predictor(frames[-1]).findings[0].box.size
        page.fill("#threshold", "0.05")
        wait_for_text(page, "#findings", "{}×{} px".format(*finding.box.size))
        page.keyboard.press("2")
        page.wait_for_selector("#restored-label")
        is_down.set()
        wait_for_text(page, "#message", "The source dropped: the cable is out")
        assert page.inner_text("#delay") == "–" and page.inner_text("#name") == "theatre 2"
        is_down.clear()
        wait_for_text(page, "#state", "Live")
    wait_for_text(page, "#state", "Stopped")
