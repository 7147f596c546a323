"""A soft field-of-view mask for a batch of tensors, computed on its device.

`media.field_of_view` finds a bounding box in one NumPy frame, which would synchronise the device for every image.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.degradation.kernels import resize_bilinear
from endolens.media.layout.cells import MIN_SCOPE_FRACTION

_CELLS = 88
_MIN_TISSUE_LEVEL = 0.15


def compute_field_mask(images: Tensor) -> Tensor:
    """Return a (B, 1, H, W) mask of `images`: 1 on tissue and the lumen, 0 on margins and their text."""
    red, green, blue = images.split(1, dim=1)
    # Margins are black or dark grey; tissue is red even in shadow.
    tissue = (red - green).clamp_(min=0).mul_(3).add_(torch.maximum(red, green).clamp_(min=blue))
    tissue = tissue.sub_(_MIN_TISSUE_LEVEL).mul_(12).clamp_(0, 1)
    cell_size = _get_cell_size(images)
    is_scope_guide = green[..., ::cell_size, ::cell_size] > red[..., ::cell_size, ::cell_size] + 0.35
    dark = ((tissue[..., ::cell_size, ::cell_size] == 0) | is_scope_guide).to(images.dtype)
    cores = 1 - _dilate_cells(dark, 2)  # erosion removes text and status bars
    enclosed = torch.maximum(_fill_spans(cores, 2), _fill_spans(cores, 3))
    enclosed = torch.maximum(enclosed, enclosed.mean((2, 3), keepdim=True) < MIN_SCOPE_FRACTION)  # no field: all
    # Cells classify the interior and the exterior; pixels near the boundary are classified individually.
    inner, outer = (_upsample_cells(cells, cell_size, images) for cells in (enclosed, _dilate_cells(enclosed, 3)))
    return tissue.mul_(outer).clamp_(min=inner)


def inpaint_margins(images: Tensor, field: Tensor) -> Tensor:
    """Return `images` with nearby tissue colour outside the mask `field`, so that a blur mixes in no black."""
    cell_size = _get_cell_size(images)
    weight = field[..., ::cell_size, ::cell_size]
    sums = F.adaptive_avg_pool2d(torch.cat([images[..., ::cell_size, ::cell_size] * weight, weight], 1), 11)
    sums = sums + 0.01 * F.avg_pool2d(sums, 5, stride=1, padding=2)
    colours = sums[:, :3] / sums[:, 3:].clamp(min=1e-6)
    return resize_bilinear(colours, images.shape[-2:]).lerp_(images, field)


def _get_cell_size(images: Tensor) -> int:
    return max(1, round(min(images.shape[-2:]) / _CELLS))


def _dilate_cells(cells: Tensor, radius: int) -> Tensor:
    """Return the maximum within `radius` cells. At the border, the window shifts inwards and keeps its size."""
    if min(cells.shape[2:]) <= 2 * radius:
        return cells
    for dim in (2, 3):
        length = cells.shape[dim] - 2 * radius
        cells = reduce(torch.maximum, [cells.narrow(dim, start, length) for start in range(2 * radius + 1)])
    return F.pad(cells, [radius] * 4, mode="replicate")


def _fill_spans(cells: Tensor, dim: int) -> Tensor:
    """Fill each line along `dim` from its first set cell to its last."""
    before = cells.cumsum(dim)
    after = cells.sum(dim, keepdim=True) - before + cells
    return (before * after).clamp_(max=1)


def _upsample_cells(cells: Tensor, cell_size: int, images: Tensor) -> Tensor:
    return F.interpolate(cells, scale_factor=cell_size)[..., : images.shape[2], : images.shape[3]]
