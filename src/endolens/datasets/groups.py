"""The video or patient of each frame. Splits keep a group together, and confidence intervals resample it whole."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from endolens.core.errors import UsageError
from endolens.core.names import format_list
from endolens.datasets.hashes import HashIndex
from endolens.datasets.samples import Dataset, Sample

_DIRECTORY_PATTERN = re.compile(
    r"(?<![a-z])(?:(?P<video>seq(?:uence)?|vid(?:eo)?|clip)|case|patient|procedure|exam)[_ -]?\d", re.IGNORECASE
)
"""Each match identifies a group. Only a `video` match implies consecutive frames: a patient's may be stills."""


class GroupKey(NamedTuple):
    """The unit of a split: a group across all datasets, or one frame of one dataset."""

    name: str | tuple[str | None, ...]
    """A name, or the capture groups of a regular expression."""
    dataset_index: int | None = None
    """None for a group."""

    @property
    def label(self) -> str:
        """`name` as text."""
        return self.name if isinstance(self.name, str) else "/".join(part or "" for part in self.name)


def assign_group_keys(
    datasets: Sequence[Dataset], group: str | None, detect_sequences: bool = True
) -> tuple[dict[Sample, GroupKey], list[str]]:
    """Return the key of each sample of `datasets`, in their order, and warnings. Raises UsageError.

    Args:
        datasets: From `open_datasets`.
        group: "folder" (a frame's first subdirectory), or a regular expression whose match in a frame's name, or whose
            capture groups, identify its video or patient. Without it, and in a dataset that it does not match, the
            group is `Sample.group`.
        detect_sequences: Whether a frame with no other group is grouped by a directory such as seq12 or patient_3.
    """
    keys = {
        sample: _get_default_key(sample, index, detect_sequences)
        for index, each in enumerate(datasets)
        for sample in each.samples
    }
    if not group:
        return keys, []
    try:
        pattern = re.compile("^[^/]+(?=/)" if group == "folder" else group)
    except re.error as error:
        raise UsageError(f'The group must be "folder" or a regular expression; {group} is neither ({error}).') from None
    matches = {sample: match for sample in keys if (match := pattern.search(sample.name))}
    cause = "are in no subdirectory" if group == "folder" else f"do not match {group}"
    warnings = []
    for dataset in datasets:
        if names := [sample.name for sample in dataset.samples if sample.is_labelled and sample not in matches]:
            # A dataset of stills may be combined with grouped videos, but a partly grouped dataset is an error.
            if not matches or any(sample in matches for sample in dataset.samples):
                raise UsageError(f"Cannot group {dataset.name}: {len(names)} frames {cause}: {format_list(names, 5)}.")
            if all(keys[sample].dataset_index is not None for sample in dataset.samples):
                warnings.append(f"{dataset.name} is taken frame by frame, since its frames {cause}.")
    return keys | {sample: GroupKey(match.groups() or match[0]) for sample, match in matches.items()}, warnings


def _get_default_key(sample: Sample, dataset_index: int, detect_sequences: bool) -> GroupKey:
    name = sample.group or (_find_group_directory(sample.name) if detect_sequences else None)
    return GroupKey(name) if name else GroupKey(sample.name, dataset_index)


def _find_group_directory(frame_name: str) -> str | None:
    """Return the path of the outermost directory in `frame_name` that is named after a video or patient."""
    match = _DIRECTORY_PATTERN.search(posixpath.dirname(frame_name))
    return frame_name[: frame_name.index("/", match.end())] if match else None


def is_video_directory(path: str) -> bool:
    """Return whether the directory `path` has a part like seq12, video_3 or clip-7."""
    return any(match["video"] for match in _DIRECTORY_PATTERN.finditer(path))


def merge_near_duplicates(keys: Mapping[Sample, GroupKey], hashes: Mapping[Sample, bytes]) -> dict[Sample, GroupKey]:
    """Return `keys`, with all groups that a chain of near-duplicate frames connects under the first one's key."""
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys.values()))}
    labels, frame_hashes = np.array([indices[key] for key in keys.values()]), [hashes[sample] for sample in keys]
    hash_index = HashIndex(frame_hashes)
    for row, frame_hash in enumerate(frame_hashes):
        linked_labels = labels[hash_index.find_matches(frame_hash)]
        if (linked_labels != labels[row]).any():
            labels[np.isin(labels, linked_labels)] = linked_labels.min()
    distinct_keys = list(indices)
    return {sample: distinct_keys[label] for sample, label in zip(keys, labels, strict=True)}


def get_group_labels(dataset: Dataset, keys: Mapping[Sample, GroupKey]) -> list[str] | None:
    """Return the name of the group of each sample of `dataset`, or None if no two samples share one."""
    labels = [keys[sample].label for sample in dataset.samples]
    return labels if len(set(labels)) < len(labels) else None
