"""`evaluate` and `compare`, their files and their pages."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from PIL import Image

from endolens.core.errors import EndolensError, UsageError
from endolens.core.output_directory import open_output_directory
from endolens.modelfile.info import TrainingInfo
from endolens.reports.error_images import render_error_image
from endolens.reports.terminal import format_evaluation
from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation

MARKUP_NAME = "=<img src=x onerror=alert(1)>"


@pytest.fixture
def evaluate_shifted(write_dataset, make_square, tmp_path):
    """Evaluate predictions that are `shift` pixels off, into a directory of that name."""

    def evaluate_frames(name, shift, sizes=(20, 30, 40, 0), **options):
        names = ("a", "b", MARKUP_NAME, "free")
        frames = {
            frame: (make_square(size), make_square(size, 10 + shift)) for frame, size in zip(names, sizes, strict=False)
        }
        dataset, maps = write_dataset(frames, f"data/{name}/set", f"maps/{name}")
        run_evaluation(EvaluationJob([dataset], tmp_path / name, predictions=maps, **options))
        return tmp_path / name

    return evaluate_frames


def test_redaction_changes_images_but_not_scores(tmp_path, save_image, scene, run_command_in_process):
    for name, pixels in (("polyp", scene.polyp), ("photograph", skimage.data.astronaut())):
        save_image(tmp_path / f"set/images/{name}.png", pixels)
        save_image(tmp_path / f"set/masks/{name}.png", np.ones(pixels.shape[:2], bool))
    outputs = {flag: tmp_path / flag for flag in ("redact", "no-redact")}
    for flag, output in outputs.items():
        run_command_in_process("evaluate", tmp_path / "set", "--model", "lite", f"--{flag}", "-o", output)
    for name, is_equal in (("summary.json", True), ("per_image.csv", True), ("report.html", False)):
        assert (len({(output / name).read_bytes() for output in outputs.values()}) == 1) is is_equal


def test_locked_or_modified_output_is_rejected(evaluate_shifted):
    output = evaluate_shifted("scores", 0)
    with open_output_directory(output, "evaluate"), pytest.raises(UsageError, match="in use"):
        evaluate_shifted("scores", 5, overwrite=True)
    (output / "per_image.csv").write_text("edited")
    with pytest.raises(UsageError, match="modified"):
        evaluate_shifted("scores", 5, overwrite=True)
    assert (output / "per_image.csv").read_text() == "edited"


def test_incomplete_degraded_dataset_is_rejected(write_dataset, make_square, tmp_path):
    dataset, maps = write_dataset({"a": (make_square(20), make_square(20))}, "sets/fog")
    (dataset / "degradation.json").write_text(json.dumps({"format": 1, "settings": {}, "frames": {"a": {}, "b": {}}}))
    for path in (dataset, dataset.parent):
        with pytest.raises(EndolensError, match="incomplete: 1 of the 2"):
            run_evaluation(EvaluationJob([path], tmp_path / "out", predictions=maps))
    assert not (tmp_path / "out").exists()


def test_evaluate_writes_strict_json_and_preserves_it_on_error(run_command, write_dataset, make_square, tmp_path):
    write_dataset(
        {"a": (make_square(20), make_square(20, 20)), MARKUP_NAME: (make_square(0), make_square(0))},
        "one/set",
        "maps/one/set",
    )
    write_dataset({"a": (make_square(20), make_square(20))}, "two/set", "maps/two/set")
    arguments = "evaluate", "one/set", "two/set", "--predictions", "maps", "-o", "out"
    assert "protocol standard" in run_command(*arguments, cwd=tmp_path).stdout
    summary = json.loads((tmp_path / "out/summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["format_version"], summary["protocol"]) == (2, "standard")
    assert {name: scores["dice"] for name, scores in summary["datasets"].items()} == {"one/set": 0.5, "two/set": 1}
    rows = list(csv.DictReader((tmp_path / "out/per_image.csv").read_text().splitlines()))
    assert [(row["name"], row["recall"]) for row in rows] == [(f"'{MARKUP_NAME}", ""), ("a", "0.5"), ("a", "1.0")]
    assert "--overwrite" in run_command(*arguments, cwd=tmp_path, expected_status=2).stderr
    shutil.rmtree(tmp_path / "maps/two")
    assert "maps/two/set" in run_command(*arguments, "--overwrite", cwd=tmp_path, expected_status=1).stderr
    assert json.loads((tmp_path / "out/summary.json").read_text()) == summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"model": "lite", "predictions": "maps"}, "either"),
        ({"predictions": "maps", "sweep": True}, "need --model"),
        ({"model": "lite", "protocol": "prnet"}, "Did you mean 'pranet'"),
        ({"model": "lite", "protocol": "pranet", "threshold": 0.3}, "own thresholds"),
        ({"model": "lite", "truth": "boxes.json"}, "one video"),
    ],
)
def test_invalid_options_raise_usage_error(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_evaluation(EvaluationJob([tmp_path], tmp_path / "out", **options))


@pytest.mark.parametrize(("target", "noun"), [("polyp", "polyp"), ("barretts", "target")])
def test_reports_say_polyp_only_for_polyp_models(
    predictor, monkeypatch, write_dataset, make_square, tmp_path, target, noun
):
    monkeypatch.setattr(predictor, "info", predictor.info.replace(target=target, training=TrainingInfo()))
    monkeypatch.setattr(predictor, "classes", predictor.info.classes)
    monkeypatch.setattr("endolens.workflows.evaluate.load", lambda *_, **__: predictor)
    dataset, _ = write_dataset({"a": (make_square(20), make_square(20)), "b": (make_square(0), make_square(0))})
    summary = run_evaluation(EvaluationJob([dataset], tmp_path / "out", model="mine"))
    run_comparison([tmp_path / "out"], tmp_path / "compared")
    pages = [(tmp_path / name / "report.html").read_text("utf-8") for name in ("out", "compared")]
    for text in (*pages, "\n".join(format_evaluation(summary))):
        assert f"Per-{noun} sensitivity" in text and ("polyp" in text.lower()) == (noun == "polyp")


def test_evaluation_does_not_import_torch():
    code = "import sys, endolens.workflows.evaluate, endolens.workflows.compare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_compare_pairs_frames_and_writes_tables(run_command, evaluate_shifted, tmp_path):
    run_command("compare", evaluate_shifted("old", 6), evaluate_shifted("new_50%|x", 0), "-o", tmp_path / "out")
    gain = json.loads((tmp_path / "out/comparison.json").read_text())["datasets"]["set"]["differences"]["new_50%|x"]
    assert gain["dice"] == pytest.approx(np.mean([6 / 20, 6 / 30, 6 / 40]))
    assert gain["intervals"]["dice"] == pytest.approx([6 / 40, 6 / 20])
    assert (gain["better_frames"], gain["worse_frames"]) == (3, 0)
    assert r"| set | new\_50%\|x | **1.000** |" in (tmp_path / "out/table.md").read_text()
    assert r"set & new\_50\%\textbar{}x & \textbf{1.000} &" in (tmp_path / "out/table.tex").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "pranet"}, "different protocols"),
        ({"sizes": (20, 30)}, "only one"),
        ({"sizes": (20, 31, 40, 0)}, "masks of 1"),
    ],
)
def test_compare_rejects_unpaired_evaluations(evaluate_shifted, tmp_path, options, message):
    with pytest.raises(EndolensError, match=message):
        run_comparison([evaluate_shifted("old", 6), evaluate_shifted("new", 0, **options)], tmp_path / "out")


def test_compare_validates_directories(evaluate_shifted, tmp_path):
    old = evaluate_shifted("old", 6)
    with pytest.raises(UsageError, match="holds an evaluation"):
        run_comparison([old], old, overwrite=True)
    (old / "per_image.csv").write_text("".join((old / "per_image.csv").read_text().splitlines(True)[:-1]))
    with pytest.raises(EndolensError, match="rows are not those"):
        run_comparison([old], tmp_path / "out")
    (old / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(EndolensError, match="upgrade"):
        run_comparison([old], tmp_path / "out")


def test_error_images_are_cropped_and_patterned():
    frame = np.zeros((300, 600, 3), np.uint8)
    frame[:, 300:] = 150, 100, 90
    mask, truth = np.zeros((2, 300, 600), bool)
    mask[20:120, 320:420], truth[180:280, 480:580] = True, True
    image = np.asarray(Image.open(io.BytesIO(render_error_image(frame, mask, truth, redact=False))))
    false, missed = image[30:110, 30:110], image[190:270, 190:270]
    assert image.shape == (300, 300, 3)
    assert false.mean((0, 1)).argmax() == 0 and missed.mean((0, 1)).argmax() == 1
    assert false.mean(2).std() > 25 and missed.mean(2).std() > 25


def test_reports_render_in_browser(evaluate_shifted, tmp_path, page):
    old, new = evaluate_shifted("old", 6, protocol="pranet"), evaluate_shifted(MARKUP_NAME, 0, protocol="pranet")
    run_comparison([old, new], tmp_path / "out")
    page.set_viewport_size({"width": 800, "height": 900})
    for directory, image_count, plots in ((old, 3, 3), (tmp_path / "out", 0, 1)):
        page.goto((directory / "report.html").as_uri())
        assert MARKUP_NAME in page.inner_text("main") and "pranet" in page.inner_text("main")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [100] * image_count
        assert page.locator("svg[role=img]").count() == plots
        assert page.evaluate("document.documentElement.scrollWidth") <= 800
