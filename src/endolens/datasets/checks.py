"""Validation of every file in a dataset before a job starts, so that all problems are reported together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.core.parallel import map_in_order
from endolens.core.progress import track_progress
from endolens.datasets.errors import DatasetError
from endolens.datasets.hashes import compute_frame_hash
from endolens.datasets.samples import Dataset, EmptyAnnotation, Sample
from endolens.media.directories import get_natural_sort_key

MaskValues = tuple[Sequence[str], Sequence[str]]
"""The `values` and `matched` of one frame's `Target`."""


@dataclass(frozen=True)
class Survey:
    """The result of `check_datasets`."""

    notes: list[str] = field(default_factory=list)
    """Lines for the user: each dataset's frame counts, the values in its masks, and its own notes."""
    hashes: dict[Sample, bytes] = field(default_factory=dict)
    """The perceptual hash of each frame."""
    empty: set[Sample] = field(default_factory=set)
    """The labelled frames whose mask is empty in every class."""
    boxed: set[Sample] = field(default_factory=set)
    """The frames that have a box without an outline."""


@dataclass
class _SampleCheck:
    sample: Sample
    problems: list[str] = field(default_factory=list)
    hash: bytes = b""
    mask_values: MaskValues = ((), ())
    is_empty: bool = False
    has_boxes: bool = False
    class_names: tuple[str, ...] = ()
    is_orientation_assumed: bool = False
    has_ignored: bool = False
    note: str = ""


def check_datasets(datasets: Sequence[Dataset]) -> Survey:
    """Read every file of `datasets`, and return a summary of them.

    Raises:
        DatasetError: With every unreadable file, size mismatch and label that matches no mask.
    """
    survey = Survey()
    problems = [problem for dataset in datasets for problem in dataset.problems]
    all_values: list[MaskValues] = []
    with track_progress("Checking", sum(map(len, datasets))) as advance:
        for dataset in datasets:
            checks = []
            for check in map_in_order(partial(_check_sample, class_names=dataset.class_names), dataset.samples):
                checks.append(check)
                problems += dict.fromkeys(check.problems)
                advance(1)
            survey.hashes.update({check.sample: check.hash for check in checks if check.hash})
            survey.empty.update(check.sample for check in checks if check.is_empty)
            survey.boxed.update(check.sample for check in checks if check.has_boxes)
            mask_values = [check.mask_values for check in checks]
            try:
                notes = _list_notes(dataset, checks) + list_value_notes(dataset, mask_values)
                survey.notes.extend(f"{dataset.name}: {note}" for note in notes)
                all_values += mask_values
            except DatasetError as error:
                problems += error.problems
    try:
        check_labels_matched(datasets, all_values)
    except DatasetError as error:
        problems += error.problems
    if problems:
        raise DatasetError(problems)
    return survey


def check_labels_matched(datasets: Sequence[Dataset], mask_values: Sequence[MaskValues]) -> None:
    """Raise DatasetError if a label of `datasets` is in no frame, by the `mask_values` of all their frames."""
    counts, matched = _count_values(mask_values)
    names = dict.fromkeys(name for dataset in datasets for name in dataset.category_names)
    for dataset in datasets:
        unmatched = [label for label in dataset.labels if label not in matched]
        if unmatched and (counts or (names and dataset.class_names and not dataset.problems)):
            choices = f"; the datasets define {format_list(names, 100)}" if names else ""
            cause = f"{dataset.selection.option} {format_list(unmatched)} is in no mask"
            raise DatasetError([f"{cause}; {_format_counts(counts)}{choices}"])


