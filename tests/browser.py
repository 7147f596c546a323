"""Driving the pages in Chromium as a user does."""

import base64
import io

import numpy as np
from PIL import Image


def wait_for_text(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def wait_until_saved(page):
    page.wait_for_selector("#save-state[data-state=saved]")


def press_keys(page, *keys):
    """Press each key, and wait until its edit is acknowledged."""
    for key in keys:
        page.keyboard.press(key)
        wait_until_saved(page)


def set_reader(page, name, *, is_blind=None):
    if not page.is_visible("#reader-dialog"):
        page.click("#show-reader")
    page.fill("#reader-name", name)
    if is_blind is not None:
        page.set_checked("#blind", is_blind)
    page.press("#reader-name", "Enter")
    page.wait_for_selector("#reader-dialog", state="hidden")


def open_second_tab(page):
    """The `page` fixture's context allows one page, so this tab has its own storage."""
    tab = page.context.browser.new_page()
    tab.set_default_timeout(60_000)
    tab.goto(page.url)
    tab.wait_for_selector("body.ready")
    return tab


def upload_file(page, path):
    """Upload a file that has findings, and wait until it can be edited."""
    page.set_input_files("#picker", path)
    wait_for_text(page, "#name", path.name)
    page.wait_for_selector("#accept-frame:enabled")
    page.wait_for_selector("#tracks li")


def click_download(page, button):
    with page.expect_download() as started:
        page.click(button)
    return started.value


def download_mask(page):
    wait_until_saved(page)
    return np.asarray(Image.open(click_download(page, "#mask").path()))


def wait_for_paint(page):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def read_canvas(page):
    """Return the (H, W, 4) pixels of the stage's image layer."""
    wait_for_paint(page)
    url = page.locator("#canvas canvas").first.evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), int)


def to_screen_point(page, field, point, zoom=1):
    """Return the page coordinates of an image's `point`, with the Box `field` centred at `zoom`."""
    wait_for_paint(page)
    box = page.locator("#viewport").bounding_box()
    origin, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    field_center = np.add(field[:2], field[2:]) / 2
    return (origin + size / 2 + zoom * min(size / field.size) * (point - field_center)).tolist()


def drag_mouse(page, field, *points, zoom=1):
    """Drag through the image's `points`. One point is a click."""
    first, *others = (to_screen_point(page, field, point, zoom) for point in points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in others:
        page.mouse.move(*point, steps=3)
    page.mouse.up()
