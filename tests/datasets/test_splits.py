from pathlib import Path

import cv2
import numpy as np
import pytest

from endolens.core.errors import EndolensError, UsageError
from endolens.datasets.folder import Dataset, Sample, open_dataset
from endolens.datasets.hashes import MAX_HAMMING_DISTANCE, compute_frame_hash, find_near_duplicates, pack_hashes
from endolens.datasets.samples import EmptyAnnotation
from endolens.datasets.splits import split
from endolens.media.images import read_image

VIDEOS = [f"v{video}/case{video // 2}_{number}" for video in range(10) for number in range(10)]


def make_dataset(names, labelled=True):
    return Dataset(
        "set", Path(), [Sample(name, Path(name), EmptyAnnotation(Path()) if labelled else None) for name in names]
    )


def get_names(samples):
    return {sample.name for sample in samples}


def test_split_depends_only_on_seed_and_names():
    first = split([make_dataset(VIDEOS)], 0.2, seed=1)
    assert (len(first.train), len(first.validation)) == (80, 20)
    assert get_names(first.validation) == get_names(split([make_dataset(VIDEOS[::-1])], 0.2, seed=1).validation)
    assert get_names(first.validation) != get_names(split([make_dataset(VIDEOS)], 0.2, seed=2).validation)


@pytest.mark.parametrize(
    ("group", "part"), [("folder", slice(2)), (r"case\d+", slice(3, 8)), (r"e(\d+)_.", slice(3, 8))]
)
@pytest.mark.parametrize("seed", range(4))
def test_groups_stay_in_one_subset_across_datasets(group, part, seed):
    result = split(
        [make_dataset(VIDEOS[::2]), make_dataset(VIDEOS[1::2]), make_dataset(VIDEOS, labelled=False)], 0.2, seed, group
    )
    assert len(result.validation) == 20
    assert not {name[part] for name in get_names(result.train)} & {name[part] for name in get_names(result.validation)}


@pytest.mark.parametrize(
    ("count", "fraction", "validation_count"), [(1, 0.5, 0), (2, 0.01, 1), (3, 0.99, 2), (9, 0, 0)]
)
def test_small_dataset_split_sizes(count, fraction, validation_count):
    result = split([make_dataset(VIDEOS[:count])], fraction)
    assert (len(result.validation), len(result.train), bool(result.warnings)) == (
        validation_count,
        count - validation_count,
        count == 1,
    )


def test_frames_without_a_group():
    assert "frame by frame" in split([make_dataset(VIDEOS), make_dataset("abc")], group="folder").warnings[0]
    for frames, group in (([*VIDEOS, "a"], "folder"), (VIDEOS, "patient"), (VIDEOS, "(")):
        with pytest.raises(UsageError):
            split([make_dataset(frames)], group=group)


def test_near_duplicates_across_subsets_give_a_warning(make_frame):
    videos = make_dataset(VIDEOS)
    hashes = {
        sample: compute_frame_hash(make_frame(int(sample.name[1])) + int(sample.name[-1]) // 3)
        for sample in videos.samples
    }
    assert "10 of 10 validation frames are near-duplicates" in split([videos], hashes=hashes).warnings[0]
    assert not split([videos], group="folder", hashes=hashes).warnings


def test_hashes_match_after_reencoding_resizing_and_padding(make_frame, save_image):
    original = make_frame(1, 300, 400)
    copies = [
        read_image(save_image("a.jpg", original, quality=40)),
        cv2.resize(original, (224, 224)),
        np.pad(original, ((30, 30), (200, 10), (0, 0))),
        np.pad(np.pad(original, ((20, 20), (60, 9), (0, 0)), constant_values=20), ((0, 0), (150, 150), (0, 0))),
    ]
    others = [make_frame(seed) for seed in range(2, 30)] + [np.zeros((1, 1, 3), np.uint8)]
    packed = pack_hashes(map(compute_frame_hash, [original, np.zeros_like(original)]))
    assert find_near_duplicates(list(map(compute_frame_hash, copies + others)), packed) == [True] * 4 + [False] * 29


def test_packed_hashes():
    edge, beyond = (
        (2**bits - 1 << 40 ^ 2**128 - 1).to_bytes(16) for bits in (MAX_HAMMING_DISTANCE, MAX_HAMMING_DISTANCE + 1)
    )
    assert find_near_duplicates([edge, beyond], pack_hashes([b"\xff" * 16])) == [True, False]
    assert find_near_duplicates([edge], "") == find_near_duplicates([edge], pack_hashes([])) == [False]
    assert find_near_duplicates([], pack_hashes([edge])) == []
    with pytest.raises(EndolensError, match="damaged"):
        find_near_duplicates([edge], pack_hashes([edge])[:-5])


def test_common_inset_gives_no_hash_match(real_data_directory):
    polyps, others = (
        open_dataset(real_data_directory / "train" / name).samples[:120] for name in ("kvasir", "polyp-free")
    )
    hashes = [[compute_frame_hash(read_image(sample.image)) for sample in samples] for samples in (polyps, others)]
    assert not any(find_near_duplicates(hashes[0], pack_hashes(hashes[1])))
