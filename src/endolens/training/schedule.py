"""The length of a run, its progress from 0 to 1, and the learning rate at that progress."""

import math
from dataclasses import dataclass

import torch

from endolens.training.config.recipe import Recipe, ScheduleSettings, parse_length

MIN_COMPILED_LENGTH = {"steps": 10_000, "seconds": 900}
"""Compiling takes minutes for each input size, which only a long run on a GPU recovers."""
MIN_WARMUP_MULTIPLIER = 0.01


def compute_lr_multiplier(schedule: ScheduleSettings, progress: float) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, then cosine decay to `final_rate`."""
    if progress < schedule.warm_up:
        return max(progress / schedule.warm_up, MIN_WARMUP_MULTIPLIER)
    cosine = (1 + math.cos(math.pi * (progress - schedule.warm_up) / max(1 - schedule.warm_up, 1e-9))) / 2
    return schedule.final_rate + (1 - schedule.final_rate) * cosine


def compute_step_count(recipe: Recipe, frame_count: int, global_batch_size: int) -> int | None:
    """Return the number of steps in the run, or None if its length is a time."""
    amount, unit = parse_length(recipe.schedule.length)
    if unit == "epochs":
        return math.ceil(amount * frame_count / global_batch_size) * len(recipe.data.scales)
    return int(amount) if unit == "steps" else None


def should_compile(recipe: Recipe, step_count: int | None, device: torch.device) -> bool:
    """Return whether to use `torch.compile`."""
    if recipe.machine.compile != "auto":
        return recipe.machine.compile == "always"
    amount, unit = (step_count, "steps") if step_count else parse_length(recipe.schedule.length)
    return device.type == "cuda" and amount >= MIN_COMPILED_LENGTH[unit] * len(set(recipe.data.input_sizes))


@dataclass
class TimeBudget:
    """Spreads the rest of the schedule over the rest of the time. A resumed run has non-zero `initial_` values."""

    total_seconds: float
    initial_seconds: float
    initial_progress: float
    first_step_seconds: float | None = None

    def compute_progress(self, elapsed_seconds: float, reserve_seconds: float) -> float:
        """The first call starts the clock, so loading and compiling cost time but skip no part of the schedule."""
        if self.first_step_seconds is None:
            self.first_step_seconds = elapsed_seconds
        remaining = self.total_seconds - self.first_step_seconds - reserve_seconds
        duration = max(remaining, (self.total_seconds - self.initial_seconds) / 2, 1e-3)
        fraction = (elapsed_seconds - self.first_step_seconds) / duration
        return min(1.0, self.initial_progress + (1 - self.initial_progress) * fraction)
