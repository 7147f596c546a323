"""Sampling of effects and their strengths. No image data is touched here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch

from endolens.core.errors import UsageError, make_unknown_name_error
from endolens.degradation.effects.base import Effect
from endolens.degradation.effects.compression import Compression, LowResolution
from endolens.degradation.effects.fog import PAPER_SIZE, DiscFog, Fog, Smoke
from endolens.degradation.effects.glare import Glare, Reflections
from endolens.degradation.effects.optics import Blur, Distortion
from endolens.degradation.effects.sensor import Exposure, Noise
from endolens.degradation.parameters import Degradation

MAX_SEVERITY = 3
Steps = list[Effect | None]


@dataclass(frozen=True)
class DegradationRecipe:
    """A distribution of effects. `steps` samples them from a `Random`."""

    steps: Callable[..., Steps]
    field_only: float
    """The fraction of images whose margins stay unchanged."""

    def sample_parameters(self, rng: Random, severity: float = 1.0) -> Degradation:
        """Sample one image's effects. `severity` scales their strength and changes nothing else."""
        check_severity(severity)
        steps = tuple(step.scale_severity(severity) if step and severity else None for step in self.steps(rng))
        return Degradation(steps, rng.random() < self.field_only)


@dataclass(frozen=True)
class RecipeMixture:
    """A weighted choice among recipes."""

    weights: dict[DegradationRecipe, float]

    @property
    def field_only(self) -> float:
        return sum(recipe.field_only * weight for recipe, weight in self.weights.items())

    def sample_parameters(self, rng: Random, severity: float = 1.0) -> Degradation:
        """Choose a recipe, and sample one image's effects from it."""
        return rng.choices(list(self.weights), list(self.weights.values()))[0].sample_parameters(rng, severity)


def draw(
    recipe: str, batch: int, generator: torch.Generator, *, severity: float = 1.0, probability: float = 1.0
) -> list[Degradation]:
    """Sample `batch` images' parameters from `recipe`, each degraded with `probability`. `generator` is on the CPU."""
    sample, rng = find_recipe(recipe).sample_parameters, create_host_random(generator)
    return [sample(rng, severity) if rng.random() < probability else Degradation() for _ in range(batch)]


def check_severity(severity: float) -> None:
    """Raise UsageError unless 0 <= `severity` <= `MAX_SEVERITY`."""
    if not 0 <= severity <= MAX_SEVERITY:
        raise UsageError(f"The severity must be from 0 to {MAX_SEVERITY}, got {severity}.")


def create_host_random(generator: torch.Generator) -> Random:
    """Return a `Random` seeded from `generator`. A CPU generator never synchronises a GPU."""
    return Random(int(torch.randint(2**62, (), generator=generator, device=generator.device)))


def find_recipe(name: str, motion_px: tuple[int, int] | None = None) -> DegradationRecipe | RecipeMixture:
    """Return the recipe `name`. `motion_px` is the paper recipes' range of motion kernel sizes. Raises UsageError."""
    if name not in RECIPES:
        raise make_unknown_name_error("degradation recipe", name, RECIPES)
    recipe = RECIPES[name]
    if motion_px is None:
        return recipe
    if not (name.startswith("paper") and isinstance(recipe, DegradationRecipe)):
        raise UsageError("motion_px applies only to the recipes paper and paper-shifted.")
    if not (3 <= motion_px[0] <= motion_px[1] <= 35 and motion_px[0] % 2 and motion_px[1] % 2):
        raise UsageError(f"motion_px must be two odd sizes from 3 to 35 in ascending order, got {motion_px}.")
    return replace(recipe, steps=partial(recipe.steps, motion_px=motion_px))


