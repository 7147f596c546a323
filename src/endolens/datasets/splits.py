"""Seeded splits that keep each group of frames together: training and validation, or cross-validation folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from endolens.core.errors import UsageError
from endolens.core.names import format_list
from endolens.datasets.groups import GroupKey, assign_group_keys
from endolens.datasets.hashes import find_near_duplicates, pack_hashes
from endolens.datasets.samples import Dataset, Sample


@dataclass(frozen=True)
class Split:
    """The result of `split`."""

    train: list[Sample]
    validation: list[Sample]
    warnings: list[str]


def split(
    datasets: Sequence[Dataset],
    share: float = 0.1,
    seed: int = 0,
    group: str | None = None,
    hashes: Mapping[Sample, bytes] | None = None,
) -> Split:
    """Split `datasets` into training and validation samples. The result depends only on `seed` and the frame names.

    Args:
        datasets: From `open_datasets`.
        share: The approximate fraction of each dataset's labelled frames to hold out.
        seed: Selects the frames.
        group: See `assign_group_keys`. A group stays in one subset even if it spans datasets.
        hashes: From `check_datasets`. Near-duplicates across the two subsets then give a warning.
    """
    keys, warnings = assign_group_keys(datasets, group)
    result = split_groups(datasets, keys, share, seed)
    leak_warnings = list_leak_warnings(result.train, result.validation, hashes) if hashes else []
    return Split(result.train, result.validation, warnings + result.warnings + leak_warnings)


def split_groups(datasets: Sequence[Dataset], keys: Mapping[Sample, GroupKey], share: float, seed: int) -> Split:
    """As `split`, given the group key of each sample of `datasets`."""
    if not 0 <= share < 1:
        raise UsageError(f"The validation share must be >= 0 and < 1, got {share}.")
    samples, warnings = [sample for dataset in datasets for sample in dataset.samples], []
    is_held_out: dict[GroupKey, bool] = {}
    for dataset in datasets:
        sizes = Counter(keys[sample] for sample in dataset.samples if sample.is_labelled)
        _select_validation_groups(sizes, share, seed, is_held_out)
        if share and sizes and not any(is_held_out[key] for key in sizes):
            warnings.append(f"{dataset.name} has too few frames or groups to give any to validation.")
    validation = [sample for sample in samples if sample.is_labelled and is_held_out[keys[sample]]]
    # Unlabelled frames of a held-out video would leak it, so they are in neither subset.
    train = [sample for sample in samples if not is_held_out.get(keys[sample])]
    return Split(train, validation, warnings)


def assign_folds(
    keys: Mapping[Sample, GroupKey], strata: Mapping[Sample, Hashable], fold_count: int, seed: int
) -> dict[GroupKey, int]:
    """Return the fold, from 1, of each group that has a sample in `strata`. Each stratum is spread evenly.

    Groups are taken from the largest to the smallest, and each joins the fold that holds the least of its strata.

    Raises:
        UsageError: If there are fewer groups than `fold_count`.
    """
    indices = {stratum: index for index, stratum in enumerate(dict.fromkeys(strata.values()))}
    counts = defaultdict[GroupKey, np.ndarray](lambda: np.zeros(len(indices)))
    for sample, stratum in strata.items():
        counts[keys[sample]][indices[stratum]] += 1
    if len(counts) < fold_count:
        raise UsageError(
            f"{fold_count} folds need {fold_count} groups, but the {len(strata)} labelled frames form {len(counts)}, "
            "counting groups that share a near-duplicate frame as one. Lower --folds, or check --group."
        )
    totals, fold_counts, folds = sum(counts.values()), np.zeros((fold_count, len(indices))), {}
    for key in sorted(_shuffle_keys(counts, seed), key=lambda key: -counts[key].sum()):
        index = int(np.lexsort((fold_counts.sum(axis=1), fold_counts @ (counts[key] / totals)))[0])
        fold_counts[index] += counts[key]
        folds[key] = index + 1
    return folds


def list_leak_warnings(
    train: Sequence[Sample], validation: Sequence[Sample], hashes: Mapping[Sample, bytes]
) -> list[str]:
    """Return a warning if, by `hashes`, frames of `validation` are near-duplicates of frames of `train`."""
    training_hashes = pack_hashes(hashes[sample] for sample in train)
    flags = find_near_duplicates([hashes[sample] for sample in validation], training_hashes)
    if not (names := [sample.name for sample, is_duplicate in zip(validation, flags, strict=True) if is_duplicate]):
        return []
    return [
        f"{len(names)} of {len(validation)} validation frames are near-duplicates of training frames "
        f"({format_list(names, 5)}), so validation scores will be too high. Group the split by video or patient."
    ]


def _select_validation_groups(
    sizes: Mapping[GroupKey, int], fraction: float, seed: int, is_held_out: dict[GroupKey, bool]
) -> None:
    """Hold out groups in seeded order while each brings the count nearer `fraction`. One stays for training."""
    target_count = fraction * sum(sizes.values())
    frame_count = sum(size for key, size in sizes.items() if is_held_out.get(key))
    remaining_count = sum(not is_held_out.get(key) for key in sizes)
    undecided = _shuffle_keys((key for key in sizes if key not in is_held_out), seed)
    for key in undecided:
        is_held_out[key] = remaining_count > 1 and frame_count + sizes[key] / 2 <= target_count
        frame_count += sizes[key] * is_held_out[key]
        remaining_count -= is_held_out[key]
    if fraction and not frame_count and undecided and remaining_count > 1:
        is_held_out[min(undecided, key=sizes.__getitem__)] = True


def _shuffle_keys(keys: Iterable[GroupKey], seed: int) -> list[GroupKey]:
    return sorted(keys, key=lambda key: hashlib.sha256(ascii((seed, key.name)).encode()).digest())
