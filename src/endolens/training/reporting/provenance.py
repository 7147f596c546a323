"""What a model file records about its training. Model files are shared, so nothing here is a path."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from endolens.datasets.formats.shapes.annotation import ShapeAnnotation
from endolens.datasets.hashes import find_near_duplicates, pack_hashes, unpack_hashes
from endolens.datasets.labels import parse_values
from endolens.datasets.public.catalogue import PUBLIC_SETS, PUBLIC_SOURCES
from endolens.datasets.samples import Dataset
from endolens.modelfile.architectures import BUNDLED_MODELS
from endolens.modelfile.info import ClassSpec, ModelInfo, TrainingDataset, TrainingInfo
from endolens.models.storage import describe
from endolens.training.calibration import OperatingPoint
from endolens.training.checkpoint import TrainingState
from endolens.training.config.job import TrainingJob
from endolens.training.data.splits import DataSplits
from endolens.training.setup import PARENT_OPTIONS, TrainingSetup
from endolens.training.validation import get_metric_key

_POLYP_DATASET = re.compile("polyp|kvasir|clinic.?db|colon.?db|(?<![a-z])etis|^cvc|bkai", re.IGNORECASE)
_GENERIC_DIRECTORY = re.compile(r"train(ing)?(.?(data)?set)?|data(sets?)?|images|annotations", re.IGNORECASE)
_ORIGIN_PREFIXES = {"own": "", "init": "through its starting weights: ", "teacher": "through its teacher: "}


def create_identity(job: TrainingJob, setup: TrainingSetup, splits: DataSplits, batch_size: int) -> dict[str, Any]:
    """Return what must not change when a run is resumed. `batch_size` is the total over all devices."""
    parents: dict[str, Any] = dict.fromkeys(PARENT_OPTIONS)
    for option, info in setup.parents.items():
        parents[option] = {"architecture": info.architecture}
        if getattr(job, option) not in BUNDLED_MODELS:  # a release can replace the bundled weights
            parents[option]["method"] = info.training.method
    return {
        "architecture": setup.architecture,
        **parents,
        "from_scratch": job.from_scratch,
        "classes": job.classes,
        "labels": job.label,
        "ignore_labels": job.ignore_label,
        "recipe": setup.recipe.model_dump(mode="json", exclude={"machine"}),
        "dataset_fingerprint": splits.compute_fingerprint(),
        "global_batch_size": batch_size,
    }


def create_initial_info(job: TrainingJob, setup: TrainingSetup, splits: DataSplits) -> ModelInfo:
    """Return the metadata that is known before the first step."""
    sources = {splits.datasets[sample].name: splits.datasets[sample] for sample in splits.train}
    terms = [job.terms, *(text for dataset in sources.values() for text in get_public_terms(dataset))]
    terms += [parent.training.terms for parent in setup.parents.values()]
    datasets = _list_datasets(setup, splits)
    training = TrainingInfo(
        data=_format_datasets(datasets),
        datasets=datasets,
        method=_format_method(job, setup),
        terms="; ".join(dict.fromkeys(filter(None, terms))),
        recipe=setup.recipe.model_dump(mode="json"),
        frame_hashes=pack_hashes([*(splits.hashes[sample] for sample in splits.train), *_list_parent_hashes(setup)]),
    )
    classes = [ClassSpec(name=name) for name in job.class_names or [_infer_target_name(job, setup, splits)]]
    return describe(setup.architecture, setup.network, setup.recipe.data.size, classes=classes, training=training)


def update_info(info: ModelInfo, state: TrainingState, batch_size: int, validation_frame_count: int) -> ModelInfo:
    """Return `info` with the step count, the metrics and the operating points of the best weights so far."""
    metrics = {name: value for name, value in state.best_validation.items() if name not in ("progress", "seconds")}
    classes = []
    for spec in info.classes:
        keys = {field: get_metric_key(field, spec.name, len(info.classes)) for field in OperatingPoint._fields}
        classes.append(
            spec.model_copy(update={field: metrics.pop(key) for field, key in keys.items() if key in metrics})
        )
    method = f"{info.training.method}; {state.step} steps of {batch_size} frames at {info.input_size} pixels"
    if state.progress < 1:
        method += f", unfinished at {state.progress:.0%} of its schedule"
    validation = metrics | {"frames": validation_frame_count} if validation_frame_count else {}
    training = info.training.model_copy(update={"method": method, "validation": validation})
    return info.replace(classes=classes, training=training)


def get_public_terms(dataset: Dataset) -> list[str]:
    """Return the terms of use of a public dataset, which is recognised by its directory's and its frames' names."""
    names = {sample.name for sample in dataset.samples}
    for public in PUBLIC_SETS.values():
        if public.name.endswith(f"/{dataset.directory.name}") and not names.isdisjoint(public.read_frame_names()):
            sources = [source for key, source in PUBLIC_SOURCES.items() if public.uses_source(key) and key != "pranet"]
            return [f"{source.title}: {source.terms}" for source in sources]
    return []


def list_inherited_leak_warnings(setup: TrainingSetup, splits: DataSplits) -> list[str]:
    """Return a warning if the initial weights or the teacher were trained on validation frames."""
    hashes = [splits.hashes[sample] for sample in splits.validation]
    leak_count = sum(find_near_duplicates(hashes, pack_hashes(_list_parent_hashes(setup))))
    warning = (
        f"the starting weights or the teacher were trained on {leak_count} of the {len(hashes)} validation frames, so "
        "validation scores will be too high. Give --validation a dataset that they were not trained on."
    )
    return [warning] if leak_count else []


def _infer_target_name(job: TrainingJob, setup: TrainingSetup, splits: DataSplits) -> str:
    """From --target, else the names in --label, else the teacher, else the first dataset's only class or directory."""
    if job.target:
        return job.target
    if job.label and not parse_values(job.label):
        return " or ".join(job.label)
    if teacher := setup.parents.get("teacher"):
        return teacher.target
    sample = next(each for each in splits.train if each not in splits.empty)
    names, directory = splits.datasets[sample].category_names, splits.datasets[sample].directory.resolve()
    if isinstance(sample.annotation, ShapeAnnotation) and len(names) == 1 and not names[0].isdecimal():
        return names[0]  # a workspace accepts only a model with its own class names
    name = directory.parent.name if _GENERIC_DIRECTORY.fullmatch(directory.name) else directory.name
    return "polyp" if _POLYP_DATASET.search(name) else name


