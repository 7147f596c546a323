"""The report, in a real browser."""

import base64
import io

import pytest
from clips import read_csv, write_video
from PIL import Image
from playwright.sync_api import expect

from endolens.media.images import write_image
from endolens.reports.predictions import write_report
from endolens.results.records import TRACK_COLUMNS, FindingRecord, InputResult, make_thumbnail
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

MARKUP_NAME = "=<img src=x onerror=alert(1)>&#%"


def test_stills_failures_and_names_with_markup(page, predictor, tmp_path, scene):
    write_image(tmp_path / "in/0 clear.png", scene.empty)
    write_image(tmp_path / f"in/{MARKUP_NAME}.png", scene.polyp)
    (tmp_path / "in/<b>bad.png").touch()
    page.goto(run_batch(predictor, [tmp_path / "in"], tmp_path / "out", BatchSettings()).report.as_uri())
    assert page.locator("#stills h3").all_inner_texts() == [f"{MARKUP_NAME}.png", "0 clear.png"]
    assert page.locator(".failures td").all_inner_texts() == ["<b>bad.png", "the file is empty"]
    first = page.locator("#stills article").first
    assert first.locator("figcaption").all_inner_texts() == ["Original", "Overlay", "Restored (estimate)"]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(first.locator("img").first.get_attribute("src").split(",")[1])))
    width, height = predictor(scene.polyp).field.size
    assert thumbnail.width / thumbnail.height == pytest.approx(width / height, abs=0.01)
    page.goto(first.get_by_role("link", name="Mask").evaluate("link => link.href"))
    assert page.evaluate("document.images[0].naturalWidth") == scene.polyp.shape[1]


def test_procedure_plays_and_decisions_are_exported(page, predictor, tmp_path, scene):
    clip = write_video(
        tmp_path / f"{MARKUP_NAME}.mp4", [scene.empty] * 5 + [scene.polyp] * 6 + [scene.empty // 12] * 14
    )
    page.goto(run_batch(predictor, [clip], tmp_path / "out", BatchSettings()).report.as_uri())
    page.wait_for_function("document.querySelector('video').readyState >= 2")
    assert page.locator("#timeline .poor").get_attribute("title") == "Poor view: darkness"
    page.locator("#timeline .found").click()
    assert page.evaluate("document.querySelector('video').currentTime") == pytest.approx(0.3, abs=0.02)
    page.get_by_role("button", name="Reject").click()
    page.reload()
    expect(page.get_by_role("button", name="Reject")).to_have_attribute("aria-pressed", "true")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export decisions").click()
    (row,) = read_csv(download.value.path())
    assert (row["source"], row["track"], row["decision"]) == (f"'{MARKUP_NAME}.mp4", "1", "rejected")


def test_ten_thousand_inputs_stay_small_and_searchable(page, predictor, tmp_path, scene):
    result = predictor(scene.polyp)
    thumbnail = make_thumbnail(result, result.findings)
    findings = (FindingRecord(0, None, None, 0.9 + index / 1e5, 1, 1, 2, 2, 0.1, "polyp") for index in range(10_000))
    results = (
        InputResult(source=f"{index}.png", kind="still", thumbnail=thumbnail, findings=[finding])
        for index, finding in enumerate(findings)
    )
    write_report(tmp_path / "report.html", results, predictor, BatchSettings().model_dump())
    assert (tmp_path / "report.html").stat().st_size < 25e6
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#stills h3").first.inner_text() == "9999.png"
    assert page.locator("#stills img").count() == 75
    page.get_by_label("Find an image").fill("1234.")
    assert page.locator("#stills h3").all_inner_texts() == ["1234.png"]


def test_procedure_table_and_timeline_show_the_estimates(page, predictor, tmp_path):
    times = {"duration_s": 100, "in_body_s": 90, "usable_s": 75}
    track = dict.fromkeys(TRACK_COLUMNS[1:-1], 1) | {"class_name": "polyp", "intervals": [(50, 55), (70, 72)]}
    video = {"kind": "video", "duration_s": 100, "viewport": dict.fromkeys(("x", "y", "width", "height", "aspect"), 1)}
    results = [
        InputResult(
            source="a.mp4",
            procedure=times | {"cecum_s": 40, "withdrawal_s": 60},
            poor_stretches=[(0, 10, "out-of-body"), (20, 35, "blur")],
            tracks=[track],
            files={"clips": "clips/a#"},
            **video,
        ),
        InputResult(source="b.mp4", procedure=times, **video),
    ]
    write_report(tmp_path / "report.html", results, predictor, BatchSettings().model_dump())
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("h2").first.inner_text() == "Procedures"
    assert [row.locator("td").all_inner_texts()[:7] for row in page.locator("#videos tr").all()] == [
        ["a.mp4", "1:40.0", "1:30.0", "1:15.0", "0:40.0", "1:00.0", "1"],
        ["b.mp4", "1:40.0", "1:30.0", "1:15.0", "", "", "0"],
    ]
    intervals = page.locator("#timeline i[title]").evaluate_all("nodes => nodes.map(n => `${n.title} ${n.style.left}`)")
    assert intervals == [
        *("Withdrawal (estimate) 40%", "Out-of-body 0%", "Poor view: blur 20%", "Finding 1 50%", "Finding 1 70%")
    ]
    assert page.get_by_role("link", name="Clip").get_attribute("href") == "clips/a%23/1.mp4"
    page.get_by_role("button", name="b.mp4").click()
    assert page.locator("#timeline i[title]").count() == 0