def _sample_field_steps(rng: Random) -> Steps:
    """A broad mix of the artefacts of a procedure and of its recording."""
    fog = _sample_step(rng, 0.4, _sample_fog(rng, minimum=0.05))
    glare = _sample_step(rng, 0.5, _sample_glare(rng, minimum=0.0))
    blur = Blur(
        motion=rng.random() ** 1.5 * 0.13 * (rng.random() < 0.75),
        angle_rad=rng.uniform(0, math.pi),
        defocus=rng.random() ** 1.5 * 0.028 * (rng.random() < 0.4),
        softness=rng.uniform(0, 0.005) if fog else 0.0,  # scattering also blurs the image
        linear_light=rng.random() < 0.4,
    )
    coarseness = rng.uniform(0.2, 1.6) * (rng.random() < 0.4)
    return [
        _sample_step(rng, 0.5, Exposure(rng.uniform(0.75, 1.25), rng.uniform(-0.1, 0.2))),
        _sample_step(rng, 0.35, Reflections(rng.uniform(0.25, 0.45), _sample_seed(rng))) if glare else None,
        blur if blur.kernel_radius else None,
        fog,
        glare,
        _sample_step(rng, 0.25, Noise(rng.uniform(0, 0.025), _sample_seed(rng))),
        _sample_step(rng, 0.25, Compression(rng.uniform(0.2, 1.6))),
        _sample_step(rng, 0.5, LowResolution(224 / 352, coarseness)),
    ]


