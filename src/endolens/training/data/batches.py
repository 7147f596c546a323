"""Each step's batch. Its randomness depends only on the seed, the step and the rank, so a resumed run is exact."""

import itertools
from collections.abc import Generator
from contextlib import closing
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endolens.core.parallel import map_in_order
from endolens.degradation.apply import apply
from endolens.degradation.recipes import draw
from endolens.training.config.recipe import DegradationSettings, Recipe
from endolens.training.data.augmentation import apply_geometry, augment_batch
from endolens.training.data.frame_cache import CachedBatch, FrameCache
from endolens.training.data.teacher_cache import TeacherCache
from endolens.training.losses.objective import TrainingBatch

_ORDER_STREAM, _AUGMENTATION_STREAM, _NETWORK_STREAM = range(3)


def degrade_batch(images: Tensor, settings: DegradationSettings, generator: torch.Generator) -> Tensor:
    """Return `images`, (B, 3, H, W) from 0 to 1, with random degradations."""
    if not settings.probability:
        return images
    return apply(images, draw(settings.recipe, len(images), generator, **settings.model_dump(exclude={"recipe"})))


class WeightedSampler:
    """An endless sequence of frame indices. Each epoch draws a frame in proportion to its weight, to within one."""

    def __init__(self, weights: NDArray[np.float64], seed: int) -> None:
        self.edges, self.seed = np.cumsum(weights) / weights.sum() * len(weights), seed
        self._get_epoch = lru_cache(2)(self._sample_epoch)

    def get_indices(self, start: int, count: int) -> NDArray[np.int64]:
        """Return `count` items of the sequence, from position `start`."""
        positions = (divmod(position, len(self.edges)) for position in range(start, start + count))
        return np.array([self._get_epoch(epoch)[offset] for epoch, offset in positions])

    def _sample_epoch(self, epoch: int) -> NDArray[np.intp]:
        rng = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
        points = np.arange(len(self.edges)) + rng.random()  # systematic sampling
        return rng.permutation(np.searchsorted(self.edges[:-1], points, side="right"))


class BatchLoader:
    """Augmented and degraded batches of `frames`, for the process `rank` of `world_size`."""

    def __init__(
        self,
        frames: FrameCache,
        weights: NDArray[np.float64],
        recipe: Recipe,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        teacher_cache: TeacherCache | None = None,
    ) -> None:
        self.frames, self.teacher_cache, self.recipe = frames, teacher_cache, recipe
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.sampler, self.input_sizes = WeightedSampler(weights, recipe.seed), recipe.data.input_sizes

    def iterate_from(self, first_step: int) -> Generator[TrainingBatch, None, None]:
        """Yield each step's batch, and seed torch for the network's own randomness in that step."""
        steps, is_streamed = itertools.count(first_step), self.frames.cache.is_streamed
        source = map_in_order(self._read_rows, steps, 1) if is_streamed else (self._read_rows(step) for step in steps)
        with closing(source):
            for step, (cached, teacher_rows) in enumerate(source, first_step):
                batch = self._transform_batch(cached, step)
                if self.teacher_cache and teacher_rows is not None:
                    warp = partial(self._warp_maps, step)
                    logits, features = self.teacher_cache.decode_rows(teacher_rows, batch.mask.shape[-1], warp)
                    batch = batch._replace(cached_logits=logits, cached_features=features)
                seed = self._derive_seed(_NETWORK_STREAM, step)
                torch.default_generator.manual_seed(seed)
                if self.frames.device.type == "cuda":
                    torch.cuda.manual_seed(seed)
                yield batch

    def _read_rows(self, step: int) -> tuple[CachedBatch, Tensor | None]:
        batch_index = step // len(self.input_sizes) * self.world_size + self.rank
        indices = self.sampler.get_indices(batch_index * self.batch_size, self.batch_size)
        return self.frames.get_batch(indices), self.teacher_cache.get_rows(indices) if self.teacher_cache else None

    def _transform_batch(self, cached: CachedBatch, step: int) -> TrainingBatch:
        generator = torch.Generator().manual_seed(self._derive_seed(_AUGMENTATION_STREAM, step))
        size = self.input_sizes[step % len(self.input_sizes)]
        images, labels = augment_batch(self.recipe.data.augment, cached.images, cached.labels, size, generator)
        clean = images[:, :3].contiguous()
        image = degrade_batch(clean, self.recipe.degradation, generator)
        if self.frames.has_pairs:
            image = torch.where(cached.is_paired, images[:, 3:], image)
        image, clean = (each.contiguous(memory_format=torch.channels_last) for each in (image, clean))
        return TrainingBatch(image, clean, labels[:, :-1].contiguous(), labels[:, -1:].contiguous())

    def _warp_maps(self, step: int, maps: Tensor, size: int) -> Tensor:
        generator = torch.Generator().manual_seed(self._derive_seed(_AUGMENTATION_STREAM, step))
        return apply_geometry(self.recipe.data.augment, maps, size, generator)

    def _derive_seed(self, stream: int, step: int) -> int:
        return int(np.random.SeedSequence([self.recipe.seed, stream, step, self.rank]).generate_state(1)[0])
