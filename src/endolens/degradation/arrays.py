"""Degradation of one NumPy image."""

from dataclasses import replace
from random import Random

import cv2
import numpy as np
import torch

from endolens.core.arrays import Box, Pixels
from endolens.degradation.apply import apply
from endolens.degradation.parameters import Degradation
from endolens.degradation.recipes import DegradationRecipe, RecipeMixture, find_recipe
from endolens.media.field_of_view import find_field


def degrade_pixels(pixels: Pixels, recipe: str = "field", severity: float = 1.0, seed: int | str = 0) -> Pixels:
    """Return a degraded copy of (H, W, 3) RGB `pixels`. A `seed` gives the same effects at every `severity`."""
    return apply_to_pixels(pixels, sample_degradation(find_recipe(recipe), severity, seed))


def sample_degradation(
    recipe: DegradationRecipe | RecipeMixture, severity: float, seed: int | str, whole_frame: bool | None = None
) -> Degradation:
    """Sample one image's effects. By default, margins are degraded only by recipes that always degrade them."""
    field_only = recipe.field_only > 0 if whole_frame is None else not whole_frame
    rng = Random(str(seed).encode(errors="surrogateescape"))
    return replace(recipe.sample_parameters(rng, severity), field_only=field_only)


def apply_to_pixels(pixels: Pixels, degradation: Degradation) -> Pixels:
    """Return a copy of (H, W, 3) RGB `pixels` with `degradation` applied."""
    degraded = pixels.copy()
    if degradation.effects:
        box = find_field(pixels) if degradation.field_only else Box.from_size(pixels.shape[1], pixels.shape[0])
        planes = torch.from_numpy(np.stack(cv2.split(pixels[box.slices]))).float().div_(255)
        planes = apply(planes[None], [degradation])[0].mul_(255).round_().byte()
        degraded[box.slices] = cv2.merge(list(planes.numpy()))
    return degraded


def disable_intra_op_threads() -> None:
    """For a process that degrades images in parallel. Its results then do not depend on the core count."""
    torch.set_num_threads(1)
