"""The `endolens train --folds` workflow: a training run for each fold, then one evaluation of all held-out frames."""

import logging
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from endolens.core.files import open_csv_writer
from endolens.core.output_directory import open_output_directory
from endolens.datasets.formats.class_directories import format_directory_name
from endolens.datasets.groups import get_group_labels
from endolens.datasets.samples import Sample
from endolens.evaluation.classes import select_classes
from endolens.evaluation.evaluator import Evaluation, score_dataset
from endolens.evaluation.protocols import STANDARD
from endolens.evaluation.score_table import concatenate_tables
from endolens.evaluation.sources import ModelSource, Prediction
from endolens.inference.predictor import load
from endolens.media.images import write_image
from endolens.modelfile.info import ModelInfo
from endolens.modelfile.locate import locate_model
from endolens.reports.comparison_tables import TABLE_FILENAMES, write_table_files
from endolens.reports.fold_table import build_fold_table
from endolens.training.calibration import OperatingPoint
from endolens.training.config.job import TrainingJob
from endolens.training.data.folds import Folds, create_folds
from endolens.training.data.splits import load_training_data, split_training_data
from endolens.training.setup import PARENT_OPTIONS, create_training_setup, load_encoder_weights
from endolens.training.trainer import Trainer
from endolens.training.validation import get_metric_key
from endolens.workflows.evaluate import OUTPUT_NAMES, EvaluationJob, create_summary, write_evaluation
from endolens.workspace.dataset import open_path_or_workspace

FOLDS_FILENAME, SPLIT_FILENAME, PREDICTIONS_DIRECTORY = "folds.csv", "split.csv", "predictions"
FOLD_METRICS = (
    *("dice", "iou", "hd95", "polyp_sensitivity", "false_alarm_rate"),
    *("finding_precision", "false_findings_per_frame", "psnr"),
)
_FOLD_PREFIX = "fold-"
logger = logging.getLogger(__name__)


class CrossValidation(NamedTuple):
    """The result of `endolens.train` with `folds`."""

    folds: list[dict[str, Any]]
    """The rows of folds.csv. An undefined value is None."""
    summary: dict[str, Any]
    """The content of summary.json: the evaluation of the out-of-fold predictions."""
    models: list[ModelInfo]
    """The metadata of each fold's model."""


class OutOfFoldSource:
    """Predicts each frame with the model of its fold, and saves its masks as `evaluate --predictions` reads them."""

    def __init__(self, job: TrainingJob, folds: Folds) -> None:
        self._job, self._folds, self._lock = job, folds, threading.Lock()
        self.classes = select_classes(load(_get_fold_directory(job, 1), device=job.device), job.classes, job.label)
        self._load_cached = lru_cache(2)(self._load_source)  # frames come in the order of their folds
        self._paths = list_prediction_paths(job, folds)

    def _load_source(self, number: int) -> ModelSource:
        return ModelSource(load(_get_fold_directory(self._job, number), device=self._job.device), self.classes)

    def predict_sample(self, sample: Sample) -> Prediction:
        """See `PredictionSource.predict_sample`."""
        with self._lock:
            source = self._load_cached(self._folds.get_number(sample))
        prediction = source.predict_sample(sample)
        for name, mask in zip(self._paths[sample], prediction.masks, strict=True):
            assert mask is not None
            write_image(self._job.output / name, mask)
        return prediction

    def list_notes(self) -> list[str]:
        """See `PredictionSource.list_notes`."""
        return []


def list_prediction_paths(job: TrainingJob, folds: Folds) -> dict[Sample, list[str]]:
    """Return the path of each scored frame's mask of each class, relative to the run directory."""
    prefixes = [f"{format_directory_name(name)}/" for name in job.class_names] or [""]
    return {
        sample: [f"{PREDICTIONS_DIRECTORY}/{dataset.name}/{prefix}{sample.name}.png" for prefix in prefixes]
        for dataset in folds.datasets
        for sample in dataset.samples
    }


