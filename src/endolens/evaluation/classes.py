"""Which classes an evaluation scores, and how they are matched by name to a model's and a dataset's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from endolens.core.errors import UsageError
from endolens.core.names import format_list
from endolens.datasets.errors import DatasetError
from endolens.datasets.folder import PathOpener, open_datasets
from endolens.datasets.labels import create_selection, find_names, parse_value
from endolens.datasets.samples import Dataset
from endolens.evaluation.score_table import DEFAULT_CLASS_NAME
from endolens.inference.predictor import Predictor


class ScoredClasses(NamedTuple):
    """The classes of an evaluation. Made by `select_classes`."""

    names: tuple[str, ...]
    items: Sequence[str]
    """The NAME or NAME=LABEL items, given or by default. Empty when one merged target is scored."""
    labels: list[tuple[str, ...]]
    """For each class, the labels that select it in a mask image: values and colours, or what `--label` gave."""
    model_names: tuple[str, ...]
    """All classes of the model. Empty without a model."""
    model_indices: list[int]
    """For each class, its index in the model's output."""


def select_classes(
    predictor: Predictor | None, classes: Sequence[str] = (), labels: Sequence[str] = ()
) -> ScoredClasses:
    """Return `classes`, or by default a multi-class model's own, or else one target made of `labels`.

    Raises:
        UsageError: If `predictor` lacks one of `classes`, or has several classes and `labels` are given.
    """
    model_names = tuple(spec.name for spec in predictor.classes) if predictor else ()
    if not classes and len(model_names) > 1:
        if labels:
            raise UsageError(
                f"The model has the classes {format_list(model_names)}, and --label does not say which to score. "
                f"Name it with --classes instead, as in --classes {model_names[0]}={labels[0]}."
            )
        classes = model_names
    selection = create_selection(labels, classes=classes)
    names = tuple(selection.classes) or model_names or (DEFAULT_CLASS_NAME,)
    matches = [[name] if name in model_names else find_names([name], model_names) for name in names if predictor]
    if missing := [name for name, match in zip(names, matches, strict=False) if not match]:
        raise UsageError(
            f"--classes: the model has no class {format_list(missing)}; it has {format_list(model_names)}. "
            f"To score it against a dataset's class of another name, give --classes {model_names[0]}={missing[0]}."
        )
    values = [tuple(label for label in plane if parse_value(label) is not None) for plane in selection.classes.values()]
    indices = [model_names.index(match[0]) for match in matches]
    return ScoredClasses(names, classes, values or [tuple(labels)], model_names, indices)


def open_scored_datasets(
    paths: Sequence[Path],
    classes: ScoredClasses,
    labels: Sequence[str],
    ignore_labels: Sequence[str],
    opener: PathOpener | None = None,
) -> list[Dataset]:
    """Open `paths` with a mask plane for each of `classes`.

    A single class that is given by name alone is the whole mask of datasets that do not name their classes.
    """
    try:
        return open_datasets(paths, labels, classes=classes.items, ignore_labels=ignore_labels, opener=opener)
    except (UsageError, DatasetError) as error:
        is_bare_name = tuple(classes.items) == classes.names[:1] and not classes.labels[0]
        if is_bare_name and isinstance(error, UsageError) and not _has_class_names(paths, opener):
            return open_datasets(paths, ignore_labels=ignore_labels, opener=opener)
        if len(classes.model_names) < 2 or "--classes" not in str(error):
            raise
        hint = f"The model has the classes {format_list(classes.model_names)}. To score only some, name them"
        raise DatasetError([f"{str(error).rstrip('.')}. {hint}, as in --classes {classes.names[-1]}."]) from None


def _has_class_names(paths: Sequence[Path], opener: PathOpener | None) -> bool:
    # A label map is read only when a label is given.
    datasets = open_datasets(paths, ["255"], defer_problems=True, opener=opener)
    return any(dataset.category_names for dataset in datasets)
