"""Cached teacher targets, against a teacher whose outputs are a known function of each pixel."""

from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from endolens.datasets.folder import open_dataset
from endolens.models.network import Network, NetworkOutputs
from endolens.training.config.loading import build_recipe
from endolens.training.data.augmentation import AUGMENTATIONS, apply_geometry, augment_batch
from endolens.training.data.batches import BatchLoader
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.teacher_cache import TeacherCache, fit_projection
from endolens.training.data.tensor_cache import CacheLocation
from endolens.training.losses.objective import Teacher


class GreenThreshold(Network):
    """Segments the discs of `write_disc_dataset` exactly. Its features are the logit and a constant."""

    call_count = 0

    def compute_outputs(self, image):
        self.call_count += 1
        logits = torch.where(image[:, 1:2] > 0.59, 8.0, -8.0)
        pooled = F.avg_pool2d(logits, 4)
        return NetworkOutputs(logits, None, torch.cat([pooled, torch.ones_like(pooled)], 1))


def build_batches(dataset, scratch_directory, augmentation, cache_bytes=np.inf):
    samples, network = open_dataset(dataset).samples, GreenThreshold()
    frames = FrameCache(samples, 128, CacheLocation(torch.device("cpu"), cache_bytes, scratch_directory))
    cache = TeacherCache(Teacher(network, 128), frames, 1, torch.float32)
    recipe = build_recipe([{"data": {"size": 96, "augment": augmentation}}])
    return BatchLoader(frames, np.ones(len(frames)), recipe, 24, teacher_cache=cache), network


def get_batch(batches, step):
    with closing(batches.iterate_from(step)) as source:
        return next(source)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_cached_targets_follow_the_augmented_mask(discs, tmp_path, augmentation):
    batches, network = build_batches(discs, tmp_path, augmentation)
    call_count = network.call_count
    batch = get_batch(batches, 3)
    assert network.call_count == call_count
    assert compute_dice(batch.cached_logits > 0, batch.mask > 0.5) > 0.93
    coarse_mask = F.adaptive_avg_pool2d(batch.mask, batch.cached_features.shape[-1]) > 0.5
    assert compute_dice(batch.cached_features > 3, coarse_mask) > 0.9


def test_padding_is_background_and_has_no_feature_target(discs, tmp_path):
    batch = get_batch(build_batches(discs, tmp_path, "field")[0], 0)
    is_padding = F.max_pool2d(batch.clean.amax(1, keepdim=True), 13, 1, 6) < 1e-3
    assert is_padding.float().mean() > 0.05
    assert batch.cached_logits[is_padding].max() < -11
    assert batch.cached_features[is_padding[..., 1::3, 1::3]].abs().max() < 0.05


def test_a_streamed_cache_gives_the_same_batch(discs, tmp_path):
    in_memory, streamed = (build_batches(discs, tmp_path, "scopes", limit)[0] for limit in (np.inf, 0))
    assert streamed.teacher_cache.cache.is_streamed and not list(tmp_path.iterdir())
    assert all(map(torch.equal, get_batch(in_memory, 5), get_batch(streamed, 5)))


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_apply_geometry_repeats_the_geometry_of_augment(augmentation):
    image, planes = torch.rand(8, 5, 64, 64).split([3, 2], 1)
    expected = augment_batch(augmentation, image, planes, 48, torch.Generator().manual_seed(1))[1]
    torch.testing.assert_close(apply_geometry(augmentation, planes, 48, torch.Generator().manual_seed(1)), expected)


def test_the_projection_keeps_the_largest_component_with_a_fixed_sign():
    noise = torch.randn(4, 3, 30, 30, generator=torch.Generator().manual_seed(0))
    features = 5 + noise * torch.tensor([0.1, 4.0, 0.1])[:, None, None]
    for sign in (1, -1):
        projected = fit_projection(iter([sign * features]), 1)(sign * features)
        torch.testing.assert_close(projected[:, 0], sign * 2 * noise[:, 1], atol=0.3, rtol=0)
