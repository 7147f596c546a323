"""The folds of a cross-validation, and the frames that each fold's run may see."""

from dataclasses import dataclass, replace
from pathlib import Path

from endolens.core.files import open_csv_writer
from endolens.datasets.groups import GroupKey, assign_group_keys, merge_near_duplicates
from endolens.datasets.samples import Dataset, Sample
from endolens.datasets.splits import assign_folds
from endolens.training.config.recipe import Recipe
from endolens.training.data.splits import TrainingData


@dataclass(frozen=True)
class Folds:
    """Made by `create_folds`."""

    data: TrainingData
    """Its `keys` cover the `held_out` datasets too, and join the groups that share a near-duplicate frame."""
    datasets: list[Dataset]
    """The datasets to score, each with its frames in the order of their folds."""
    numbers: dict[GroupKey, int]
    """The fold, from 1, of each group that has a frame to score."""

    def get_number(self, sample: Sample) -> int:
        """Return the fold of `sample`, or 0 if every run may use it."""
        return self.numbers.get(self.data.keys[sample], 0)

    def exclude_fold(self, number: int) -> TrainingData:
        """Return the data without any frame of that fold's groups, be it labelled, unlabelled or for validation."""

        def filter_samples(dataset: Dataset) -> Dataset:
            return replace(dataset, samples=[sample for sample in dataset.samples if self.get_number(sample) != number])

        held_out = [dataset for dataset in map(filter_samples, self.data.held_out) if dataset.samples]
        return replace(self.data, datasets=list(map(filter_samples, self.data.datasets)), held_out=held_out)

    def write_csv(self, path: Path) -> None:
        """Write each scored frame's dataset, name, group and fold."""
        with open_csv_writer(path, ("dataset", "frame", "group", "fold")) as write_row:
            for dataset in self.datasets:
                for sample in dataset.samples:
                    write_row((dataset.name, sample.name, self.data.keys[sample].label, self.get_number(sample)))


def create_folds(data: TrainingData, dataset_count: int, fold_count: int, recipe: Recipe) -> Folds:
    """Divide the groups of the first `dataset_count` datasets of `data` among `fold_count` folds. Raises UsageError.

    Each dataset's frames with and without the target are spread as evenly as the groups allow.
    """
    settings, scored = recipe.validation, data.datasets[:dataset_count]
    keys, _ = assign_group_keys([*data.datasets, *data.held_out], settings.group, settings.detect_sequences)
    keys = merge_near_duplicates(keys, data.survey.hashes)
    strata = {sample: (dataset.name, sample in data.survey.empty) for dataset in scored for sample in dataset.samples}
    numbers = assign_folds(keys, strata, fold_count, recipe.seed)
    datasets = [replace(each, samples=sorted(each.samples, key=lambda s: numbers[keys[s]])) for each in scored]
    return Folds(replace(data, keys=keys), datasets, numbers)
