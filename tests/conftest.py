import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest

import endolens
from endolens.cli.app import app
from endolens.core.extras import has_extra
from endolens.synthetic.clip import render_synthetic_frames

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
TESTS_DIRECTORY = Path(__file__).parent
HAS_EXTRAS = has_extra("train")
EXTRAS_PATHS = [
    *("degradation", "export", "models", "training"),
    *("predict/test_cluster.py", "predict/test_decisions.py", "predict/test_report.py", "inference/test_cuda.py"),
    *("live/test_interruptions.py", "project/test_damaged_files.py", "project/test_docs.py"),
]
"""Tests that import torch, Ray or Playwright as they are collected. Mark single tests with `pytest.mark.extras`."""
REALTIME_PATHS = ["live", "server", "predict/test_cluster.py", "inference/test_batching.py"]
collect_ignore = [] if HAS_EXTRAS else EXTRAS_PATHS


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if "page" in item.fixturenames or any(
            item.path.is_relative_to(TESTS_DIRECTORY / path) for path in EXTRAS_PATHS
        ):
            item.add_marker("extras")
        if any(item.path.is_relative_to(TESTS_DIRECTORY / path) for path in REALTIME_PATHS):
            item.add_marker("realtime")
        if not HAS_EXTRAS and item.get_closest_marker("extras"):
            item.add_marker(pytest.mark.skip(reason="needs the [dev] extra"))


@pytest.fixture(scope="session")
def real_data_directory():
    """Real public endoscopy data, which may not be committed."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def run_command():
    """Run `endolens ARGUMENTS` in its own process, and check its exit status."""

    def run_subprocess(*arguments, expected_status=0, **options):
        command_line = [sys.executable, "-m", "endolens", *map(str, arguments)]
        process = subprocess.run(command_line, capture_output=True, text=True, **options)
        assert process.returncode == expected_status, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_subprocess


@pytest.fixture
def run_command_in_process():
    """Run `endolens ARGUMENTS` in this process, which saves seconds of imports. Exceptions propagate."""

    def run_app(*arguments):
        assert not app(list(map(str, arguments)), standalone_mode=False), arguments

    with ExitStack() as stack:  # commands set the thread counts
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        if HAS_EXTRAS:
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield run_app


@pytest.fixture(scope="session")
def predictor():
    return endolens.load()


@pytest.fixture(scope="session")
def scene():
    """Synthetic frames with a margin and a text panel: one with no polyp, and one with a polyp in clear view."""
    empty, polyp = render_synthetic_frames(indices=[5, 145])
    return SimpleNamespace(empty=empty.pixels, polyp=polyp.pixels, mask=polyp.mask)


@pytest.fixture
def page():
    """A page in headless Chromium. The test fails on a script error, a dialog, or a request that leaves the machine."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    local_prefixes, errors = ("file:", "data:", "blob:", "http://127.0.0.1"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(local_prefixes) or errors.append(request.url))
        yield page
    assert not errors
