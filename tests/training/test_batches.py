from contextlib import closing

import numpy as np
import pytest
import torch

from endolens.datasets.folder import open_dataset
from endolens.training.config.loading import build_recipe, read_config
from endolens.training.data.batches import BatchLoader, WeightedSampler
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.tensor_cache import CacheLocation


def cache_frames(directory, scratch_directory, max_bytes=np.inf):
    samples = open_dataset(directory, unlabelled=True).samples
    return FrameCache(samples, 64, CacheLocation(torch.device("cpu"), max_bytes, scratch_directory))


def load_batches(frames, *layers, first_step=0, count=1, rank=0):
    loader = BatchLoader(frames, np.ones(len(frames)), build_recipe([*layers, {"data": {"size": 64}}]), 4, rank, 2)
    with closing(loader.iterate_from(first_step)) as batches:
        return [next(batches) for _ in range(count)]


def test_frames_are_sampled_in_proportion_to_their_weights():
    first, second = WeightedSampler(np.ones(7), 0).get_indices(0, 14).reshape(2, 7).tolist()
    assert sorted(second) == list(range(7)) and first != second
    counts = np.bincount(WeightedSampler(np.array([3.0, 1, 1, 1]), 0).get_indices(0, 1200))
    assert counts[0] == 600 and counts[1:] == pytest.approx(200, abs=30)


def test_a_batch_depends_on_step_and_rank_but_not_on_the_cache(discs, tmp_path):
    cached, streamed, lite = cache_frames(discs, tmp_path), cache_frames(discs, tmp_path, 0), read_config("lite")
    assert streamed.cache.is_streamed and not cached.cache.is_streamed and not list(tmp_path.iterdir())
    _, second, third = load_batches(cached, lite, count=3)
    assert all(map(torch.equal, third[:4], load_batches(streamed, lite, first_step=2)[0]))
    assert not torch.equal(third.image, second.image) and not torch.equal(third.image, third.clean)
    assert not torch.equal(third.mask, load_batches(cached, lite, first_step=2, rank=1)[0].mask)


def test_frames_are_cropped_to_the_field_of_view(discs, tmp_path):
    frames = cache_frames(discs, tmp_path)
    assert frames.get_batch(np.arange(len(frames))).images[:, 0].min() > 100
    assert frames.field_fractions == pytest.approx(96 / 136, abs=0.03)


def test_each_batch_is_trained_at_each_scale(discs, tmp_path):
    small, large, other = load_batches(cache_frames(discs, tmp_path), {"data": {"scales": [1, 2]}}, count=3)
    assert (small.image.shape[-1], large.image.shape[-1]) == (64, 128)
    assert torch.allclose(small.mask.mean((2, 3)), large.mask.mean((2, 3)), atol=1e-4)
    assert not torch.equal(small.mask, other.mask)


def test_real_pairs_replace_synthetic_degradation(write_disc_dataset, tmp_path):
    frames = cache_frames(write_disc_dataset(tmp_path / "pairs", 4, clean=True), tmp_path)
    (batch,) = load_batches(frames, read_config("endocaver"))
    assert batch.clean.mean() > 0.3 and torch.allclose(batch.image, batch.clean / 2, atol=0.01)


def test_unlabelled_frames_are_unknown(write_disc_dataset, discs, tmp_path):
    unlabelled = write_disc_dataset(tmp_path / "unlabelled", 4, masks=False)
    assert load_batches(cache_frames(unlabelled, tmp_path))[0].unknown.min() == 1
    assert load_batches(cache_frames(discs, tmp_path))[0].unknown.max() == 0
