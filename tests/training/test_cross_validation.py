import csv
import shutil

import pytest
import torch

from endolens.core.errors import UsageError
from endolens.datasets.hashes import compute_frame_hash, find_near_duplicates
from endolens.evaluation import evaluate
from endolens.media.images import read_image
from endolens.modelfile import architectures
from endolens.training.trainer import Trainer
from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation

OPTIONS = {"folds": 2, "group": r"patient\d+", "model": "green", "validation_share": 0.3}


class GreenNetwork(torch.nn.Conv2d):
    """Its threshold lies within the background's range, so the scores depend on each fold's small weight updates."""

    def __init__(self):
        super().__init__(3, 1, 1)
        self.load_state_dict({"weight": torch.tensor([0.0, 20, 0]).view(1, 3, 1, 1), "bias": torch.tensor([-9.0])})


@pytest.fixture(scope="module", autouse=True)
def register_network():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(architectures, "_registered_plugins", {})
        architectures.register_architecture("green", GreenNetwork)
        yield


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, write_disc_dataset):
    """Six patients. The last one's frame is a copy of a frame of patient 0."""
    directory = write_disc_dataset(tmp_path_factory.mktemp("data") / "discs", 15)
    for role in ("images", "masks"):
        shutil.copy(directory / role / "patient0_1.png", directory / role / "patient9_0.png")
    return directory


@pytest.fixture(scope="module")
def run(dataset, train_briefly, tmp_path_factory):
    """A run that was interrupted after its first fold, then resumed. Returns its directory and result."""
    directory, fit = tmp_path_factory.mktemp("runs") / "run", Trainer.fit

    def fit_first_fold(trainer):
        if trainer.job.output.name != "fold-1":
            raise KeyboardInterrupt
        return fit(trainer)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Trainer, "fit", fit_first_fold)
        with pytest.raises(KeyboardInterrupt):
            train_briefly(dataset, directory, **OPTIONS)
    modification_time = (directory / "fold-1/model.safetensors").stat().st_mtime_ns
    result = train_briefly(dataset, directory, resume=True, **OPTIONS)
    assert (directory / "fold-1/model.safetensors").stat().st_mtime_ns == modification_time
    return directory, result


def test_held_out_groups_and_their_duplicates_reach_neither_training_nor_validation(run, dataset):
    directory, result = run
    folds = {row["frame"]: row["fold"] for row in read_rows(directory / "split.csv")}
    assert len(folds) == 16
    assert len({(name.split("_")[0], fold) for name, fold in folds.items()}) == 6
    assert folds["patient9_0"] == folds["patient0_1"]
    for number, info in enumerate(result.models, 1):
        rows = read_rows(directory / f"fold-{number}/split.csv")
        held_out = {name for name, fold in folds.items() if fold == str(number)}
        assert {row["frame"] for row in rows} == folds.keys() - held_out
        assert {row["side"] for row in rows} == {"train", "validation"}
        hashes = [compute_frame_hash(read_image(dataset / "images" / f"{name}.png")) for name in held_out]
        assert not any(find_near_duplicates(hashes, info.training.frame_hashes))


def test_fold_scores_equal_an_evaluation_of_each_model_on_its_fold(run, dataset):
    directory, _ = run
    folds = {row["frame"]: row["fold"] for row in read_rows(directory / "split.csv")}
    rows = read_rows(directory / "folds.csv")
    assert [row["fold"] for row in rows] == ["1", "2"]
    for row in rows:
        table = evaluate(dataset, model=directory / f"fold-{row['fold']}").table
        expected = table["dice"][[folds[name] == row["fold"] for name in table.names]].mean()
        assert float(row["dice"]) == pytest.approx(expected)
        assert f"| {expected:.3f} |" in (directory / "table.md").read_text()
    assert max(float(row["dice"]) for row in rows) > 0


def test_evaluate_and_compare_read_the_out_of_fold_predictions(run, dataset, tmp_path):
    directory, result = run
    run_evaluation(EvaluationJob([dataset], tmp_path / "masks", predictions=directory / "predictions"))
    compared = run_comparison([directory, tmp_path / "masks"], tmp_path / "comparison")["datasets"]["discs"]
    assert compared["differences"]["masks"]["intervals"]["dice"] == [0, 0]
    assert compared["scores"]["masks"]["groups"] == result.summary["datasets"]["discs"]["groups"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "holds an earlier run"),
        ({"resume": True, "folds": 3}, "began with other settings"),
        ({"resume": True, "folds": None}, "was not written by"),
        ({"overwrite": True, "folds": 6}, "16 labelled frames form 5"),
        ({"overwrite": True, "folds": 1}, "at least 2"),
        ({"overwrite": True, "devices": 2}, "one device"),
    ],
)
def test_refused_run_changes_nothing(run, dataset, train_briefly, options, message):
    directory, _ = run
    before = {path: path.stat().st_mtime_ns for path in directory.rglob("*.*") if path.is_file()}
    with pytest.raises(UsageError, match=message):
        train_briefly(dataset, directory, **OPTIONS | options)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_overwrite_deletes_all_earlier_folds_first(run, dataset, train_briefly, tmp_path, monkeypatch):
    directory = shutil.copytree(run[0], tmp_path / "run")
    with pytest.raises(UsageError, match="is an input"):
        train_briefly(dataset, directory, **OPTIONS | {"init": directory / "fold-2"}, overwrite=True)
    assert (directory / "fold-1/model.safetensors").exists()
    monkeypatch.setattr(Trainer, "fit", lambda trainer: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_briefly(dataset, directory, **OPTIONS, overwrite=True)
    assert [path.name for path in directory.rglob("[!.]*.*") if path.suffix != ".jsonl"] == ["split.csv"]


def test_tables_state_that_the_starting_model_was_trained_on_the_frames(run, dataset, train_briefly, tmp_path, caplog):
    directory, _ = run
    with caplog.at_level("INFO", "endolens"):
        train_briefly(dataset, tmp_path / "leaked", **OPTIONS | {"model": None, "init": directory / "fold-1"})
    assert f"Training green (from {directory / 'fold-1'})" in caplog.text
    run_comparison([directory, tmp_path / "leaked"], tmp_path / "comparison")
    assert "inflated" not in (directory / "table.md").read_text()
    assert "of 16 frames of discs" in (tmp_path / "leaked/table.tex").read_text()
    table = (tmp_path / "comparison/table.md").read_text()
    assert table.count("inflated") == 1 and "leaked was trained on" in table


def test_validation_on_boxes_warns_that_dice_does_not_measure_outlines(
    write_disc_dataset, train_briefly, tmp_path, caplog
):
    dataset = write_disc_dataset(tmp_path / "boxes", 6, masks=False)
    for image in list(dataset.glob("images/*")):
        image.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4")
    train_briefly(dataset, tmp_path / "run", model="green", validation_share=0.5)
    assert "3 of the 3 validation frames have boxes" in caplog.text
