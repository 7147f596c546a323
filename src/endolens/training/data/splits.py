"""A job's datasets: opened, checked, and split into training and validation frames."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endolens.core.errors import EndolensError, make_unknown_name_error
from endolens.core.files import open_csv_writer
from endolens.core.names import get_unique_names
from endolens.datasets.checks import Survey, check_datasets
from endolens.datasets.folder import PathOpener, open_datasets
from endolens.datasets.groups import GroupKey, assign_group_keys
from endolens.datasets.samples import Dataset, Sample
from endolens.datasets.splits import list_leak_warnings, split_groups
from endolens.training.config.job import TrainingJob
from endolens.training.config.recipe import Recipe


@dataclass(frozen=True)
class DataSplits:
    train: list[Sample]
    validation: list[Sample]
    weights: NDArray[np.float64]
    """The relative sampling frequency of each training frame."""
    datasets: dict[Sample, Dataset]
    hashes: dict[Sample, bytes]
    empty: set[Sample]
    """The frames whose mask marks nothing."""
    notes: list[str]
    warnings: list[str]

    def compute_fingerprint(self) -> str:
        """Return a hash that changes if a frame is added, replaced or moved between splits, but not with its path."""
        splits = (self.train, self.validation)
        frames = [[(sample.name, sample.is_labelled, self.hashes[sample]) for sample in each] for each in splits]
        return hashlib.sha256(ascii(frames).encode()).hexdigest()[:8]

    def write_csv(self, path: Path) -> None:
        """Write each frame's dataset, name and split."""
        with open_csv_writer(path, ("dataset", "frame", "side")) as write_row:
            for split_name, samples in (("train", self.train), ("validation", self.validation)):
                for sample in samples:
                    write_row((self.datasets[sample].name, sample.name, split_name))


@dataclass(frozen=True)
class TrainingData:
    """A job's opened and checked datasets, before they are split."""

    datasets: list[Dataset]
    """Those of `job.datasets`, then those of `job.unlabelled`."""
    held_out: list[Dataset]
    """Those of `job.validation`."""
    survey: Survey
    keys: Mapping[Sample, GroupKey]
    """The group of each sample of `datasets`."""
    warnings: list[str]


def load_training_data(job: TrainingJob, recipe: Recipe, opener: PathOpener | None = None) -> TrainingData:
    """Open, check and group the datasets of `job`. `opener` is that of `open_datasets`."""
    names = get_unique_names([*job.datasets, *job.unlabelled])
    get_unique_names([*job.datasets, *job.unlabelled, *job.validation])  # refuses a directory that has two roles
    for name in recipe.data.weights:
        if name not in names:
            raise make_unknown_name_error("dataset in data.weights", name, names)
    # With defer_problems, check_datasets reports all problems at once.
    open_all = partial(
        open_datasets,
        labels=job.label,
        classes=job.classes,
        ignore_labels=job.ignore_label,
        defer_problems=True,
        opener=opener,
    )
    opened = [*open_all(job.datasets), *open_all(job.unlabelled, unlabelled=True)]
    datasets = [replace(dataset, name=name) for dataset, name in zip(opened, names, strict=True)]
    held_out = open_all(job.validation)
    survey = check_datasets([*datasets, *held_out])
    keys, warnings = assign_group_keys(datasets, recipe.validation.group, recipe.validation.detect_sequences)
    return TrainingData(datasets, held_out, survey, keys, warnings)


def split_training_data(data: TrainingData, job: TrainingJob, recipe: Recipe) -> DataSplits:
    """Split `data`. Its `held_out` datasets, if any, replace the random split."""
    datasets, held_out, survey = data.datasets, data.held_out, data.survey
    splits = split_groups(datasets, data.keys, 0 if held_out else recipe.validation.share, recipe.seed)
    validation = splits.validation + [sample for dataset in held_out for sample in dataset.samples]
    if not job.teacher and survey.empty.issuperset(splits.train):
        raise EndolensError(
            "No training frame has anything marked in its mask. Check the masks, and --label or --classes."
        )
    warnings = data.warnings + splits.warnings + list_leak_warnings(splits.train, validation, survey.hashes)
    if not validation:
        warnings.append("There are no validation frames, so the last weights are kept, with the default threshold.")
    elif survey.empty.issuperset(validation):
        raise EndolensError("No validation frame shows the target. Hold out more with --validation-share, or none.")
    if boxed_count := len(survey.boxed.intersection(validation)):
        warnings.append(
            f"{boxed_count} of the {len(validation)} validation frames have boxes. Their Dice covers only the centre "
            "of each box and the background, so it does not measure outlines. Use endolens evaluate for detection."
        )
    sources = {sample: dataset for dataset in (*datasets, *held_out) for sample in dataset.samples}
    weights = np.array([recipe.data.weights.get(sources[sample].name, 1.0) for sample in splits.train], float)
    return DataSplits(splits.train, validation, weights, sources, survey.hashes, survey.empty, survey.notes, warnings)
