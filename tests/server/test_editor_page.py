"""The outline editor in Chromium, by mouse and by touch. Each result is read from the downloaded mask."""

import cv2
import numpy as np
from browser import (
    download_mask,
    drag_mouse,
    press_keys,
    to_screen_point,
    upload_file,
    wait_for_paint,
    wait_for_text,
    wait_until_saved,
)

TRIANGLE = (250, 60), (350, 60), (300, 140)
LIST_SMALL_TARGETS = """() => [...document.querySelectorAll("button, select, textarea, input")]
    .filter((control) => control.checkVisibility() && Math.min(control.offsetWidth, control.offsetHeight) < 44)
    .map((control) => control.outerHTML)"""


def compute_dice(a, b):
    return 2 * np.count_nonzero(np.logical_and(a, b)) / (np.count_nonzero(a) + np.count_nonzero(b))


def test_each_tool_edits_the_mask_and_can_be_undone(start_server, open_page, predictor, still):
    page = open_page(start_server().base_url)
    upload_file(page, still)
    predicted, result = download_mask(page), predictor(still)
    field, box = result.field, result.findings[0].box
    x, y = (box.x0 + box.x1) // 2, (box.y0 + box.y1) // 2

    press_keys(page, "b")
    drag_mouse(page, field, (x, y), (box.x0 - 40, y))
    press_keys(page, "e", "+")
    drag_mouse(page, field, (x + 20, y), zoom=1.5)
    edited = download_mask(page)
    assert (predicted[y, box.x0 - 40], edited[y, box.x0 - 40], predicted[y, x + 20], edited[y, x + 20]) == (
        0,
        255,
        255,
        0,
    )
    assert page.locator("#tracks li").count() == 1

    press_keys(page, "0", "g")
    for vertex in (*TRIANGLE[:2], (300, 100), (200, 100)):
        drag_mouse(page, field, vertex)
    press_keys(page, "Backspace")
    drag_mouse(page, field, (300, 100), TRIANGLE[2])
    press_keys(page, "Enter")
    expected = cv2.fillPoly(np.zeros_like(edited), [np.int32(TRIANGLE)], (1,))
    assert compute_dice(download_mask(page) > edited, expected) > 0.97 and page.locator("#tracks li").count() == 2

    press_keys(page, *["Control+z"] * 3)
    assert np.array_equal(download_mask(page), predicted) and page.is_disabled("#undo")
    press_keys(page, *["Control+Shift+z"] * 2)
    assert np.array_equal(download_mask(page), edited)

    press_keys(page, "v")
    drag_mouse(page, field, (x, y - 20))
    press_keys(page, "Delete", "r")
    assert not download_mask(page).any()
    drag_mouse(page, field, box[2:], box[:2])
    assert compute_dice(download_mask(page), predicted) > 0.85


def test_proposals_are_stored_only_when_accepted(start_server, open_page, video):
    client = start_server()
    page = open_page(client.base_url)
    upload_file(page, video)

    def list_outlined_frames():
        return client.get("/api/workspace/sources/1").json()["outlined_frames"]

    page.fill("#seek", "0.13")
    wait_for_text(page, "#clock", "frame 3")
    with page.expect_response("**/propagate?*") as propagation:
        page.keyboard.press("y")
    wait_for_text(page, "#proposals", "7 proposals in frames 0 to 7")
    page.keyboard.press("ArrowRight")
    page.click("#skip-proposal")
    assert list_outlined_frames() == []
    page.keyboard.press("ArrowRight")
    wait_for_text(page, "#clock", "frame 5")
    press_keys(page, "Enter")
    (proposal,) = next(entry["regions"] for entry in propagation.value.json()["frames"] if entry["frame"] == 5)
    assert client.get("/api/workspace/sources/1/frames/5").json()["regions"][0]["counts"] == proposal["counts"]
    press_keys(page, "Shift+Y")
    assert list_outlined_frames() == [0, 1, 2, 5, 6, 7]
    press_keys(page, "Control+z")
    assert list_outlined_frames() == [5]


def test_tablet_layout_pinch_and_touch_drawing(start_server, open_page, predictor, frames, video):
    page = open_page(start_server().base_url)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 5})
    upload_file(page, video)
    for width, height in ((1366, 1024), (1180, 820), (1024, 768), (768, 1024)):
        page.set_viewport_size({"width": width, "height": height})
        wait_for_paint(page)
        for part in ("#viewport", "#timeline", "#redo", "#confirm", "#accept-frame", "#export", "#zoom-in", "footer"):
            box = page.locator(part).bounding_box()
            assert 0 <= box["x"] <= width + 1 - box["width"] and 0 <= box["y"] <= height + 1 - box["height"], part
        assert page.locator("#viewport").bounding_box()["width"] > 0.45 * width
        assert page.evaluate(LIST_SMALL_TARGETS) == []

    def drag_fingers(*paths, zoom=1):
        for event_type, points in zip(("touchStart", "touchMove"), zip(*paths, strict=True), strict=True):
            screen_points = [to_screen_point(page, field, point, zoom) for point in points]
            touches = [{"id": index, "x": x, "y": y} for index, (x, y) in enumerate(screen_points)]
            devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})
        devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        wait_until_saved(page)

    predicted, field = download_mask(page), predictor(frames[0]).field
    x, y = np.add(field[:2], field[2:]) / 2
    page.click("#tools [value=brush]")
    drag_fingers([(x - 50, y), (x - 100, y)], [(x + 50, y), (x + 100, y)])
    wait_for_text(page, "#zoom-reset", "200%")
    assert np.array_equal(download_mask(page), predicted)
    drag_fingers([(290, 150), (350, 150)], zoom=2)
    rows, columns = np.nonzero(download_mask(page) > predicted)
    assert abs(columns.mean() - 320) < 2 and abs(rows.mean() - 150) < 2
