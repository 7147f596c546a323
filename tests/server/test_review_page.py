"""The review page in Chromium: files, views, tracks and readers."""

import base64
import io
import zipfile

import numpy as np
from browser import (
    click_download,
    download_mask,
    open_second_tab,
    press_keys,
    read_canvas,
    set_reader,
    upload_file,
    wait_for_text,
)
from clips import write_video
from PIL import Image

from endolens.media.images import write_image
from endolens.server.access_control import AccessPolicy
from endolens.synthetic.clip import render_synthetic_frames

MARKUP = "<img src=x onerror=alert(1)>'); DROP TABLE sources;--"


def get_source(client, **parameters):
    return client.get("/api/workspace/sources/1", params=parameters).json()


def test_wipe_threshold_and_downloads(start_server, open_page, predictor, tmp_path):
    (foggy_frame,) = render_synthetic_frames(indices=[95])  # restoration leaves a clean frame unchanged
    write_image(path := tmp_path / "fog.png", foggy_frame.pixels)
    page = open_page(start_server().base_url)
    assert "deleted when the server stops" in page.inner_text("#temporary")
    upload_file(page, path)
    original = read_canvas(page)
    page.keyboard.press("3")
    page.wait_for_selector("#restored-label")
    restored = read_canvas(page)
    page.keyboard.press("2")
    box = page.locator("#viewport").bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 100)
    page.mouse.up()
    wiped, split = read_canvas(page), round(0.7 * box["width"])
    for window, shown, other in (
        (np.s_[:, : split - 3], original, restored),
        (np.s_[:, split + 3 :], restored, original),
    ):
        assert np.abs(wiped - shown)[window].mean() < np.abs(wiped - other)[window].mean() / 4

    default_mask = download_mask(page)
    with page.expect_response("**/frames/0?*threshold=0.85*"):
        page.fill("#threshold", "0.85")
    mask, expected = download_mask(page), predictor.copy_with_thresholds(0.85)(path).mask
    assert mask.sum() < default_mask.sum() and np.count_nonzero(mask != 255 * expected) < 0.01 * expected.sum()
    press_keys(page, "c")
    with zipfile.ZipFile(click_download(page, "#export").path()) as archive:
        assert np.array_equal(Image.open(io.BytesIO(archive.read("masks/fog.png"))), mask)


def test_video_is_reviewed_by_keyboard(start_server, open_page, video):
    client = start_server()
    page = open_page(client.base_url)
    upload_file(page, video)
    page.click("#timeline", position={"x": 0.3 * page.locator("#timeline").bounding_box()["width"], "y": 20})
    wait_for_text(page, "#clock", "frame 2")
    press_keys(page, "i", "ArrowRight", "ArrowRight")
    wait_for_text(page, "#clock", "frame 4")
    page.click("#tracks .card")
    page.keyboard.press("Shift+ArrowLeft")
    wait_for_text(page, "#clock", "frame 0")
    page.keyboard.press("Space")
    wait_for_text(page, "#clock", "frame 7")
    press_keys(page, "Shift+W", "ArrowLeft", "ArrowLeft")
    wait_for_text(page, "#clock", "frame 5")
    press_keys(page, "s")
    assert page.inner_text("#track-title") == "Finding #2"
    press_keys(page, "x")
    assert page.inner_text("#track-title") == "Finding #1"
    page.keyboard.press("t")
    page.keyboard.type(MARKUP)
    press_keys(page, "Enter", "c")
    source = get_source(client)
    assert [(track["decision"], track["note"]) for track in source["tracks"]] == [
        ("confirmed", MARKUP),
        ("rejected", ""),
    ]
    assert source["marks"] == {"cecum": 0.08, "withdrawal_start": None, "withdrawal_end": 0.28}
    assert MARKUP in page.text_content("#tracks") and "Reviewed" in page.inner_text("#files")

    press_keys(page, "j", "n")
    assert [track["end_frame"] for track in get_source(client)["tracks"]] == [7]
    press_keys(page, "Control+z", "Shift+ArrowLeft")
    wait_for_text(page, "#clock", "frame 0")
    press_keys(page, "Shift+F", "ArrowRight")
    wait_for_text(page, "#clock", "frame 1")
    press_keys(page, "Shift+F", "l")
    source = get_source(client)
    assert [(stretch["start_frame"], stretch["end_frame"]) for stretch in source["target_free"]] == [(0, 1)]
    assert sorted(track["is_added"] for track in source["tracks"]) == [False, False, True]

    page.reload()
    wait_for_text(page, "#clock", "frame 1")
    assert page.locator("#tracks li").count() == 3
    page.click("#history-tab")
    wait_for_text(page, "#history li", "reader")


