"""Augmentation of whole batches on the training device. The result is the restoration target."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from endolens.core.errors import make_unknown_name_error
from endolens.degradation.canvas import compute_cell_centres
from endolens.degradation.effects.base import to_device
from endolens.degradation.recipes import create_host_random
from endolens.training.data.lighting import jitter_color, jitter_lighting

_GUIDE_GREEN = (0.05, 0.72, 0.55)


class Augmentation(NamedTuple):
    geometry: Callable[[Tensor, int, int, Random], Tensor]
    """Its random draws must not depend on the resolution or the channel count: `apply_geometry` repeats them."""
    lighting: tuple[Callable[[Tensor, Random], None], ...] = ()


def augment_batch(
    recipe: str, image: Tensor, planes: Tensor, size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Augmented float32 copies of `image` and `planes`, `size` pixels square. `generator` is on the CPU.

    `image` is (B, 3, H, W) RGB, or (B, 6, H, W) for a clean and a degraded image of each frame, which get the same
    geometry and the same change of colour. `planes` is (B, P, H, W): masks and other labels, which get the geometry
    alone and are 0 wherever the image is blanked. Both hold floats in 0..1, or uint8 in 0..255.
    """
    if recipe not in AUGMENTATIONS:
        raise make_unknown_name_error("augmentation recipe", recipe, AUGMENTATIONS)
    color_count = image.shape[1]
    stack = torch.empty(len(image), color_count + planes.shape[1], *image.shape[2:], device=image.device)
    for destination, source in ((stack[:, :color_count], image), (stack[:, color_count:], planes)):
        destination.copy_(source)
        if source.dtype == torch.uint8:
            destination.div_(255)
    with torch.autocast("cuda" if image.is_cuda else "cpu", enabled=False):
        rng = create_host_random(generator)
        stack = AUGMENTATIONS[recipe].geometry(stack, color_count, size, rng)
        for change_lighting in AUGMENTATIONS[recipe].lighting:
            change_lighting(stack[:, :color_count], rng)
    return stack[:, :color_count], stack[:, color_count:]


