"""Application of sampled parameters to a batch. All branching uses host data, so the device is never synchronised."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from endolens.degradation.effects.base import Effect
from endolens.degradation.field_mask import compute_field_mask, inpaint_margins
from endolens.degradation.parameters import Degradation


def apply(images: Tensor, parameters: Sequence[Degradation]) -> Tensor:
    """Return a degraded float32 copy of (B, 3, H, W) `images` in 0..1, given one of `parameters` for each."""
    if len(images) != len(parameters):
        raise ValueError(f"{len(images)} images, but parameters for {len(parameters)}")
    images = images.float()
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        if images.is_cpu and len(images) > 1:  # one image fits in the CPU cache, and a batch does not
            return torch.cat([apply_batched(x, [each]) for x, each in zip(images.split(1), parameters, strict=True)])
        return apply_batched(images, parameters)


def apply_batched(images: Tensor, parameters: Sequence[Degradation]) -> Tensor:
    """As `apply`, but each effect runs once for all the images that have it, on any device."""
    field_rows = [row for row, each in enumerate(parameters) if each.field_only and each.effects]
    # Inpainting every row replaces the whole batch, so it needs no copy.
    degraded = images if len(field_rows) == len(images) else images.clone(memory_format=torch.contiguous_format)
    if field_rows:
        originals = _select_rows(images, field_rows).contiguous()
        field = compute_field_mask(originals)
        degraded = _replace_rows(degraded, field_rows, inpaint_margins(originals, field))
    for step in zip_longest(*(each.steps for each in parameters)):
        for group in _group_effects(step):
            rows, effects = list(group), list(group.values())
            degraded = _replace_rows(degraded, rows, effects[0].apply(_select_rows(degraded, rows), effects))
    if field_rows:
        degraded = _replace_rows(degraded, field_rows, originals.lerp(_select_rows(degraded, field_rows), field))
    return degraded


def _group_effects(step: Sequence[Effect | None]) -> list[dict[int, Effect]]:
    groups: dict[Hashable, dict[int, Effect]] = defaultdict(dict)
    for row, effect in enumerate(step):
        if effect:
            groups[type(effect), effect.variant][row] = effect
    return list(groups.values())


def _select_rows(batch: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` must be ascending."""
    return batch if len(rows) == len(batch) else batch.index_select(0, _make_index(rows, batch))


def _replace_rows(batch: Tensor, rows: Sequence[int], values: Tensor) -> Tensor:
    """Return `batch` with `rows` replaced by `values`, in place where possible."""
    return values if len(rows) == len(batch) else batch.index_copy_(0, _make_index(rows, batch), values)


def _make_index(rows: Sequence[int], batch: Tensor) -> Tensor:
    return torch.tensor(rows).to(batch.device, non_blocking=True)
