import numpy as np
import pytest
from color_model import GREEN, save_color_model

from endolens.core.arrays import Box
from endolens.evaluation.score_table import SEGMENTATION_COLUMNS
from endolens.metrics.detection import match_regions
from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation

BOX, POLYGON = "0 .2 .2 .2 .2\n", "0 .1 .1 .3 .1 .3 .3 .1 .3\n"


@pytest.fixture
def evaluate_labels(tmp_path, save_image):
    """Evaluate {name: (YOLO labels, prediction)} into tmp_path/out, and return the dataset's summary."""

    def evaluate_frames(frames, protocol="standard"):
        (tmp_path / "set/labels").mkdir(parents=True)
        for name, (labels, prediction) in frames.items():
            save_image(tmp_path / f"set/images/{name}.png", np.full((100, 100, 3), (170, 90, 80), np.uint8))
            save_image(tmp_path / f"maps/{name}.png", prediction)
            (tmp_path / f"set/labels/{name}.txt").write_text(labels)
        job = EvaluationJob(
            [tmp_path / "set"], tmp_path / "out", predictions=tmp_path / "maps", protocol=protocol, redact=False
        )
        return run_evaluation(job)["datasets"]["set"]

    return evaluate_frames


@pytest.mark.parametrize("protocol", ["standard", "pranet", "endocaver"])
def test_boxes_are_scored_as_detections_only(evaluate_labels, make_square, tmp_path, protocol):
    diagonal = np.eye(100, dtype=np.uint8) * make_square(20)  # it fits the box, but fills only 5% of it
    frames = {"found": (BOX, diagonal), "missed": (BOX, make_square(20, left=60)), "clear": ("", make_square(0))}
    summary = evaluate_labels(frames, protocol)
    assert {summary[key] for key in (*SEGMENTATION_COLUMNS, "pooled_dice")} == {None}
    assert (summary["box_frames"], summary["empty_frames"], summary["false_alarm_rate"]) == (2, 1, 0)
    assert (summary["polyp_sensitivity"], summary["finding_precision"]) == (0.5, 0.5)
    assert summary["false_findings_per_frame"] == 1 / 3
    assert "0 of 1 found, 1 false" in (tmp_path / "out/report.html").read_text()
    run_evaluation(EvaluationJob([tmp_path / "set"], tmp_path / "b", predictions=tmp_path / "maps", protocol=protocol))
    run_comparison([tmp_path / "out", tmp_path / "b"], tmp_path / "comparison")
    header = (tmp_path / "comparison/table.md").read_text().splitlines()[0]
    assert ("Dice" in header, "Per-finding precision" in header) == (False, True)


def test_frames_with_boxes_do_not_change_the_dice_of_outlined_frames(evaluate_labels, make_square):
    summary = evaluate_labels({"box": (BOX, make_square(5)), "outline": (POLYGON, make_square(20))})
    assert summary["dice"] == summary["pooled_dice"] > 0.9
    assert summary["polyp_sensitivity"] == 0.5


def test_touching_boxes_are_separate_objects(make_square):
    boxes = [Box(10, 10, 30, 30), Box(30, 10, 50, 30)]
    matches = match_regions(make_square(20) > 0, make_square(10, left=80) > 0, boxes)
    assert matches.is_found.tolist() == [False, True, False]


@pytest.mark.extras
def test_sweep_scores_boxes_as_detections(tmp_path, save_image, make_square):
    save_image(
        tmp_path / "set/images/a.png", np.where(make_square(20)[..., None], GREEN, (170, 90, 80)).astype(np.uint8)
    )
    (tmp_path / "set/labels").mkdir()
    (tmp_path / "set/labels/a.txt").write_text(BOX)
    model = str(save_color_model(tmp_path / "model.onnx"))
    job = EvaluationJob([tmp_path / "set"], tmp_path / "out", model, classes=["green=0"], sweep=True, redact=False)
    clean = run_evaluation(job)["datasets"]["set"]["sweep"]["degradations"]["fog"][0]
    assert (clean["dice"], clean["false_alarm_rate"], clean["polyp_sensitivity"]) == (None, None, 1)
