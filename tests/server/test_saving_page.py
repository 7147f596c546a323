"""No acknowledged edit is lost, and a failed save is visible: after SIGKILL, on a full disk, and with two tabs."""

import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from browser import (
    open_second_tab,
    press_keys,
    set_reader,
    upload_file,
    wait_for_text,
    wait_until_saved,
)


@pytest.fixture
def start_process(video, tmp_path):
    """Return a function that runs `endolens serve` on one workspace, and returns the process and its URL."""
    with ExitStack() as stack:

        def start(port=0, inputs=()):
            arguments = ["serve", str(video), "--workspace", str(tmp_path / "study"), "--port", str(port)]
            process = subprocess.Popen(
                [sys.executable, "-m", "endolens", *arguments, *inputs], stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process, process.stdout.readline().split()[1]

        yield start


def list_tracks(url):
    tracks = httpx.get(f"{url}api/workspace/sources/1", trust_env=False).json()["tracks"]
    return [(track["decision"], track["note"]) for track in tracks]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_edits_survive_sigkill_and_a_full_disk(start_process, open_page):
    import resource

    process, url = start_process()
    page = open_page(url)
    set_reader(page, "reader")
    assert page.is_hidden("#temporary")
    page.click("#tracks .card")
    page.wait_for_selector("#confirm:enabled")
    press_keys(page, "c")

    def kill_before_response(route):
        route.fetch()
        process.kill()
        process.wait()
        route.abort()

    page.route("**/edits?*", kill_before_response, times=1)
    page.keyboard.press("l")
    wait_for_text(page, "#save-error", "1 edit not saved: The server cannot be reached")
    page.click("#tracks .card")
    page.fill("#note", "typed while the server was down")
    wait_for_text(page, "#save-error", "2 edits not saved")
    assert page.inner_text("#save-state") == "Not saved"
    process, _ = start_process(urlsplit(url).port)
    wait_until_saved(page)
    expected = [("confirmed", ""), ("confirmed", "typed while the server was down")]  # the lesion is added once
    assert sorted(list_tracks(url)) == expected

    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # every write to a file fails
    page.click("#reject")
    wait_for_text(page, "#save-error", "disk")
    assert sorted(list_tracks(url)) == expected and page.locator("#tracks [aria-label=Rejected]").count() == 0
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    page.dispatch_event("#retry-save", "click")  # the automatic retry may already have hidden the button
    page.wait_for_selector("#tracks [aria-label=Rejected]")
    wait_until_saved(page)


def test_stale_tab_does_not_overwrite_unless_told_to(start_server, open_page, still):
    url = str(start_server().base_url)
    page = open_page(url)
    upload_file(page, still)
    page.route("**/api/workspace?*", lambda route: route.abort())  # polling would show the other tab's edit in time
    other_tab = open_second_tab(page)
    other_tab.fill("#note", "second tab")
    wait_until_saved(other_tab)

    page.fill("#note", "first tab")
    wait_for_text(page, "#retry-save", "Save mine anyway")
    assert list_tracks(url) == [(None, "second tab")] and page.input_value("#note") == "first tab"
    page.unroute("**/api/workspace?*")
    page.click("#retry-save")
    wait_until_saved(page)
    assert list_tracks(url) == [(None, "first tab")]


def test_edit_is_refused_by_another_study(start_server, open_page, still):
    client, other_client = start_server(), start_server()
    other_client.post("/api/workspace/sources", files={"file": (still.name, still.read_bytes())})
    page = open_page(client.base_url)
    upload_file(page, still)

    def forward_to_other_server(route):
        path = route.request.url.removeprefix(str(client.base_url))
        response = other_client.post(path, content=route.request.post_data)
        route.fulfill(status=response.status_code, body=response.content)

    page.route("**/edits?*", forward_to_other_server)
    page.keyboard.press("c")
    wait_for_text(page, "#save-error", "another study")
    page.click("#discard-edit")
    wait_until_saved(page)
    assert other_client.get("/api/workspace/history").json()["changes"] == []


def test_name_dialog_suggests_the_reader_of_imported_decisions(start_process, open_page, wait_until, video, tmp_path):
    (path := tmp_path / "decisions.csv").write_text(f"source,track,decision\n{video.name},1,rejected\n")
    _, url = start_process(inputs=[path])
    wait_until(lambda: list_tracks(url) == [("rejected", "")])
    page = open_page(url)
    assert page.is_visible("#reader-dialog") and page.input_value("#reader-name") == "reader"
