"""Paired differences between evaluations of the same frames."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from endolens.core.errors import EndolensError
from endolens.core.names import format_list
from endolens.evaluation.protocols import MetricProtocol
from endolens.evaluation.score_table import ScoreTable
from endolens.evaluation.statistics import BOOTSTRAP_SETTINGS, compute_estimates
from endolens.evaluation.storage import StoredEvaluation

MIN_DICE_GAIN = 0.01
"""A frame whose Dice differs by less than this is neither better nor worse."""


def compare_evaluations(evaluations: Mapping[str, StoredEvaluation]) -> dict[str, Any]:
    """Return the content of comparison.json: the scores on the common datasets, and differences from the first.

    Where evaluations group a dataset's frames differently, all intervals use the grouping with the fewest groups.
    """
    baseline, first = next(iter(evaluations.items()))
    if any(evaluation.protocol is not first.protocol for evaluation in evaluations.values()):
        used = ", ".join(f"{name} used {evaluation.protocol.name}" for name, evaluation in evaluations.items())
        raise EndolensError(f"Scores under different protocols cannot be compared: {used}. Use one --protocol for all.")
    common = [name for name in first.tables if all(name in other.tables for other in evaluations.values())]
    if not common:
        contents = "; ".join(f"{name} has {', '.join(other.tables) or 'none'}" for name, other in evaluations.items())
        raise EndolensError(f"No image dataset is in every evaluation: {contents}.")
    excluded = sorted({name for other in evaluations.values() for name in other.tables}.difference(common))
    notes = [f"Excluded, since not every evaluation has them: {', '.join(excluded)}."] if excluded else []
    datasets = {dataset: _compare_dataset(dataset, evaluations, notes) for dataset in common}
    return {
        "protocol": first.protocol.name,
        "bootstrap": BOOTSTRAP_SETTINGS,
        "baseline": baseline,
        "sources": {name: evaluation.source for name, evaluation in evaluations.items()},
        "notes": notes,
        "datasets": datasets,
    }


def _compare_dataset(dataset: str, evaluations: Mapping[str, StoredEvaluation], notes: list[str]) -> dict[str, Any]:
    """Return `scores` and `differences` for the mean over classes, and the same for each class under `classes`."""
    baseline, first = next(iter(evaluations.items()))
    reference = first.tables[dataset]
    tables = {
        name: _align_table(other.tables[dataset], reference, f"{baseline} and {name} cannot be paired on {dataset}")
        for name, other in evaluations.items()
    }
    scores = {name: evaluation.datasets[dataset] for name, evaluation in evaluations.items()}
    if grouped := {name: table.groups for name, table in tables.items() if table.groups}:
        source = min(grouped, key=lambda name: len(set(grouped[name])))
        for name, table in tables.items():
            if table.groups != grouped[source]:
                tables[name] = replace(table, groups=grouped[source])
                scores[name] = _recompute_scores(scores[name], tables[name], first.protocol)
                notes.append(f"{dataset}: the intervals of {name} were recomputed over the groups of {source}.")
    differences, classes = _compute_differences(tables, first.protocol), {}
    for index, class_name in enumerate(reference.class_names):
        parts = {name: table.select_classes(table.class_names[index]) for name, table in tables.items()}
        classes[class_name] = {
            "scores": {name: scores[name]["classes"][part.class_names[0]] for name, part in parts.items()},
            "differences": _compute_differences(parts, first.protocol) if len(reference.values) > 1 else differences,
        }
    return {"scores": scores, "differences": differences, "classes": classes}


def _recompute_scores(scores: dict[str, Any], table: ScoreTable, protocol: MetricProtocol) -> dict[str, Any]:
    classes = {
        name: scores["classes"][name] | table.select_classes(name).compute_summary(protocol)
        for name in table.class_names
    }
    return scores | table.compute_summary(protocol) | {"classes": classes}


def _compute_differences(tables: Mapping[str, ScoreTable], protocol: MetricProtocol) -> dict[str, Any]:
    (_, reference), *others = tables.items()
    differences = {}
    for name, table in others:
        gain = (table["dice"] - reference["dice"])[reference.has_target]
        counts = {"better_frames": gain >= MIN_DICE_GAIN, "worse_frames": gain <= -MIN_DICE_GAIN}
        estimates = compute_estimates(
            table.get_fractions(protocol), reference.get_fractions(protocol), reference.groups
        )
        differences[name] = estimates | {key: int(frames.sum()) for key, frames in counts.items()}
    return differences


def _align_table(table: ScoreTable, reference: ScoreTable, context: str) -> ScoreTable:
    """Return `table` in the frame and class order of `reference`. Two single classes pair whatever their names."""
    if set(table.class_names) == set(reference.class_names):
        table = table.select_classes(*reference.class_names)
    elif len(table.class_names) > 1 or len(reference.class_names) > 1:
        raise EndolensError(
            f"{context}: one has the classes {format_list(reference.class_names)}, and the other "
            f"{format_list(table.class_names)}. Evaluate both with the same --classes."
        )
    if unpaired := sorted(set(table.names) ^ set(reference.names)):
        raise EndolensError(f"{context}: {len(unpaired)} frames are in only one of them, such as {unpaired[0]}.")
    if table.names != reference.names:
        indices = {name: index for index, name in enumerate(table.names)}
        table = table.select_rows([indices[name] for name in reference.names])
    differs = (table.target_fraction != reference.target_fraction) | (table.pixel_count != reference.pixel_count)
    if (rows := np.flatnonzero(np.atleast_2d(differs).any(axis=0))).size:
        raise EndolensError(
            f"{context}: the masks of {rows.size} frames differ, such as {table.names[rows[0]]}. "
            "Evaluate both on the same dataset, with the same --label, --classes and --ignore-label."
        )
    return table
