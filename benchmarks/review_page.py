"""The time until Chromium shows a large workspace, and a frame after a seek: review_page.py DIR.

DIR is that of workspace.py, which creates it if needed. Chromium must be on PATH.
"""

import random
import shutil
import statistics
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from workspace import FRAME_COUNT, FRAME_RATE, SEEK_COUNT, create_large_workspace

import endolens
from endolens.core.parallel import configure_process_threads
from endolens.server import AccessPolicy, create_app, run_server
from endolens.workflows.review import open_study

MEASURE_SEEK_S = """async (timeS) => {
    const seek = document.getElementById("seek"), start = performance.now();
    seek.value = timeS;
    seek.dispatchEvent(new Event("input"));
    const previousText = seek.ariaValueText;
    while (seek.ariaValueText === previousText) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return (performance.now() - start) / 1000;
}"""


def main(directory: Path) -> None:
    study_directory, predictor, access = create_large_workspace(directory), endolens.load(), AccessPolicy()
    configure_process_threads()
    with (
        open_study(predictor, study_directory) as study,
        run_server(create_app(predictor, access, study=study), access, 0) as url,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script("localStorage.setItem('endolens-reader', 'reader')")
        page.route("**/thumbnail?*", lambda route: route.abort())  # an analysis stores them, but the generator does not
        start = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("body.ready #viewport")
        print(f"Open, to the first frame: {time.perf_counter() - start:.2f} s")
        frame_indices = random.Random(0).sample(range(FRAME_COUNT), SEEK_COUNT)
        times_s = [page.evaluate(MEASURE_SEEK_S, index / FRAME_RATE) for index in frame_indices]
        print(f"Seek: median {statistics.median(times_s):.2f} s, max {max(times_s):.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