def run_cross_validation(job: TrainingJob, fold_count: int) -> CrossValidation:
    """Train and score `fold_count` folds of the datasets of `job`, and write the results to `job.output`.

    Each run takes its validation frames, which select its checkpoint and thresholds, from the other folds.
    """
    with open_output_directory(job.output, "train --folds", resume=job.resume, overwrite=job.overwrite) as output:
        names = [SPLIT_FILENAME, FOLDS_FILENAME, *TABLE_FILENAMES, *OUTPUT_NAMES]
        output.check_files(names)
        setup, numbers = create_training_setup(job), range(1, fold_count + 1)
        data = load_training_data(job, setup.recipe, open_path_or_workspace)
        folds = create_folds(data, len(job.datasets), fold_count, setup.recipe)
        for number in numbers:  # a fold that cannot be trained is reported before any is
            split_training_data(folds.exclude_fold(number), job, setup.recipe)
        names += [name for paths in list_prediction_paths(job, folds).values() for name in paths]
        output.check_files(names)
        if job.overwrite:
            load_encoder_weights(job, setup.network)  # if this fails, the earlier run is kept
            _delete_fold_runs(job)
        output.prepare_files(names)
        if not (job.output / SPLIT_FILENAME).exists():  # on resuming, a run with other folds is refused below
            folds.write_csv(job.output / SPLIT_FILENAME)
        models = []
        for number in numbers:
            logger.info("Fold %d of %d", number, fold_count)
            fold_job = job.model_copy(update={"output": _get_fold_directory(job, number)})
            info = Trainer(fold_job, folds.exclude_fold(number)).fit()
            assert info is not None
            models.append(info)
        folds.write_csv(job.output / SPLIT_FILENAME)
        return _evaluate_folds(job, folds, models)


def _get_fold_directory(job: TrainingJob, number: int) -> Path:
    return job.output / f"{_FOLD_PREFIX}{number}"


def _delete_fold_runs(job: TrainingJob) -> None:
    """Delete all earlier folds before the first is trained, so that --resume never takes one of them as finished."""
    parents = [locate_model(model, for_torch=True) for option in PARENT_OPTIONS if (model := getattr(job, option))]
    directories = [path for path in job.output.glob(f"{_FOLD_PREFIX}*") if path.is_dir()]
    for directory in directories:
        with open_output_directory(directory, "train", overwrite=True) as run:
            run.check_files([], parents)
    for directory in directories:
        with open_output_directory(directory, "train", overwrite=True) as run:
            run.prepare_files([])


def _evaluate_folds(job: TrainingJob, folds: Folds, models: list[ModelInfo]) -> CrossValidation:
    source = OutOfFoldSource(job, folds)
    evaluations = {
        dataset.name: score_dataset(dataset, source, STANDARD, get_group_labels(dataset, folds.data.keys))
        for dataset in folds.datasets
    }
    description = {
        "name": job.output.resolve().name,
        "folds": len(models),
        "architecture": models[0].architecture,
        "target": ", ".join(source.classes.names),
    }
    options = EvaluationJob(
        job.datasets, job.output, labels=job.label, ignore_labels=job.ignore_label, group=job.group, redact=job.redact
    )
    summary = create_summary(options, source.classes, description, evaluations)
    rows = _score_folds(folds, evaluations, models)
    with open_csv_writer(job.output / FOLDS_FILENAME, list(rows[0])) as write_row:
        for row in rows:
            write_row(list(row.values()))
    write_table_files(job.output, build_fold_table(rows, summary))
    write_evaluation(options, summary, evaluations)
    return CrossValidation(rows, summary, models)


def _score_folds(folds: Folds, evaluations: Mapping[str, Evaluation], models: list[ModelInfo]) -> list[dict[str, Any]]:
    table = concatenate_tables([evaluation.table for evaluation in evaluations.values()])
    samples, rows = [sample for dataset in folds.datasets for sample in dataset.samples], []
    for number, info in enumerate(models, 1):
        indices = [index for index, sample in enumerate(samples) if folds.get_number(sample) == number]
        counts = {"fold": number, "frames": len(indices), "groups": list(folds.numbers.values()).count(number)}
        scores = zip(FOLD_METRICS, table.select_rows(indices).compute_values(STANDARD, FOLD_METRICS), strict=True)
        settings = {
            get_metric_key(key, spec.name, len(info.classes)): getattr(spec, key)
            for spec in info.classes
            for key in OperatingPoint._fields
        }
        rows.append(counts | dict(scores) | settings)
    return rows
