"""Output directories from before checksums were recorded resume and overwrite without losing an edit."""

import json
import shutil

import pytest
from clips import read_csv

from endolens.core.errors import UsageError
from endolens.core.output_directory import BACKUP_DIRECTORY
from endolens.workflows.predict.journal import JOURNAL_FILENAME

PREDICT_OPTIONS = ("--model", "model.onnx", "--save", "masks,overlays,restored,coco", "--min-confidence", 0.6)


@pytest.fixture
def predict(stored, run_command_in_process):
    return lambda *options: run_command_in_process("predict", "inputs", "-o", "batch", *PREDICT_OPTIONS, *options)


def read_backup(directory, name):
    (path,) = (directory / BACKUP_DIRECTORY).glob(f"*/{name}")
    return path.read_bytes()


def test_batch_resumes_with_one_more_input(stored, predict, capsys):
    expected_rows = read_csv(stored / "batch/findings.csv")
    with pytest.raises(UsageError, match="needs --no-redact"):
        predict("--resume")
    shutil.copy("discs/images/patient1_3.png", "inputs/d.png")
    predict("--resume", "--no-redact")
    assert "3 inputs already done" in capsys.readouterr().out
    *rows, new_row = read_csv(stored / "batch/findings.csv")
    assert new_row["source"] == "d.png"
    assert all(expected.items() <= row.items() for expected, row in zip(expected_rows, rows, strict=True))
    assert len(json.loads((stored / "batch/coco.json").read_text())["images"]) == 4
    predict("--resume", "--no-redact")
    assert "4 inputs already done" in capsys.readouterr().out


def test_copy_of_an_interrupted_resume_resumes(stored, predict):
    """Its tables are older than its journal, and its modification times are lost."""
    plan, record, *_ = (stored / "batch" / JOURNAL_FILENAME).read_text().splitlines(keepends=True)
    with (stored / "batch" / JOURNAL_FILENAME).open("a") as file:
        file.write(plan + record.replace("a.png", "d.png"))
    shutil.copy2("inputs/a.png", "inputs/d.png")
    for path in (stored / "batch").rglob("*.*"):
        path.touch()
    predict("--resume", "--no-redact")
    assert read_csv(stored / "batch/findings.csv")[-1]["source"] == "d.png"


@pytest.mark.parametrize("option", ["--resume", "--overwrite"])
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("coco.json", "[[", "[[1,2,"), ("findings.csv", "57,11", "57,12"), ("tracks.csv", "0.9995", "0.9995,adenoma")],
)
def test_edited_table_stops_the_batch(stored, predict, option, name, old, new):
    path = stored / "batch" / name
    path.write_text(edited := path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=f"{name} was modified"):
        predict(option, "--no-redact")
    assert path.read_text() == edited


@pytest.mark.parametrize("has_journal", [True, False])
def test_overwrite_backs_up_a_mask_that_may_be_edited(stored, predict, has_journal):
    (stored / "batch/masks/clip/000003.png").write_bytes(b"edited")
    if not has_journal:
        (stored / "batch" / JOURNAL_FILENAME).unlink()
    predict("--overwrite")
    assert read_backup(stored / "batch", "masks/clip/000003.png") == b"edited"
    assert (stored / "batch/masks/clip/000003.png").read_bytes().startswith(b"\x89PNG")


def test_other_inputs_of_the_same_names_are_refused(stored, predict):
    for path in (stored / "inputs").iterdir():
        path.write_bytes(path.read_bytes() + b"other")
    with pytest.raises(UsageError, match="a different file named"):
        predict("--resume", "--no-redact")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        pytest.param(("degrade", "discs", "-o", "degraded"), "masks/patient0_0.png", marks=pytest.mark.extras),
        (("compare", "evaluation", "evaluation-strict", "-o", "comparison"), "table.tex"),
    ],
)
def test_other_commands_overwrite_with_a_backup(stored, run_command_in_process, arguments, name):
    (path := stored / arguments[-1] / name).write_bytes(b"edited")
    with pytest.raises(UsageError, match="--overwrite"):
        run_command_in_process(*arguments)
    run_command_in_process(*arguments, "--overwrite")
    assert read_backup(stored / arguments[-1], name) == b"edited" != path.read_bytes()


def test_decisions_of_the_stored_report_survive_resume(stored, predict, page):
    address = (stored / "batch/report.html").as_uri()
    page.goto(address)
    page.get_by_role("button", name="Reject").click()
    for name in ("d.mp4", "e.mp4"):
        shutil.copy("inputs/clip.mp4", f"inputs/{name}")
        predict("--resume", "--no-redact")
    page.goto(address)
    assert page.locator("#videos td:last-child").all_inner_texts() == ["1 of 1", "0 of 1", "0 of 1"]
    page.locator("button.rejected[aria-pressed=true]").click()
    page.reload()
    assert page.locator("#videos td:last-child").all_inner_texts() == ["0 of 1"] * 3