def list_value_notes(dataset: Dataset, mask_values: Sequence[MaskValues]) -> list[str]:
    """Return a note on the values in `dataset`'s masks. Raises DatasetError if its labels match none of them."""
    counts, matched = _count_values(mask_values)
    labels, summary = format_list(dataset.labels), _format_counts(counts)
    if not (dataset.labels and counts):
        return [f"{summary}; all are the target, unless --label or --classes selects some"] if len(counts) > 1 else []
    if not matched:
        raise DatasetError([f"{dataset.directory}: {dataset.selection.option} {labels} is in no mask; {summary}"])
    if dataset.class_names:
        absent = [name for name, group in dataset.selection.classes.items() if matched.isdisjoint(group)]
        return [summary + (f"; no frame has the class {format_list(absent)}" if absent else "")]
    return [f"{summary}; the target is {labels}"]


def list_annotation_notes(dataset: Dataset, target_notes: Sequence[str], ignored_count: int) -> list[str]:
    """Summarise each sample's `Target.note`, and the `ignored_count` samples that have ignored pixels."""
    names = defaultdict(list)
    for sample, note in zip(dataset.samples, target_notes, strict=True):
        names[note].append(sample.name)
    notes = [f"{note}: {format_list(sample_names, 5)}" for note, sample_names in names.items() if note]
    if ignored_count:
        notes.append(f"{ignored_count} frames have ignored pixels, which count in no loss or metric")
    elif dataset.ignore_labels:
        notes.append(f"--ignore-label {format_list(dataset.ignore_labels)} is in no mask")
    return notes


def _check_sample(sample: Sample, class_names: Sequence[str]) -> _SampleCheck:
    check = _SampleCheck(sample)
    try:
        (height, width), orientation = header = sample.read_header()
        is_ambiguous = orientation in (2, 3, 4) or (header.is_transposed and height == width)
        check.is_orientation_assumed = is_ambiguous and not isinstance(sample.annotation, EmptyAnnotation | None)
        check.hash = compute_frame_hash(sample.read_images()[0])
    except FileError as error:
        check.problems.append(str(error))
    try:
        if sample.is_labelled:
            target = sample.read_target()
            check.mask_values, check.note = (target.values, target.matched), target.note
            check.is_empty, check.has_ignored = not (target.boxes or target.mask.any()), target.ignored is not None
            check.has_boxes = bool(target.boxes)
            boxed = {each.class_index for each in target.boxes}
            check.class_names = tuple(
                name for index, name in enumerate(class_names) if index in boxed or target.mask[index].any()
            )
    except FileError as error:
        check.problems.append(str(error))
    return check


def _list_notes(dataset: Dataset, checks: Sequence[_SampleCheck]) -> list[str]:
    counts = {
        "frames": len(dataset),
        "with an empty mask": sum(check.is_empty for check in checks),
        "unlabelled": sum(not sample.is_labelled for sample in dataset.samples),
        "with a clean frame": sum(sample.clean is not None for sample in dataset.samples),
    }
    notes = [", ".join(f"{count} {kind}" for kind, count in counts.items() if count), *dataset.notes]
    if dataset.class_names:
        frame_counts = Counter(name for check in checks for name in check.class_names)
        notes.insert(
            1, "frames per class: " + ", ".join(f"{name} ({frame_counts[name]})" for name in dataset.class_names)
        )
    if rotated := [check.sample.name for check in checks if check.is_orientation_assumed]:
        notes.append(f"an EXIF tag rotates {format_list(rotated, 5)}; their masks are assumed to be upright")
    ignored_count = sum(check.has_ignored for check in checks)
    return notes + list_annotation_notes(dataset, [check.note for check in checks], ignored_count)


def _count_values(mask_values: Sequence[MaskValues]) -> tuple[Counter[str], set[str]]:
    """Return the number of frames that hold each value, and the labels that matched in any frame."""
    counts = Counter(value for values, _ in mask_values for value in values)
    return counts, {label for _, matched in mask_values for label in matched}


def _format_counts(counts: Counter[str]) -> str:
    values = sorted(counts, key=get_natural_sort_key)
    return f"the masks hold {format_list(f'{value} (in {counts[value]})' for value in values) or 'only background'}"
