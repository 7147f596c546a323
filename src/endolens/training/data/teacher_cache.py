"""A teacher's logits and features, computed once per frame and then warped with each augmented view of it."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from endolens.core.progress import track_progress
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.tensor_cache import TensorCache
from endolens.training.devices import create_autocast
from endolens.training.losses.objective import Teacher, TeacherTargets

LOGIT_LIMIT = 12.0
"""Logits are stored as uint8 over ±LOGIT_LIMIT, so the zeros that augmentation pads with decode as background."""
PCA_FRAME_COUNT = 256
GPU_BATCH_SIZE, CPU_BATCH_SIZE = 32, 2


class TeacherCache:
    """Each target is the mean over the frame and its 180° rotation.

    Args:
        component_count: The number of principal components of the features to keep. With 0, only logits are cached.
    """

    def __init__(self, teacher: Teacher, frames: FrameCache, component_count: int, precision: torch.dtype) -> None:
        teacher.network.to(frames.device).to(memory_format=teacher.network.memory_format)
        self.logit_shape = len(teacher.class_indices), frames.size // 2, frames.size // 2
        self.feature_shape: torch.Size | None = None
        project = None
        if component_count:
            pca_indices = np.unique(np.linspace(0, len(frames) - 1, PCA_FRAME_COUNT).astype(np.int64))
            pca_targets = _run_teacher(teacher, frames, pca_indices, precision)
            project = fit_projection(
                (each.features for each in pca_targets if each.features is not None), component_count
            )

        def encode_rows(advance: Callable[[int], None]) -> Iterator[Tensor]:
            """One row of bytes per frame: its float16 features, then its uint8 logits."""
            for logits, features in _run_teacher(teacher, frames, np.arange(len(frames)), precision):
                logits = F.interpolate(logits, self.logit_shape[1:], mode="bilinear", antialias=True)
                rows = (logits / (2 * LOGIT_LIMIT) + 0.5).clamp(0, 1).mul(255).round().byte().flatten(1)
                if project and features is not None:
                    components = project(features).half().contiguous()
                    self.feature_shape = components.shape[1:]
                    rows = torch.cat([components.flatten(1).view(torch.uint8), rows], 1)
                yield from rows
                advance(len(rows))

        with track_progress("Caching the teacher", len(frames)) as advance:
            self.cache = TensorCache(encode_rows(advance), len(frames), frames.cache.location)
        teacher.cpu()

    def get_rows(self, indices: NDArray[np.int64]) -> Tensor:
        """Return the encoded targets of the frames at `indices`, for `decode_rows`."""
        return self.cache.get_rows(indices)

    def decode_rows(self, rows: Tensor, size: int, warp: Callable[[Tensor, int], Tensor]) -> TeacherTargets:
        """Return targets for inputs of `size`. `warp(maps, output_size)` applies the batch's geometric augmentation."""
        logit_count, features = math.prod(self.logit_shape), None
        levels = rows[:, -logit_count:].view(-1, *self.logit_shape) / 255
        if self.feature_shape:
            components = rows[:, :-logit_count].contiguous().view(torch.float16).view(-1, *self.feature_shape)
            features = warp(components.float(), self.feature_shape[-1])
        return TeacherTargets((warp(levels, size) - 0.5) * (2 * LOGIT_LIMIT), features)


def fit_projection(batches: Iterator[Tensor], component_count: int) -> Callable[[Tensor], Tensor]:
    """PCA of (B, C, h, w) feature maps. Whitening is partial, so that the first few components do not dominate."""
    tokens = torch.cat([features.permute(0, 2, 3, 1).flatten(0, 2)[::3].clone() for features in batches])
    mean = tokens.mean(0)[:, None, None]
    variances, vectors = (part[..., -component_count:] for part in torch.linalg.eigh(tokens.T.cov().cpu().double()))
    # An eigenvector's sign is arbitrary, but a resumed run and every DDP process need the same basis.
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    projection = (vectors * variances.clamp(min=1e-6) ** -0.25).to(mean)
    return lambda features: torch.einsum("bchw,cd->bdhw", features - mean, projection)


def _run_teacher(
    teacher: Teacher, frames: FrameCache, indices: NDArray[np.int64], precision: torch.dtype
) -> Iterator[TeacherTargets]:
    batch_size = GPU_BATCH_SIZE if frames.device.type == "cuda" else CPU_BATCH_SIZE
    for start in range(0, len(indices), batch_size):
        images = frames.get_batch(indices[start : start + batch_size]).images[:, :3] / 255
        with create_autocast(frames.device, precision):
            upright, rotated = teacher(images), teacher(images.flip(2, 3))
        pairs = zip(upright, rotated, strict=True)
        logits, features = (None if first is None else (first + second.flip(2, 3)) / 2 for first, second in pairs)
        yield TeacherTargets(logits, features)  # type: ignore[arg-type]