def _list_parent_hashes(setup: TrainingSetup) -> list[bytes]:
    return [each for parent in setup.parents.values() for each in unpack_hashes(parent.training.frame_hashes)]


def _list_datasets(setup: TrainingSetup, splits: DataSplits) -> tuple[TrainingDataset, ...]:
    """The run's own datasets, then its parents'. Each is listed once, however many runs it came through."""
    counts = Counter(splits.datasets[sample].name.rpartition("/")[2] for sample in splits.train)
    origins: dict[tuple[str, int | None], Any] = dict.fromkeys(counts.items(), "own")
    for option, parent in setup.parents.items():
        for dataset in parent.training.datasets or [TrainingDataset(name=parent.training.data or "unknown data")]:
            origins.setdefault((dataset.name, dataset.frame_count), option.removesuffix("_encoder"))
    return tuple(TrainingDataset(name=name, frame_count=count, origin=key) for (name, count), key in origins.items())


def _format_datasets(datasets: tuple[TrainingDataset, ...]) -> str:
    clauses = []
    for origin, group in groupby(datasets, lambda dataset: dataset.origin):
        names = (f"{each.name} ({each.frame_count})" if each.frame_count else each.name for each in group)
        clauses.append(_ORIGIN_PREFIXES[origin] + ", ".join(names))
    return "; ".join(clauses)


def _format_method(job: TrainingJob, setup: TrainingSetup) -> str:
    if parent := setup.parents.get("init") or setup.parents.get("init_encoder"):
        stage = "fine-tuned" if job.init else "its encoder reused"
        method = f"{parent.training.method or 'From weights of unknown training'}; then {stage}"
    else:
        source = None if job.from_scratch else setup.network.pretrained_source
        method = f"From {source or 'random weights'}"
    teacher = setup.parents.get("teacher")
    return f"{method}, distilled from {teacher.architecture}" if teacher else method
