"""From one batch to the recipe's loss terms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from endolens.models.blocks import resize_like
from endolens.models.network import Network
from endolens.training.config.recipe import LossSettings
from endolens.training.losses import terms as losses

CACHED_FEATURE_WIDTH = 64
IGNORED_LOGIT = -30.0
"""Against a mask of 0, this logit adds nothing to any loss term."""


class TrainingBatch(NamedTuple):
    image: Tensor
    """(B, 3, H, W): the network's input."""
    clean: Tensor
    """(B, 3, H, W): the restoration target."""
    mask: Tensor
    """(B, classes, H, W), from 0 to 1."""
    unknown: Tensor
    """(B, 1, H, W): 1 where the truth is unknown. `mask` is 0 there."""
    cached_logits: Tensor | None = None
    cached_features: Tensor | None = None
    """With `loss.cache_teacher`, the teacher's outputs in the geometry of `clean`."""


class TeacherTargets(NamedTuple):
    logits: Tensor
    """(B, classes, H, W)."""
    features: Tensor | None
    """(B, channels, h, w), or None from a plug-in network. A zero vector marks a position with no target."""


class Teacher(nn.Module):
    """A frozen network in eval mode, whose input is resized to `input_size`.

    Args:
        class_indices: For each class of the student, the index of the same class in `network`.
    """

    def __init__(self, network: Network, input_size: int, class_indices: Sequence[int] = (0,)) -> None:
        super().__init__()
        self.network, self.input_size = network.eval().requires_grad_(False), input_size
        self.class_indices = class_indices

    @torch.no_grad()
    def forward(self, image: Tensor) -> TeacherTargets:
        resized = F.interpolate(image, self.input_size, mode="bilinear", antialias=image.shape[-1] > self.input_size)
        outputs = self.network(resized.contiguous(memory_format=torch.channels_last))
        # Indexing with a list would copy it to the device, which a CUDA graph cannot capture.
        logits = torch.stack([outputs.logits[:, index] for index in self.class_indices], 1)
        return TeacherTargets(
            resize_like(logits, image), None if outputs.features is None else outputs.features.float()
        )


def get_target_width(student: Network, teacher: Teacher | None, loss: LossSettings) -> int:
    """Return the channel count of the features that `student` learns to match: 0 unless both networks have features."""
    width = teacher.network.feature_width if teacher and student.feature_width else 0
    return min(width, CACHED_FEATURE_WIDTH) if loss.cache_teacher else width


def exclude_unknown_pixels(logits: Tensor, mask: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits and a mask in which pixels with `unknown` above 0.5 have no loss and no gradient."""
    is_excluded = unknown > 0.5
    return logits.masked_fill(is_excluded, IGNORED_LOGIT), torch.where(is_excluded, 0, mask / (1 - unknown))


class Objective(nn.Module):
    """Every trainable module: the network and, for distillation, an adapter from its features to the teacher's."""

    def __init__(self, network: Network, loss: LossSettings, teacher: Teacher | None) -> None:
        super().__init__()
        self.network, self.loss = network, loss
        target_width = get_target_width(network, teacher, loss)
        self.adapter = nn.Conv2d(network.feature_width, target_width, 1) if target_width else None

    def forward(self, batch: TrainingBatch, targets: TeacherTargets | None, task_weights: Tensor) -> dict[str, Tensor]:
        """`task_weights` weights the mask and restoration terms. As a tensor, it causes no recompilation."""
        loss, mask, terms = self.loss, batch.mask, {}
        outputs = self.network(batch.image)
        logits = outputs.logits
        if targets is None:
            logits, mask = exclude_unknown_pixels(logits, mask, batch.unknown)
        else:
            mask = mask + batch.unknown * (2 * targets.logits).sigmoid()
            terms["teacher_mask"] = loss.teacher_mask_weight * losses.compute_soft_bce(logits, targets.logits)
            if self.adapter is not None and targets.features is not None:
                features = resize_like(self.adapter(outputs.features).float(), targets.features)
                distance = 1 - F.cosine_similarity(features, targets.features).mean()
                terms["teacher_features"] = loss.teacher_feature_weight * distance
        terms["mask"] = loss.mask_weight * losses.MASK_LOSSES[loss.mask](logits, mask)
        if outputs.restored is not None:
            error = losses.RESTORATION_LOSSES[loss.restoration](outputs.restored, batch.clean)
            terms["mask"] = task_weights[0] * terms["mask"]
            terms["restoration"] = task_weights[1] * loss.restoration_weight * error
        if loss.peak_weight:
            terms["peaks"] = loss.peak_weight * losses.compute_peak_loss(logits, mask)
        return terms