def test_failed_uploads_and_removed_files_can_be_recovered(start_server, open_page, still):
    access = AccessPolicy.from_options("127.0.0.1", "a-token-for-tests")
    page = open_page(f"{start_server(access, upload_mb=1).base_url}?token={access.token}")
    names = ["<img src=x onerror=alert(1)>.png", f"{'long-' * 20}0001.png"]
    drop = """([names, png]) => {
        const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(png), (c) => c.charCodeAt());
        const files = [[names[0], "text"], ["huge.png", new Uint8Array(2e6)], [".DS_Store", ""], [names[1], bytes]];
        for (const [name, content] of files) dataTransfer.items.add(new File([content], name));
        dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.route("**/sources?*", lambda route: route.abort())
    page.evaluate(drop, [names, base64.b64encode(still.read_bytes()).decode()])
    wait_for_text(page, "#files li:nth-child(3)", "cannot be reached")
    assert "limit of 1 MB" in page.inner_text("#files li:nth-child(2)") and page.locator("#files li").count() == 3
    page.unroute("**/sources?*")
    page.get_by_label(f"Retry {names[0]}").click()
    wait_for_text(page, "#source-problem", "not an image")
    assert page.text_content("#name") == names[0]
    page.get_by_label(f"Retry {names[1]}").click()
    wait_for_text(page, "#files [aria-current]", "0 of 1 decided")
    row = page.locator("#files [aria-current]")
    suffix_box, row_box = row.locator(".name > :last-child").bounding_box(), row.bounding_box()
    assert suffix_box["x"] + suffix_box["width"] <= row_box["x"] + row_box["width"]

    press_keys(page, "c")
    row.hover()
    page.get_by_label(f"Remove {names[1]}").click()
    wait_for_text(page, "#toast", "Removed")
    assert "0001.png" not in page.inner_text("#files")
    page.click("#toast-action")
    wait_for_text(page, "#files", "Reviewed")


def test_truncated_video_is_marked_and_decisions_are_imported(start_server, open_page, frames, tmp_path):
    data = write_video(path := tmp_path / "cut.mkv", frames * 5, options={"g": "1"}).read_bytes()
    path.write_bytes(data[: len(data) // 4])
    page = open_page(start_server().base_url)
    upload_file(page, path)
    wait_for_text(page, "#files", "Partly read")
    banner, image = (page.locator(part).bounding_box() for part in ("#source-problem", "#viewport"))
    assert banner["y"] + banner["height"] <= image["y"]
    (decisions := tmp_path / "decisions.csv").write_text(
        "source,track,decision\ncut.mkv,1,rejected\nb.mp4,1,rejected\n"
    )
    page.set_input_files("#decisions-picker", decisions)
    wait_for_text(page, "#toast", "1 decision imported")
    assert "b.mp4" in page.inner_text("#toast") and page.is_visible("#tracks [aria-label=Rejected]")


def test_blind_readers_agreement_and_adjudication(start_server, open_page, still):
    client = start_server()
    page = open_page(client.base_url)
    set_reader(page, MARKUP, is_blind=True)
    upload_file(page, still)
    other_tab = open_second_tab(page)
    set_reader(other_tab, "reader-b")
    press_keys(page, "c")
    other_tab.reload()
    wait_for_text(other_tab, "#tracks-summary", "1 of 1 to decide")
    press_keys(other_tab, "x")
    page.click("#agreement-tab")
    wait_for_text(page, "#agreement-summary", "hidden in blind mode")

    set_reader(page, MARKUP, is_blind=False)
    wait_for_text(page, "#pairs", MARKUP)
    page.click("#differences .card:has-text('Finding #1')")
    page.wait_for_selector("#tracks [aria-label=Disputed]")
    page.click("#settle button:has-text('reader-b: rejected')")
    wait_for_text(page, "#differences", "settled")
    decisions = [get_source(client, view=view)["tracks"][0]["decision"] for view in (MARKUP, "reader-b", "consensus")]
    assert decisions == ["confirmed", "rejected", "rejected"]


def test_queue_opens_the_least_certain_frames_in_order(start_server, open_page, still, video):
    client = start_server()
    page = open_page(client.base_url)
    upload_file(page, video)
    upload_file(page, still)
    first, second, *_ = client.get("/api/workspace/queue").json()["frames"]
    page.keyboard.press("q")
    for entry in (first, second):
        page.wait_for_selector("#queue [aria-current]")
        wait_for_text(page, "#name", entry["name"])
        wait_for_text(page, "#clock", "px" if entry["time_s"] is None else f"frame {entry['frame']}")
        press_keys(page, "Enter")
    for entry in (first, second):
        assert client.get(f"/api/workspace/sources/{entry['source_id']}/frames/{entry['frame']}").json()["is_reviewed"]