def _sample_paper_steps(rng: Random, shifted: bool, motion_px: tuple[int, int] = (3, 29)) -> Steps:
    """The EndoCaver authors' public recipe. Unless `shifted`, the image stays aligned with its mask."""
    exposure = Exposure(rng.uniform(0.8, 1.2), rng.uniform(-0.1, 0.2))
    sigma_px = rng.choice((0.8, 1.1, 1.4)) * (rng.random() < 0.2)  # OpenCV's for kernels of 3, 5 and 7
    blur = replace(_sample_paper_motion(rng, motion_px, shifted), softness=sigma_px / PAPER_SIZE)
    compression = _sample_step(rng, 0.5, Compression.from_quality(rng.randint(30, 70)))
    thickness = rng.uniform(0.5, 0.8)
    disc_px = int(PAPER_SIZE // 3 * thickness)
    fog = _sample_step(rng, 0.3, DiscFog(disc_px / PAPER_SIZE, 0.08 * thickness, _sample_seed(rng)))
    box_blur = Blur(softness=math.sqrt(((disc_px // 10) ** 2 - 1) / 12) / PAPER_SIZE)  # a Gaussian as wide
    distortion = _sample_step(rng, 0.3 * shifted, Distortion(rng.uniform(-0.05, 0.05)))
    glare = Glare(rng.random(), rng.random(), rng.randint(5, 39) / PAPER_SIZE, 11.25 / PAPER_SIZE, 0.85)
    return [exposure, blur, compression, fog, box_blur if fog else None, distortion, _sample_step(rng, 0.8, glare)]


def _sample_paper_motion(rng: Random, motion_px: tuple[int, int], shifted: bool) -> Blur:
    """A line between two cells of an odd-sized kernel."""
    size = rng.randrange(motion_px[0], motion_px[1] + 1, 2)
    (y0, x0), (y1, x1) = (divmod(cell, size) for cell in rng.sample(range(size * size), 2))
    dx, dy = x1 - x0, y1 - y0
    if shifted:
        shift_x, shift_y = ((total - size + 1) / 2 / PAPER_SIZE for total in (x0 + x1, y0 + y1))
    else:  # a line with a middle cell spans an even number of steps
        dx, dy, shift_x, shift_y = 2 * int(dx / 2), 2 * int(dy / 2), 0.0, 0.0
    return Blur(math.hypot(dx, dy) / PAPER_SIZE, math.atan2(dy, dx), shift_x=shift_x, shift_y=shift_y)


def _sample_enlarged_paper_steps(rng: Random) -> Steps:
    """The authors' recipe, upsampled to a larger network input."""
    exposure, blur, compression, *rest = _sample_paper_steps(rng, False, rng.choice(((3, 29), (15, 29))))
    coarseness = compression.coarseness if isinstance(compression, Compression) else 0.0
    return [exposure, blur, _sample_step(rng, 0.7, LowResolution(PAPER_SIZE / 288, coarseness)) or compression, *rest]


def _sample_smoke_steps(rng: Random) -> Steps:
    """Darker and bluer than lens fog, on an otherwise sharp image."""
    grey, blueness = rng.uniform(0.45, 0.9), rng.uniform(0, 0.14)
    colour = grey * (1 - blueness * rng.uniform(0, 1)), grey * (1 - blueness / 2), min(grey * (1 + blueness), 1)
    smoke = Smoke(rng.uniform(0.1, 0.6), rng.uniform(0.1, 1.0), rng.random(), *colour, _sample_seed(rng))
    # Noise and compression follow the smoke. The step indices equal those of `field`, so both run in one batch.
    noise = _sample_step(rng, 0.5, Noise(rng.uniform(0, 0.012), _sample_seed(rng)))
    return [None, None, None, smoke, None, noise, _sample_step(rng, 0.5, Compression(rng.random() / 2))]


def _sample_blur_steps(rng: Random) -> Steps:
    has_motion = rng.random() < 0.6
    motion, defocus = (rng.uniform(0.04, 0.09), 0.0) if has_motion else (0.0, rng.uniform(0.01, 0.022))
    return [Blur(motion, rng.uniform(0, math.pi), defocus, linear_light=True)]


def _sample_fog_steps(rng: Random) -> Steps:
    return [Blur(softness=rng.uniform(0.001, 0.003)), _sample_fog(rng, minimum=0.3)]


def _sample_glare_steps(rng: Random) -> Steps:
    glare = replace(_sample_glare(rng, minimum=0.4), x=rng.uniform(0.2, 0.8), y=rng.uniform(0.2, 0.8))
    return [Reflections(rng.uniform(0.3, 0.45), _sample_seed(rng)), glare]


def _sample_fog(rng: Random, minimum: float) -> Fog:
    haze, clouds = 0.35 * rng.uniform(minimum, 1), 1.1 * rng.uniform(minimum, 1)
    grey, warmth = rng.uniform(0.6, 0.97), rng.uniform(-0.04, 0.06)
    colour = min(grey * (1 + warmth), 1), grey, min(grey * (1 - warmth / 2), 1)
    return Fog(haze, clouds, rng.random(), *colour, _sample_seed(rng))


def _sample_glare(rng: Random, minimum: float) -> Glare:
    radius, brightness = 0.2 * rng.uniform(minimum, 1), 0.4 + 0.8 * rng.uniform(minimum, 1)
    halo, raggedness, sheen = rng.uniform(0, 0.6), rng.uniform(minimum, 1), rng.uniform(minimum, 1)
    x, y, softness = rng.random(), rng.random(), rng.uniform(0.015, 0.07)
    return Glare(x, y, radius, softness, brightness, halo, raggedness, sheen, _sample_seed(rng))


def _sample_step(rng: Random, probability: float, effect: Effect) -> Effect | None:
    """Return `effect` with `probability`, or else None."""
    return effect if rng.random() < probability else None


def _sample_seed(rng: Random) -> int:
    return rng.getrandbits(32)


RECIPES: dict[str, DegradationRecipe | RecipeMixture] = {
    # A lens never fogs the black margin, so a network must not learn to look for fog there. Published test sets do
    # fog it, so half of the images still are.
    "field": DegradationRecipe(_sample_field_steps, field_only=0.5),
    "mixed": RecipeMixture(
        {
            DegradationRecipe(_sample_field_steps, 0.75): 0.5,
            DegradationRecipe(_sample_enlarged_paper_steps, 0): 0.38,
            DegradationRecipe(_sample_smoke_steps, 1): 0.12,
        }
    ),
    "paper": DegradationRecipe(partial(_sample_paper_steps, shifted=False), field_only=0),
    "paper-shifted": DegradationRecipe(partial(_sample_paper_steps, shifted=True), field_only=0),
    "blur": DegradationRecipe(_sample_blur_steps, field_only=1),
    "fog": DegradationRecipe(_sample_fog_steps, field_only=1),
    "glare": DegradationRecipe(_sample_glare_steps, field_only=1),
}
