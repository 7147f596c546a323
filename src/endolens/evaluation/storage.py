"""An evaluation on disk: summary.json and the CSV tables."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from endolens import __version__
from endolens.core.errors import FileError
from endolens.core.files import open_csv_writer, write_text
from endolens.core.migrations import migrate
from endolens.evaluation.evaluator import Evaluation
from endolens.evaluation.operating_points import OPERATING_METRICS, OperatingCurve
from endolens.evaluation.protocols import PROTOCOLS, MetricProtocol
from endolens.evaluation.score_table import COLUMNS, COUNT_COLUMNS, DEFAULT_CLASS_NAME, VERSION_2_COLUMNS, ScoreTable
from endolens.evaluation.statistics import PROPORTIONS, Column, compute_wilson_interval

FORMAT_VERSION = 2
SUMMARY_FILENAME, PER_IMAGE_FILENAME, REPORT_FILENAME = "summary.json", "per_image.csv", "report.html"
PER_FINDING_FILENAME, OPERATING_POINTS_FILENAME = "per_finding.csv", "operating_points.csv"
_DATASET_KEYS = {"protocol", "resolution", "resized_predictions", "near_training_frames", "standard_set", "published"}
_DATASET_KEYS |= {"notes", "warnings", "sweep"}
"""The keys of a version 1 dataset that are not scores of its class."""


class StoredEvaluation(NamedTuple):
    protocol: MetricProtocol
    source: dict[str, Any]
    datasets: dict[str, dict[str, Any]]
    tables: dict[str, ScoreTable]


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    """Write `record` as strict JSON, with the format version and the endolens version."""
    versioned = {"format_version": FORMAT_VERSION, "endolens": __version__, **record}
    write_text(path, json.dumps(versioned, indent=2, allow_nan=False) + "\n")


def write_tables(path: Path, tables: Mapping[str, ScoreTable], protocol_name: str) -> None:
    """Write per_image.csv from each dataset's table, with a row for each frame and class. NaN becomes an empty cell."""
    types = [int if column in COUNT_COLUMNS else float for column in COLUMNS]
    with open_csv_writer(path, ("dataset", "name", "protocol", *COLUMNS, "group", "class")) as write_row:
        for dataset, table in tables.items():
            for (row, name), (index, class_name) in product(enumerate(table.names), enumerate(table.class_names)):
                values = zip(types, table.values[index, row], strict=True)
                cells = (None if math.isnan(value) else cast(value) for cast, value in values)
                write_row((dataset, name, protocol_name, *cells, table.groups and table.groups[row], class_name))


def write_findings(path: Path, evaluations: Mapping[str, Evaluation]) -> None:
    """Write per_finding.csv, with a row for each finding at any confidence."""
    header = "dataset", "name", "confidence", "x0", "y0", "x1", "y1", "area", "is_true", "is_reported", "class"
    with open_csv_writer(path, header) as write_row:
        for dataset, evaluation in evaluations.items():
            for class_name, frames in evaluation.findings.items():
                for name, frame in zip(evaluation.table.names, frames, strict=True):
                    cells = np.column_stack([frame.boxes, frame.areas, ~frame.is_false, frame.is_reported])
                    for index in np.argsort(-frame.confidences, kind="stable"):
                        write_row((dataset, name, float(frame.confidences[index]), *cells[index].tolist(), class_name))


def write_operating_points(path: Path, curves: Mapping[str, Mapping[str, OperatingCurve]]) -> None:
    """Write operating_points.csv from the curve of each dataset and class."""
    with open_csv_writer(path, ("dataset", "min_confidence", *OPERATING_METRICS, "class")) as write_row:
        for dataset, class_curves in curves.items():
            for class_name, curve in class_curves.items():
                for row in zip(curve.min_confidences, *curve.metrics.values(), strict=True):
                    write_row((dataset, *row, class_name))


def read_evaluation(directory: Path) -> StoredEvaluation:
    """Read the output directory of `endolens evaluate`, in any format version. Raises FileError."""
    path = directory / SUMMARY_FILENAME
    if not path.is_file():
        raise FileError(directory, f"no {SUMMARY_FILENAME} here; give the output directory of `endolens evaluate`")
    try:
        summary = migrate(json.loads(path.read_bytes()), FORMAT_VERSION, {1: _migrate_version_1}, path)
        protocol, source, datasets = PROTOCOLS[summary["protocol"]], dict(summary["source"]), summary["datasets"]
        shapes = [(tuple(dataset["classes"]), dataset["frames"]) for dataset in datasets.values()]
        tables = _read_tables(path := directory / PER_IMAGE_FILENAME, shapes)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, csv.Error) as error:
        raise FileError(path, f"not as `endolens evaluate` wrote it ({error!r}); run that again") from error
    return StoredEvaluation(protocol, source, datasets, dict(zip(datasets, tables, strict=True)))


def _read_tables(path: Path, shapes: list[tuple[tuple[str, ...], int]]) -> list[ScoreTable]:
    """`shapes` has the class names and the frame count of each dataset, in the order of the file."""
    datasets: dict[str, dict[str | None, list[tuple[str, str, Column]]]] = defaultdict(lambda: defaultdict(list))
    with path.open(encoding="utf-8-sig", newline="") as file:
        for stored_row in csv.DictReader(file):
            row = dict.fromkeys((*VERSION_2_COLUMNS, "group"), "") | stored_row
            values = np.array([float(row[column] or "nan") for column in COLUMNS])
            datasets[row["dataset"]][row.get("class")].append((row["name"], row["group"], values))
    tables = []
    for (class_names, frame_count), by_class in zip(shapes, datasets.values(), strict=False):
        # The writer prefixes an apostrophe to a name that resembles a formula. Version 1 has no `class` column.
        classes = [by_class[name] or by_class[f"'{name}"] or by_class[None] for name in class_names]
        names = [[name for name, *_ in rows] for rows in classes]
        if len(names[0]) == frame_count and all(other == names[0] for other in names):
            groups, values = [row[1] for row in classes[0]], np.array([[row[2] for row in rows] for rows in classes])
            tables.append(ScoreTable(names[0], class_names, values, groups if any(groups) else None))
    if not len(tables) == len(shapes) == len(datasets):
        raise FileError(path, f"its rows are not those that {SUMMARY_FILENAME} counts; run `endolens evaluate` again")
    return tables


def _migrate_version_1(summary: dict[str, Any]) -> dict[str, Any]:
    """Add the single class and the new keys, and replace the proportions' bootstrap intervals with Wilson's."""
    source = summary["source"]
    name = source.get("target", DEFAULT_CLASS_NAME)
    if "model" in source:
        source["classes"] = {name: {key: source[key] for key in ("threshold", "min_confidence")}}
    for scores in summary["datasets"].values():
        trial_counts = scores["polyps"], scores["polyps"] - scores["specks"], scores["empty_frames"]
        for key, count in zip(PROPORTIONS, trial_counts, strict=False):
            scores["intervals"][key] = compute_wilson_interval(round(scores[key] * count), count) if count else None
        undefined = dict.fromkeys(("finding_precision", "false_findings_per_frame"))
        scores["intervals"] = undefined | scores["intervals"]
        scores |= undefined | {"groups": None, "box_frames": 0} | scores
        scores["classes"] = {name: {key: value for key, value in scores.items() if key not in _DATASET_KEYS}}
    return summary
