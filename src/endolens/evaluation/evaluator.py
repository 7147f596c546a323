"""Scoring a dataset on all cores, keeping only its scores, findings and compressed masks for each frame."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError, UsageError
from endolens.core.names import format_list
from endolens.core.parallel import map_in_order
from endolens.core.progress import track_progress
from endolens.datasets.checks import list_annotation_notes, list_value_notes
from endolens.datasets.errors import DatasetError
from endolens.datasets.formats.masks import Target
from endolens.datasets.groups import assign_group_keys, get_group_labels
from endolens.datasets.samples import Dataset, Sample
from endolens.evaluation.classes import open_scored_datasets, select_classes
from endolens.evaluation.operating_points import (
    FrameFindings,
    OperatingCurve,
    compute_operating_curve,
    match_findings,
    match_map_regions,
)
from endolens.evaluation.protocols import (
    STANDARD,
    Curves,
    MetricProtocol,
    ScoredFrame,
    Scores,
    get_protocol,
    score_boxes,
    score_frame,
)
from endolens.evaluation.published import describe_standard_set
from endolens.evaluation.score_table import COLUMNS, ScoreTable, concatenate_tables
from endolens.evaluation.sources import DirectorySource, ModelSource, Prediction, PredictionSource, split_planes
from endolens.inference.predictor import Predictor, load
from endolens.media.resizing import resize_image
from endolens.metrics.detection import MIN_REGION_PIXELS
from endolens.metrics.maps import PackedMask, compute_centroid, fill_boxes, resize_mask
from endolens.metrics.restoration import SSIM_WINDOW, psnr, ssim

ALL_DATASETS = "(all datasets)"


@dataclass(frozen=True)
class Evaluation:
    """The scores of one dataset."""

    summary: dict[str, Any]
    """The dataset's entry in summary.json."""
    table: ScoreTable = field(repr=False)
    """Each frame's scores, such as `table["dice"]`: (frames,) for one class, and (classes, frames) for several."""
    curves: dict[str, Curves] = field(repr=False)
    """For each class under "pranet", the mean scores at each of the 256 thresholds."""
    findings: dict[str, list[FrameFindings]] = field(repr=False)
    """For each class, each frame's findings at any confidence. Only the standard protocol records them."""
    dataset: Dataset = field(repr=False)
    error_masks: dict[str, list[tuple[PackedMask, PackedMask]]] = field(repr=False)
    """For each class, each frame's predicted and true masks, for drawing its errors."""
    protocol: MetricProtocol


def compute_operating_curves(
    evaluations: Mapping[str, Evaluation], own_confidences: Mapping[str, float]
) -> dict[str, dict[str, OperatingCurve]]:
    """Return the curve of each dataset and class, under the standard protocol. Several datasets are also pooled.

    `own_confidences` has the run's own minimum confidence for each class that has one, which its curve then includes.
    """
    pools = {name: [evaluation] for name, evaluation in evaluations.items()}
    pools |= {ALL_DATASETS: list(evaluations.values())} if len(evaluations) > 1 else {}

    def compute_curve(pool: list[Evaluation], name: str) -> OperatingCurve:
        table = concatenate_tables([evaluation.table.select_classes(name) for evaluation in pool])
        frames = [frame for evaluation in pool for frame in evaluation.findings[name]]
        return compute_operating_curve(table, frames, own_confidences.get(name, 0))

    return {key: {name: compute_curve(pool, name) for name in pool[0].findings} for key, pool in pools.items()}


def evaluate(
    dataset: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | Predictor | None = None,
    predictions: str | os.PathLike[str] | None = None,
    protocol: str = "standard",
    labels: Sequence[str] = (),
    ignore_labels: Sequence[str] = (),
    classes: Sequence[str] = (),
    group: str | None = None,
) -> Evaluation:
    """Score a model, or a directory of prediction maps, on a dataset. Nothing is written.

    Args:
        dataset: A dataset directory or COCO file.
        model: A model's name, a run directory, a model file or a predictor. Give this or `predictions`.
        predictions: A directory with a probability map or a mask for each frame.
        protocol: "standard", "pranet" or "endocaver".
        labels: The mask values, colours or categories that are the target. By default, all are.
        ignore_labels: Those whose pixels count in no metric.
        classes: Instead of `labels`, NAME or NAME=LABEL for each class to score. By default, a multi-class model's own.
        group: "folder", or a regular expression on frame names, for intervals over videos or patients.
    """
    metric_protocol = get_protocol(protocol)
    if (model is None) == (predictions is None):
        raise UsageError("Give either `model` or `predictions`.")
    predictor = load(model) if isinstance(model, str | os.PathLike) else model
    selection = select_classes(predictor, classes, labels)
    (data,) = open_scored_datasets([Path(dataset)], selection, labels, ignore_labels)
    source = (
        ModelSource(predictor, selection) if predictor else DirectorySource(Path(predictions or ""), data, selection)
    )
    return score_dataset(data, source, metric_protocol, get_group_labels(data, assign_group_keys([data], group)[0]))


