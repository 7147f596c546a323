"""Take the manual's screenshot of the review page, on the synthetic inputs of a demo run. Needs Chromium on PATH.

endolens demo && python scripts/review_screenshot.py endolens-demo docs/images/review.jpg
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

TIMEOUT_MS = 300_000


def review_demo(page: Page) -> None:
    """Review a still, and leave the video on a frame with a proposed outline."""
    page.fill("#reader-name", "reader-a")
    page.press("#reader-name", "Enter")
    for name, keys in (("clear.png", ["c"]), (".mp4", ["c", "y"])):
        page.click(f"#files .card:has-text('{name}'):has-text('decided')")
        page.wait_for_selector(f"#name:has-text('{name}')")
        for key in keys:
            page.keyboard.press(key)
            page.wait_for_selector("#save-state[data-state=saved]")
    page.wait_for_selector("#proposals")
    page.keyboard.press("ArrowRight")
    page.wait_for_selector("#skip-proposal:enabled")
    page.mouse.move(0, 0)


def take_screenshot(demo_directory: Path, output_path: Path) -> None:
    """Serve the demo's inputs in a new workspace, and write the page to `output_path` as a JPEG."""
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        arguments = ["serve", str(demo_directory / "input"), "--workspace", f"{directory}/demo-study", "--port", "0"]
        with subprocess.Popen(
            [sys.executable, "-m", "endolens", *arguments], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1360, "height": 800})
                page.set_default_timeout(TIMEOUT_MS)
                assert server.stdout
                page.goto(server.stdout.readline().split()[1])
                review_demo(page)
                page.screenshot(path=output_path, type="jpeg", quality=80)
            finally:
                server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the directory that `endolens demo` wrote")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    take_screenshot(options.demo, options.output)
