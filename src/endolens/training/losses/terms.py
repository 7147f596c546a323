"""Loss functions on float32 tensors. Logits and masks are (B, classes, H, W), and images are (B, 3, H, W).

A mask loss is computed for each class of each frame. It is averaged over the frames but summed over the classes, so
that more classes do not weaken it against the restoration loss.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.training.config.recipe import LossSettings

SPATIAL_DIMS, IMAGE_DIMS = (2, 3), (1, 2, 3)
EMPTY_FRACTION = 2e-4
"""A mask that covers less of the frame than this counts as empty, since warping leaves slivers."""
TEMPERATURE = 2.0
LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_box_mean(x: Tensor, size: int) -> Tensor:
    """`avg_pool2d(x, size, 1, size // 2)` from cumulative sums, whose cost does not grow with `size`."""
    for _ in range(2):
        sums = F.pad(x, (size // 2 + 1, size // 2)).cumsum(-1)
        x = (sums[..., size:] - sums[..., :-size]).mT
    return x / size**2


def _reduce_losses(values: Tensor) -> Tensor:
    return values.sum(1).mean()


def _compute_bce(logits: Tensor, mask: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, mask) * logits.shape[1]


def _compute_weighted_terms(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the BCE and the IoU loss, each (B, classes), with pixels near an edge weighted up to six times."""
    weight = 1 + 5 * (compute_box_mean(mask, 31) - mask).abs()
    bce = F.binary_cross_entropy_with_logits(logits, mask, weight, reduction="none").sum(SPATIAL_DIMS)
    predicted = logits.sigmoid() * weight
    intersection = (predicted * mask).sum(SPATIAL_DIMS)
    union = predicted.sum(SPATIAL_DIMS) + (mask * weight).sum(SPATIAL_DIMS) - intersection
    return bce / weight.sum(SPATIAL_DIMS), 1 - (intersection + 1) / (union + 1)


def compute_weighted_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """PFNet's weighted BCE plus weighted IoU."""
    bce, iou = _compute_weighted_terms(logits, mask)
    return _reduce_losses(bce + iou)


def compute_structure_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """The weighted loss for data with empty masks: twice the BCE, and no IoU term where the mask is empty."""
    bce, iou = _compute_weighted_terms(logits, mask)
    return _reduce_losses(2 * bce + iou * (mask.mean(SPATIAL_DIMS) > EMPTY_FRACTION))


def compute_dice_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """EndoCaver's soft Dice loss. It has no gradient on an empty mask, so BCE replaces it there."""
    predicted = logits.sigmoid()
    dice = (2 * (predicted * mask).sum(SPATIAL_DIMS) + 1e-6) / ((predicted + mask).sum(SPATIAL_DIMS) + 1e-6)
    has_target = mask.mean(SPATIAL_DIMS) > EMPTY_FRACTION
    return _reduce_losses(torch.where(has_target, 1 - dice, F.softplus(logits).mean(SPATIAL_DIMS)))


MASK_LOSSES: dict[str, LossFunction] = {
    "structure": compute_structure_loss,
    "weighted": compute_weighted_loss,
    "dice": compute_dice_loss,
    "bce-dice": lambda logits, mask: _compute_bce(logits, mask) + compute_dice_loss(logits, mask),
}


def compute_edge_loss(restored: Tensor, clean: Tensor) -> Tensor:
    """Each frame's RMSE, plus the RMSE of its spatial gradients, which penalises blur and false edges."""
    error = restored - clean
    gradient_mse = error.diff(dim=2).square().mean(IMAGE_DIMS) + error.diff(dim=3).square().mean(IMAGE_DIMS)
    return ((error.square().mean(IMAGE_DIMS) + 1e-5).sqrt() + (gradient_mse + 1e-5).sqrt()).mean()


RESTORATION_LOSSES: dict[str, LossFunction] = {
    "edges": compute_edge_loss,
    "charbonnier": lambda restored, clean: ((restored - clean).square() + 1e-5).sqrt().mean(),
    "mse": F.mse_loss,
    "l1": F.l1_loss,
}


def compute_peak_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """BCE of the highest logit far from the target, and of the highest logit on the target."""
    background_peak = logits.masked_fill(compute_box_mean(mask, 47) > 1e-3, -30).amax(SPATIAL_DIMS)
    target_peak = logits.masked_fill(mask < 0.5, -30).amax(SPATIAL_DIMS)
    has_target = (mask.mean(SPATIAL_DIMS) > 10 * EMPTY_FRACTION) & (target_peak > -30)
    return _reduce_losses(F.softplus(background_peak) + F.softplus(4 - target_peak) * has_target)


def compute_soft_bce(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The distillation loss: BCE against the teacher's probabilities, at `TEMPERATURE`."""
    return _compute_bce(logits / TEMPERATURE, (teacher_logits / TEMPERATURE).sigmoid())


def compute_task_weights(loss: LossSettings, progress: float) -> tuple[float, float]:
    """Return the weights of the mask and restoration terms at `progress`, from 0 to 1. LoCoS is EndoCaver's Eq. 10."""
    cosine = (1 + math.cos(math.pi * progress)) / 2
    if loss.locos == "off":
        return 1, 1
    if loss.locos == "released":
        return 1 - cosine / 2, cosine
    curve = cosine if loss.locos == "literal" else 1 - cosine
    mask_weight = 0.5 if loss.locos == "fixed" else loss.locos_floor + (1 - loss.locos_floor) * curve
    return mask_weight, 1 - mask_weight
