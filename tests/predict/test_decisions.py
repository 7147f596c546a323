"""Decisions made in a report survive rewriting it and using several tabs."""

import pytest
from clips import read_csv, write_video
from playwright.sync_api import expect

from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings


@pytest.fixture
def tab(page):
    """A page in a context that can open more of them."""
    return page.context.browser.new_context().new_page()


@pytest.fixture
def add_videos(predictor, tmp_path, scene):
    def run_predict(*names, frame_count=5):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            write_video(tmp_path / name, [scene.polyp] * frame_count)
        inputs = sorted(tmp_path.glob("day*"))
        return run_batch(predictor, inputs, tmp_path / "out", BatchSettings(save=()), resume=True).report.as_uri()

    return run_predict


def make_decision(tab, source, button):
    tab.get_by_role("button", name=source).click()
    tab.get_by_role("button", name=button).click()


def export_decisions(tab):
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export decisions").click()
    return {row["source"]: row["decision"] for row in read_csv(download.value.path())}


def test_decisions_survive_resume_unless_the_track_changed(tab, add_videos):
    tab.goto(add_videos("day1/a.mp4", "day1/b.mp4"))
    make_decision(tab, "a.mp4", "Confirm")
    make_decision(tab, "b.mp4", "Reject")
    tab.goto(add_videos("day1/c.mp4"))
    assert export_decisions(tab) == {"a.mp4": "confirmed", "b.mp4": "rejected", "c.mp4": ""}
    add_videos("day2/a.mp4")  # renames every source
    tab.goto(add_videos("day1/b.mp4", frame_count=6))
    assert export_decisions(tab) == {"day1/a.mp4": "confirmed", "day1/b.mp4": "", "day1/c.mp4": "", "day2/a.mp4": ""}


def test_two_tabs_keep_and_show_each_others_decisions(tab, add_videos):
    url, other_tab = add_videos("day1/a.mp4", "day1/b.mp4"), tab.context.new_page()
    tab.goto(url)
    other_tab.goto(url)
    make_decision(tab, "a.mp4", "Confirm")
    expect(other_tab.get_by_role("button", name="Confirm")).to_have_attribute("aria-pressed", "true")
    make_decision(other_tab, "b.mp4", "Reject")
    tab.reload()
    assert export_decisions(tab) == export_decisions(other_tab) == {"a.mp4": "confirmed", "b.mp4": "rejected"}
