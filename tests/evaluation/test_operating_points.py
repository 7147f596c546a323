import csv

import numpy as np
import pytest
from color_model import draw_discs, save_color_model

from endolens.evaluation import evaluate
from endolens.evaluation.operating_points import OPERATING_METRICS
from endolens.inference.predictor import load
from endolens.workflows.evaluate import EvaluationJob, run_evaluation


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.extras
@pytest.mark.parametrize("ignore_labels", [[], ["7"]])
def test_each_row_equals_a_whole_run_at_its_minimum_confidence(tmp_path, save_image, ignore_labels):
    generator = np.random.default_rng(0)
    for index in range(9):
        image, mask = np.full((96, 120, 3), (110, 70, 70), np.uint8), np.zeros((96, 120), np.uint8)
        for center in ((25, 25), (85, 30), (55, 70)):
            image = draw_discs(
                image, (center, int(generator.integers(4, 18)), (60, int(generator.integers(112, 190)), 60))
            )
            mask = draw_discs(mask, (center, 12, 255 * int(index % 3 > 0 and generator.random() < 0.7)))
        mask[:, 23:26] = 7 * len(ignore_labels)  # divides a finding in two
        save_image(tmp_path / f"set/images/{index}.png", image)
        save_image(tmp_path / f"set/masks/{index}.png", mask)
    model, output = save_color_model(tmp_path / "model.onnx"), tmp_path / "out"
    options = {"classes": ["green=255"], "ignore_labels": ignore_labels}
    run_evaluation(EvaluationJob([tmp_path / "set"], output, str(model), min_confidence=0.875, redact=False, **options))
    rows = {float(row["min_confidence"]): row for row in read_rows(output / "operating_points.csv")}
    distinct_rows = set()
    for min_confidence in (0, 0.7, 0.875, 0.97, 0.99, 0.9999):
        summary = evaluate(tmp_path / "set", model=load(model, min_confidence=min_confidence), **options).summary
        actual = tuple(float(cell) if (cell := rows[min_confidence][key]) else None for key in OPERATING_METRICS)
        assert actual == pytest.approx([summary[key] for key in OPERATING_METRICS], abs=1e-12)
        distinct_rows.add(actual)
    assert len(distinct_rows) == 6
    findings = read_rows(output / "per_finding.csv")
    assert {(float(row["confidence"]) >= 0.875, row["is_reported"]) for row in findings} == {(True, "1"), (False, "0")}


def test_maps_are_ranked_by_peak_probability_and_datasets_are_pooled(write_dataset, make_square, tmp_path):
    polyps, _ = write_dataset(
        {"a": (make_square(20), make_square(20, value=204) + make_square(5, 60, 153))}, "polyps", "maps/polyps"
    )
    clear, _ = write_dataset({"b": (make_square(0), make_square(10, value=230))}, "clear", "maps/clear")
    run_evaluation(EvaluationJob([polyps, clear], output := tmp_path / "out", predictions=tmp_path / "maps"))
    assert [list(row.values())[:-1] for row in read_rows(output / "per_finding.csv")] == [
        ["polyps", "a", "0.8", "10", "10", "30", "30", "400", "1", "1"],
        ["polyps", "a", "0.6", "60", "10", "65", "15", "25", "0", "1"],
        ["clear", "b", str(230 / 255), "10", "10", "20", "20", "100", "0", "1"],
    ]
    keys = "polyp_sensitivity", "false_alarm_rate", "false_findings_per_frame"
    rows = [row for row in read_rows(output / "operating_points.csv") if row["dataset"] == "(all datasets)"]
    pooled = {row["min_confidence"]: [float(row[key]) for key in keys] for row in rows}
    assert [pooled[key] for key in ("0.6", "0.8", "0.9", "0.91")] == [[1, 1, 1], [1, 1, 0.5], [0, 1, 0.5], [0, 0, 0]]
    assert all(title in (output / "report.html").read_text() for title in ("FROC", "Precision-recall"))