class _SampleScores(NamedTuple):
    rows: NDArray[np.float64]
    """(classes, COLUMNS)."""
    centre: tuple[float, float]
    resolution: str
    resized_kinds: list[str]
    findings: list[FrameFindings]
    error_masks: list[tuple[PackedMask, PackedMask]]
    mask_values: tuple[tuple[str, ...], tuple[str, ...]]
    has_ignored: bool
    note: str


def score_dataset(
    dataset: Dataset, source: PredictionSource, protocol: MetricProtocol, groups: list[str] | None = None
) -> Evaluation:
    """Score every frame of `dataset`, with intervals over `groups`, which has each frame's video or patient.

    Raises:
        DatasetError: With all frames that could not be scored.
    """
    frames, problems, curves = list[_SampleScores](), [], {name: Curves() for name in source.classes.names}
    with track_progress(dataset.name, len(dataset)) as advance:
        for outcome in map_in_order(lambda sample: _score_sample(sample, source, protocol), dataset.samples):
            advance(1)
            if isinstance(outcome, str):
                problems.append(outcome)
                continue
            frames.append(outcome[0])
            for sums, frame_curves in zip(curves.values(), outcome[1], strict=True):
                sums |= {key: sums.get(key, 0) + curve for key, curve in frame_curves.items()}
    if problems:
        raise DatasetError(list(dict.fromkeys(problems)))
    values = {value for frame in frames for value in frame.mask_values[0]}
    if source.classes.items and not dataset.class_names and len(values) > 1:
        fix = f"select one with --classes {source.classes.names[0]}=VALUE"
        raise DatasetError([f"{dataset.directory}: the masks hold {format_list(sorted(values))}; {fix}"])
    names = [sample.name for sample in dataset.samples]
    table = ScoreTable(names, source.classes.names, np.stack([frame.rows for frame in frames], axis=1), groups)
    duplicates = np.atleast_2d(table["near_training"])[0]
    for name, sums in curves.items():
        curves[name] = {key: total / table.select_classes(name).has_outline.sum() for key, total in sums.items()}
    resolutions, scores = {frame.resolution for frame in frames}, _summarize_classes(table, curves, protocol)
    summary = {
        "protocol": protocol.name,
        "resolution": resolutions.pop() if len(resolutions) == 1 else "each mask's own size",
        **scores,
        "resized_predictions": sum("prediction" in frame.resized_kinds for frame in frames),
        "near_training_frames": None if np.isnan(duplicates).all() else int(np.nansum(duplicates)),
        **describe_standard_set(table, np.array([frame.centre for frame in frames]), protocol.name),
        "notes": _list_notes(dataset, source, frames, scores),
        "warnings": _list_warnings(table),
    }
    findings = {
        name: [frame.findings[index] for frame in frames if frame.findings]
        for index, name in enumerate(table.class_names)
    }
    masks = {name: [frame.error_masks[index] for frame in frames] for index, name in enumerate(table.class_names)}
    return Evaluation(summary, table, curves, findings, dataset, masks, protocol)


def _summarize_classes(table: ScoreTable, curves: dict[str, Curves], protocol: MetricProtocol) -> dict[str, Any]:
    """Return the scores of the mean over classes, with those of each class under `classes`."""
    classes = {name: table.select_classes(name).compute_summary(protocol) for name in table.class_names}
    mean = table.compute_summary(protocol) if len(classes) > 1 else deepcopy(classes[table.class_names[0]])
    for key in ("dice", "e_measure"):
        maxima = {name: float(curves[name][key].max()) for name in classes if curves[name]}
        if maxima:
            mean[f"max_{key}"] = fmean(maxima.values())
            for name, scores in classes.items():
                scores[f"max_{key}"] = maxima.get(name)
    return mean | {"classes": classes}


def _score_class(prediction: Prediction, target: Target, index: int, protocol: MetricProtocol) -> ScoredFrame:
    truth, probability, mask = (
        split_planes(target.mask)[index],
        prediction.probabilities[index],
        prediction.masks[index],
    )
    if boxes := target.get_boxes(index):
        mask = probability.resize_to(*truth.shape[::-1]).is_above(0.5) if mask is None else mask
        return score_boxes(mask, truth, boxes, target.ignored)
    return score_frame(probability, truth, protocol, mask, target.ignored)


def _match_class(prediction: Prediction, target: Target, index: int, frame: ScoredFrame) -> FrameFindings:
    if prediction.findings is None:
        return match_map_regions(frame, prediction.probabilities[index])
    truth = split_planes(target.mask)[index]
    return match_findings(frame, prediction.findings[index], truth, target.get_boxes(index), target.ignored)


def _pack_error_masks(frame: ScoredFrame) -> tuple[PackedMask, PackedMask]:
    """Where the truth is boxes, the predicted mask holds the false findings and the boxes that were found."""
    mask, matches = frame.mask, frame.matches
    if frame.scores.get("boxes"):
        mask = np.zeros_like(mask)
        mask[matches.regions.window.slices] = np.append(False, matches.is_false)[matches.regions.labels]
        mask = fill_boxes(mask, (Box(*box) for box in matches.true_boxes[matches.is_found]))
    return PackedMask.from_mask(mask), PackedMask.from_mask(frame.truth)