def apply_geometry(recipe: str, maps: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """The geometry that `augment_batch` draws from the same `generator` state, on float32 `maps` of any resolution."""
    return AUGMENTATIONS[recipe].geometry(maps.clone(), 0, size, create_host_random(generator))


def _resize_stack(stack: Tensor, color_count: int, size: int, rng: Random) -> Tensor:
    if stack.shape[2:] == (size, size):
        return stack
    return F.interpolate(stack, size=size, mode="bilinear", antialias=True).clamp_(0, 1)


def _apply_paper_geometry(stack: Tensor, color_count: int, size: int, rng: Random) -> Tensor:
    """The EndoCaver authors' flips and small rotations."""

    def sample_affine() -> list[float]:
        angle = math.radians(rng.uniform(-15, 15)) * (rng.random() < 0.5)
        return _build_affine(angle, -1 if rng.random() < 0.5 else 1, -1 if rng.random() < 0.2 else 1)

    resized = _resize_stack(stack, color_count, size, rng)
    return _warp_stack(resized, [sample_affine() for _ in range(len(stack))], size, "reflection")


def _apply_strong_geometry(
    sample_affine: Callable[[Random], list[float]], stack: Tensor, color_count: int, size: int, rng: Random
) -> Tensor:
    _add_guide_boxes(stack, color_count, rng)
    stack = _warp_stack(stack, [sample_affine(rng) for _ in range(len(stack))], size, "zeros")
    _mix_neighbours(stack, rng)
    return stack


def _sample_field_affine(rng: Random) -> list[float]:
    """Simulates other endoscopes and distances. Zooming out makes small polyps."""
    zoom, stretch = math.exp(rng.uniform(math.log(0.62), math.log(1.75))), math.exp(rng.uniform(-0.2, 0.2))
    angle = rng.randrange(4) * math.pi / 2 + rng.uniform(-0.8, 0.8) * (rng.random() < 0.6)
    shift = rng.uniform(-0.3, 0.3), rng.uniform(-0.3, 0.3)
    return _build_affine(angle, zoom * stretch * rng.choice((-1, 1)), zoom / stretch, *shift)


def _sample_scopes_affine(rng: Random) -> list[float]:
    """Like `field`, but the tissue fills more of the frame, as it does after cropping."""
    rotation, flip = rng.randrange(4) * math.pi / 2, rng.choice((-1, 1))
    if rng.random() < 0.25:
        return _build_affine(rotation, flip * rng.uniform(0.9, 1.03), rng.uniform(0.9, 1.03))
    zoom, stretch = math.exp(rng.uniform(math.log(0.5), math.log(1.6))), math.exp(rng.uniform(-0.25, 0.25))
    max_shift = 0.15 + 0.8 * max(1 - zoom, 0)
    shift = rng.uniform(-max_shift, max_shift), rng.uniform(-max_shift, max_shift)
    angle = rotation + rng.uniform(-0.8, 0.8) * (rng.random() < 0.6)
    return _build_affine(angle, flip * zoom * stretch, zoom / stretch, *shift)


def _build_affine(angle: float, scale_x: float, scale_y: float, shift_x: float = 0, shift_y: float = 0) -> list[float]:
    cos, sin = math.cos(angle), math.sin(angle)
    return [scale_x * cos, -scale_y * sin, shift_x, scale_x * sin, scale_y * cos, shift_y]


def _warp_stack(stack: Tensor, matrices: Sequence[list[float]], size: int, padding: str) -> Tensor:
    # Two broadcast terms give what `affine_grid` does, without its slow product over every pixel.
    along_x, along_y, shift = to_device(matrices, stack).view(-1, 1, 1, 2, 3).unbind(-1)
    axis = 2 * compute_cell_centres(size, stack) - 1
    x_terms = (along_x * axis[:, None] + shift).flatten(2)
    y_terms = (along_y * axis[:, None, None]).repeat(1, 1, size, 1).flatten(2)
    return F.grid_sample(
        stack, y_terms.add_(x_terms).unflatten(2, (size, 2)), padding_mode=padding, align_corners=False
    )


def _add_guide_boxes(stack: Tensor, color_count: int, rng: Random) -> None:
    """Paint a black or green scope-guide inset on any frame, so that it does not correlate with the target."""
    height, width = stack.shape[2:]
    green = to_device([*_GUIDE_GREEN * (color_count // 3), *[0] * (stack.shape[1] - color_count)], stack)[:, None, None]
    for sample in stack:
        if rng.random() < 0.4:
            box = sample[:, round(height * rng.uniform(0.62, 0.75)) :, : round(width * rng.uniform(0.22, 0.38))]
            box[:] = green if rng.random() < 0.25 else 0


def _mix_neighbours(stack: Tensor, rng: Random) -> None:
    """CutMix: replace a soft-edged half-plane of some samples, labels included, with the previous sample's."""
    axis = 2 * compute_cell_centres(stack.shape[-1], stack) - 1
    for index in range(len(stack)):
        if rng.random() < 0.25:
            angle, offset = rng.uniform(0, 2 * math.pi), rng.uniform(-0.2, 0.6)
            distance = (axis * math.cos(angle) - offset) + axis[:, None] * math.sin(angle)
            stack[index].lerp_(
                stack[index - 1].clone() if len(stack) == 1 else stack[index - 1], distance.mul_(25).sigmoid_()
            )


AUGMENTATIONS = {
    "none": Augmentation(_resize_stack),
    "paper": Augmentation(_apply_paper_geometry),
    "field": Augmentation(partial(_apply_strong_geometry, _sample_field_affine), (jitter_color,)),
    "scopes": Augmentation(partial(_apply_strong_geometry, _sample_scopes_affine), (jitter_lighting, jitter_color)),
}
