"""The `endolens evaluate` workflow: validate the job, score datasets and videos, and write the results."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endolens.core.errors import UsageError
from endolens.core.extras import require_extra
from endolens.core.names import format_list, get_unique_names
from endolens.core.output_directory import open_output_directory
from endolens.datasets.groups import assign_group_keys, get_group_labels
from endolens.datasets.samples import Dataset
from endolens.evaluation import storage
from endolens.evaluation.classes import ScoredClasses, open_scored_datasets, select_classes
from endolens.evaluation.evaluator import Evaluation, compute_operating_curves, score_dataset
from endolens.evaluation.protocols import STANDARD, get_protocol
from endolens.evaluation.sources import DirectorySource, ModelSource, describe_model
from endolens.evaluation.statistics import BOOTSTRAP_SETTINGS
from endolens.evaluation.sweep import run_sweep
from endolens.evaluation.video.evaluator import VideoScorer, pool_scores, score_video
from endolens.evaluation.video.ground_truth import VideoGroundTruth, open_ground_truth
from endolens.evaluation.video.sequences import DEFAULT_FRAME_RATE, find_sequences, score_sequence
from endolens.inference.predictor import Predictor, load
from endolens.media.sources import MediaKind, detect_media_kind
from endolens.reports.evaluation import write_evaluation_report
from endolens.workspace.dataset import open_path_or_workspace

OUTPUT_NAMES = (
    *(storage.SUMMARY_FILENAME, storage.PER_IMAGE_FILENAME, storage.REPORT_FILENAME),
    *(storage.OPERATING_POINTS_FILENAME, storage.PER_FINDING_FILENAME),
)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationJob:
    """The arguments and options of `endolens evaluate`."""

    inputs: Sequence[Path]
    """Datasets and videos."""
    output: Path
    model: str | None = None
    predictions: Path | None = None
    protocol: str = STANDARD.name
    labels: Sequence[str] = ()
    sweep: bool = False
    truth: Path | None = None
    """One video's boxes or masks, if they are not beside it."""
    threshold: float | None = None
    min_confidence: float | None = None
    device: str = "auto"
    overwrite: bool = False
    ignore_labels: Sequence[str] = ()
    redact: bool = True
    """For the report's images only."""
    classes: Sequence[str] = ()
    """NAME or NAME=LABEL for each class to score. By default, a multi-class model's own."""
    group: str | None = None
    """A regular expression on frame names, or "folder", for intervals over videos or patients."""
    smoothing: bool = True
    """For videos and sequences."""
    sequences: bool | None = None
    """Whether each directory of frames is also scored as a video. By default, those named like seq12 are."""
    frame_rate: float = DEFAULT_FRAME_RATE
    """The assumed frames per second of sequences."""


def run_evaluation(job: EvaluationJob) -> dict[str, Any]:
    """Write summary.json, the CSV tables and report.html to `job.output`, and return the content of summary.json."""
    videos = [path for path in job.inputs if path.is_file() and detect_media_kind(path) is MediaKind.VIDEO]
    _validate_job(job, len(videos))
    with open_output_directory(job.output, "evaluate", overwrite=job.overwrite) as output:
        if not output.has_manifest and (job.output / storage.SUMMARY_FILENAME).exists():
            output.adopt_files(OUTPUT_NAMES)
        inputs = [*job.inputs, *filter(None, [job.truth])]
        output.check_files(OUTPUT_NAMES, inputs)
        summary, evaluations = _score_inputs(job, videos)
        output.prepare_files(OUTPUT_NAMES, inputs)
        write_evaluation(job, summary, evaluations)
    return summary


def write_evaluation(job: EvaluationJob, summary: Mapping[str, Any], evaluations: Mapping[str, Evaluation]) -> None:
    """Write those OUTPUT_NAMES that apply to `job.output`, and log the datasets' warnings."""
    curves = {}
    if evaluations and job.protocol == STANDARD.name:
        settings = summary["source"].get("classes", {})
        curves = compute_operating_curves(evaluations, {name: settings[name]["min_confidence"] for name in settings})
        storage.write_operating_points(job.output / storage.OPERATING_POINTS_FILENAME, curves)
        storage.write_findings(job.output / storage.PER_FINDING_FILENAME, evaluations)
    write_evaluation_report(job.output / storage.REPORT_FILENAME, summary, evaluations, curves, redact=job.redact)
    tables = {name: evaluation.table for name, evaluation in evaluations.items()}
    storage.write_tables(job.output / storage.PER_IMAGE_FILENAME, tables, job.protocol)
    storage.write_record(job.output / storage.SUMMARY_FILENAME, summary)  # last: it marks completion
    for name, evaluation in evaluations.items():
        for warning in evaluation.summary["warnings"]:
            logger.warning("Warning: %s: %s", name, warning)