def _score_sample(
    sample: Sample, source: PredictionSource, protocol: MetricProtocol
) -> tuple[_SampleScores, list[Curves]] | str:
    """Return the scores, or the message of a FileError, whose traceback would keep the frame's arrays alive."""
    try:
        target, prediction = sample.read_target(), source.predict_sample(sample)
    except FileError as error:
        return str(error)
    frames = [_score_class(prediction, target, index, protocol) for index in range(len(source.classes.names))]
    truth, size = split_planes(target.mask)[0], frames[0].truth.shape[::-1]
    shared = _score_restoration(prediction, size, target.ignored) | {"near_training": prediction.is_near_training}
    x, y = compute_centroid(truth) if truth.any() else (0, 0)
    arrays: list[tuple[str, Any]] = [("prediction", plane.values) for plane in prediction.probabilities]
    arrays.append(("restored frame", prediction.restored))
    return _SampleScores(
        np.array([list(map(({"boxes": 0} | frame.scores | shared).get, COLUMNS)) for frame in frames], np.float64),
        ((x + 0.5) / truth.shape[1], (y + 0.5) / truth.shape[0]),
        "{}×{}".format(*size),
        sorted({kind for kind, array in arrays if array is not None and array.shape[:2] != truth.shape}),
        [_match_class(prediction, target, index, frame) for index, frame in enumerate(frames) if protocol is STANDARD],
        list(map(_pack_error_masks, frames)),
        (target.values, target.matched),
        target.ignored is not None,
        target.note,
    ), [frame.curves for frame in frames]


def _score_restoration(prediction: Prediction, size: tuple[int, ...], ignored: Mask | None) -> Scores:
    ignored = None if ignored is None else resize_mask(ignored, *size)
    if prediction.clean is None or (ignored is not None and ignored.all()):
        return {}
    clean, scores = resize_image(prediction.clean, *size), Scores()
    for prefix, image in (("", prediction.restored), ("input_", prediction.image)):
        if image is not None:
            image = resize_image(image, *size)
            scores[f"{prefix}psnr"] = psnr(image, clean, ignored)
            scores[f"{prefix}ssim"] = ssim(image, clean, ignored) if min(size) >= SSIM_WINDOW else None
    return scores


def _list_notes(dataset: Dataset, source: PredictionSource, frames: list[_SampleScores], scores: Scores) -> list[str]:
    notes = [*dataset.notes, *list_value_notes(dataset, [frame.mask_values for frame in frames])]
    notes += list_annotation_notes(dataset, [frame.note for frame in frames], sum(f.has_ignored for f in frames))
    notes = [f"{note[0].upper()}{note[1:]}." for note in notes] + source.list_notes()
    resized = Counter(kind for frame in frames for kind in frame.resized_kinds)
    notes += [f"{count} {kind}s had another size, and were resized to their masks'." for kind, count in resized.items()]
    if scores["box_frames"]:
        notes.append(f"{scores['box_frames']} frames have boxes, and are scored as detections, with no Dice or IoU.")
    if scores["groups"] == 1:
        notes.append("All frames are in one group, so there are no intervals.")
    if scores["specks"] and (sensitivity := scores["polyp_sensitivity_without_specks"]) is not None:
        notes.append(
            f"{scores['specks']} of the masks' {scores['polyps']} regions are specks of under {MIN_REGION_PIXELS} "
            f"pixels. Without them, {sensitivity:.1%} of the regions are found."
        )
    return notes


def _list_warnings(table: ScoreTable) -> list[str]:
    warnings = []
    is_duplicate = np.atleast_2d(table["near_training"])[0] == 1
    if (rows := np.flatnonzero(is_duplicate)).size:
        is_other = np.atleast_2d(table.has_outline) & ~is_duplicate
        dice, other_count = np.ma.array(np.atleast_2d(table["dice"]), mask=~is_other), is_other.any(axis=0).sum()
        warnings.append(
            f"{rows.size} of {len(table.names)} frames are duplicates or near-duplicates of frames that the model was "
            f"trained on, which inflates its scores: {format_list(table.select_rows(rows).names, 5)}."
            + (f" Mean Dice on the other {other_count} is {dice.mean(axis=1).mean():.3f}." if other_count else "")
        )
    if table.has_target.any() and not np.any(table["tp"] + table["fp"]):
        warnings.append("Every predicted mask is empty. Check that the predictions use the full range, such as 0..255.")
    elif len(table.class_names) > 1 and table.has_target.any():
        for name, has_target, predicted in zip(
            table.class_names, table.has_target, table["tp"] + table["fp"], strict=True
        ):
            if not has_target.any():
                warnings.append(f"No mask has the class {name}, so it has only a false alarm rate. Check its label.")
            elif not predicted.any():
                warnings.append(f"The class {name} is predicted in no frame.")
    return warnings