def _validate_job(job: EvaluationJob, video_count: int) -> None:
    has_override, has_dataset = (job.threshold, job.min_confidence) != (None, None), len(job.inputs) > video_count
    if (job.model is None) == (job.predictions is None):
        raise UsageError("Give either --model (such as --model lite) or --predictions DIR.")
    if job.model is None and (job.sweep or has_override or video_count):
        raise UsageError("--sweep, --threshold, --min-confidence and videos need --model, not --predictions.")
    if get_protocol(job.protocol) is not STANDARD and (has_override or not has_dataset):
        raise UsageError(
            f"The {job.protocol} protocol has its own thresholds, and is for images. "
            "Use the standard one with --threshold, --min-confidence or videos."
        )
    if job.sequences and (job.model is None or not has_dataset):
        raise UsageError("--sequences needs --model and a dataset of images.")
    if not 0 < job.frame_rate < math.inf:
        raise UsageError(f"--frame-rate must be above 0, got {job.frame_rate}.")
    if job.truth and video_count != 1:
        raise UsageError(f"--truth needs exactly one video file, got {video_count}.")
    if job.group and not has_dataset:
        raise UsageError("--group needs a dataset of images.")
    if job.sweep and not has_dataset:
        raise UsageError("--sweep needs a dataset of images.")
    if job.sweep:
        require_extra("train", "--sweep")


def _score_inputs(job: EvaluationJob, videos: list[Path]) -> tuple[dict[str, Any], dict[str, Evaluation]]:
    predictor = None
    if job.model is not None:
        predictor = load(job.model, device=job.device, threshold=job.threshold, min_confidence=job.min_confidence)
    classes, protocol = select_classes(predictor, job.classes, job.labels), get_protocol(job.protocol)
    if videos and len(classes.names) > 1:
        raise UsageError(
            f"A video is scored for one class, not for {format_list(classes.names)}. "
            f"Name the class of its boxes or masks, as in --classes {classes.names[-1]}."
        )
    paths = [path for path in job.inputs if path not in videos]
    datasets = open_scored_datasets(paths, classes, job.labels, job.ignore_labels, open_path_or_workspace)
    keys, warnings = assign_group_keys(datasets, job.group)
    groups = {dataset.name: get_group_labels(dataset, keys) for dataset in datasets}
    for warning in warnings:
        logger.warning("Warning: %s", warning)
    evaluations, video_scores = {}, {}
    if job.predictions is not None:
        description = {"name": job.predictions.resolve().name, "predictions": str(job.predictions)}
        sources = [DirectorySource(job.predictions, data, classes, is_shared=len(datasets) > 1) for data in datasets]
        for dataset, source in zip(datasets, sources, strict=True):
            evaluations[dataset.name] = score_dataset(dataset, source, protocol, groups[dataset.name])
    elif predictor is not None:
        truths = [open_ground_truth(video, job.truth, classes.labels[0], job.ignore_labels) for video in videos]
        description = describe_model(str(job.model), predictor, classes)
        for dataset in datasets:
            evaluations[dataset.name] = score_dataset(
                dataset, ModelSource(predictor, classes), protocol, groups[dataset.name]
            )
            if job.sweep:
                evaluations[dataset.name].summary["sweep"] = run_sweep(
                    dataset, predictor, classes, groups[dataset.name]
                )
        video_scores = _score_videos(job, predictor, classes, list(zip(videos, truths, strict=True)), datasets)
    return create_summary(job, classes, description, evaluations) | video_scores, evaluations


def _score_videos(
    job: EvaluationJob,
    predictor: Predictor,
    classes: ScoredClasses,
    videos: Sequence[tuple[Path, VideoGroundTruth]],
    datasets: Sequence[Dataset],
) -> dict[str, Any]:
    """Return the keys of summary.json for `videos` and for the sequences in `datasets`."""
    entries: dict[str, dict[str, Any]] = {}
    scorers: list[VideoScorer] = []

    def add_entry(name: str, scorer: VideoScorer, truth_name: str, frame_rate: float | None) -> None:
        entries[name] = {"truth": truth_name, "assumed_frame_rate": frame_rate} | scorer.compute_entry()
        scorers.append(scorer)

    for name, (video, truth) in zip(get_unique_names([video for video, _ in videos]), videos, strict=True):
        with closing(predictor.stream(video, restore=False, smoothing=job.smoothing)) as results:
            add_entry(name, score_video(results, truth, *classes.model_indices), truth.path.name, None)
    has_sequences = job.protocol == STANDARD.name if job.sequences is None else job.sequences
    for dataset in datasets if has_sequences else ():
        for name, samples in find_sequences(dataset, accepts_any_name=bool(job.sequences)).items():
            class_scorers = score_sequence(
                name, samples, predictor, classes.model_indices, frame_rate=job.frame_rate, smoothing=job.smoothing
            )
            for class_name, scorer in zip(classes.names, class_scorers, strict=True):
                label = f"{name} ({class_name})" if len(classes.names) > 1 else name
                add_entry(label, scorer, dataset.name, job.frame_rate)
    is_pooled = len(scorers) > 1 and len(classes.names) == 1
    return {"videos": entries, "all_videos": pool_scores(scorers) if is_pooled else None}


def create_summary(
    job: EvaluationJob, classes: ScoredClasses, source: Mapping[str, Any], evaluations: Mapping[str, Evaluation]
) -> dict[str, Any]:
    """Return the content of summary.json, with no videos. `source` describes the model or the predictions."""
    return {
        "protocol": job.protocol,
        "source": source,
        "labels": list(job.labels),
        "classes": list(classes.items),
        "ignore_labels": list(job.ignore_labels),
        "group": job.group,
        "bootstrap": dict(BOOTSTRAP_SETTINGS),
        "datasets": {name: evaluation.summary for name, evaluation in evaluations.items()},
        "smoothing": job.smoothing,
        "videos": {},
        "all_videos": None,
    }
