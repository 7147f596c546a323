"""The training loop: optimiser steps, validation, selection of the best weights, and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor

from endolens.core.errors import EndolensError
from endolens.models.network import Network
from endolens.training.checkpoint import TrainingState
from endolens.training.config.recipe import parse_length
from endolens.training.data.batches import BatchLoader
from endolens.training.learner import Learner
from endolens.training.reporting.monitor import Monitor
from endolens.training.schedule import TimeBudget

GPU_SYNC_INTERVAL = 10
"""Reading a loss synchronises with the GPU, so it is done only every this many steps."""
MAX_VALIDATION_FRACTION = 0.1
"""The largest part of a time budget that goes on validation."""
SHUTDOWN_SECONDS = 2.0
Validator = Callable[[Network], dict[str, float]]


class TrainingLoop:
    """Advances `state` to the end of the schedule.

    Args:
        step_count: The length of the run, or None if it is a time.
        start_time: When this process began the run, by `time.monotonic`.
    """

    def __init__(self, learner: Learner, state: TrainingState, step_count: int | None, start_time: float) -> None:
        self.learner, self.state, self.step_count, self.start_time = learner, state, step_count, start_time
        self.fabric, self.recipe = learner.fabric, learner.recipe
        self.budget = TimeBudget(parse_length(self.recipe.schedule.length).amount, state.seconds, state.progress)
        self.validation_seconds = self.validation_end_seconds = 0.0

    def run_steps(
        self, loader: BatchLoader, validate: Validator | None, monitor: Monitor | None, save: Callable[[], None]
    ) -> None:
        """Train on `loader`. Only the main process, which has a `monitor`, calls `validate` and `save`."""
        state, pending_terms, save_time = self.state, [], time.monotonic()
        sync_interval = GPU_SYNC_INTERVAL if self.fabric.device.type == "cuda" else 1
        with closing(loader.iterate_from(state.step)) as batches:
            while state.progress < 1:
                pending_terms.append(self.learner.train_step(next(batches), state.step, state.progress))
                state.step += 1
                if self.step_count:
                    state.progress = state.step / self.step_count
                if state.step % sync_interval and state.progress < 1:
                    continue
                self._synchronize_metrics(pending_terms)
                if monitor:
                    monitor.log_losses(state, len(pending_terms), self.learner.learning_rate)
                    if self._is_validation_due():
                        self._validate_weights(validate)
                        monitor.log_validation(state)
                    if state.progress == 1 or time.monotonic() - save_time >= self.recipe.machine.checkpoint_seconds:
                        self._require_finite(self.learner.has_finite_weights(), "weights or their gradients are")
                        save()
                        save_time = time.monotonic()
                pending_terms.clear()

    def _synchronize_metrics(self, pending_terms: list[dict[str, Tensor]]) -> None:
        """Record the losses and the time. All processes get the same values, so they stop on the same step."""
        state = self.state
        terms = torch.stack([torch.stack(list(terms.values())) for terms in pending_terms]).mean(0)
        means = self.fabric.all_reduce(terms).tolist()  # type: ignore[union-attr]
        self._require_finite(all(map(math.isfinite, means)), "loss is")
        state.losses.append({"step": state.step} | dict(zip(pending_terms[0], means, strict=True)))
        state.seconds = self._get_elapsed_seconds()
        if not self.step_count:
            reserve = self.validation_seconds + SHUTDOWN_SECONDS
            state.progress = self.fabric.broadcast(self.budget.compute_progress(state.seconds, reserve))

    def _is_validation_due(self) -> bool:
        state, run_count = self.state, self.recipe.validation.checks
        last_progress = state.validations[-1]["progress"] if state.validations else 0
        allowance = MAX_VALIDATION_FRACTION * (self._get_elapsed_seconds() - self.validation_end_seconds)
        is_affordable = bool(self.step_count) or self.validation_seconds <= allowance
        is_scheduled = int(state.progress * run_count) > int(last_progress * run_count)
        return state.progress == 1 or (is_affordable and is_scheduled)

    def _validate_weights(self, validate: Validator | None) -> None:
        self._require_finite(self.learner.has_finite_weights(), "weights or their gradients are")
        state, network, start_seconds = self.state, self.learner.ema.module, self._get_elapsed_seconds()
        result = {"step": state.step, "progress": state.progress, "seconds": round(start_seconds, 1)}
        if validate:
            result |= validate(network)
        state.validations.append(result)
        if self.recipe.validation.keep == "last" or result.get("score", 0) >= state.best_validation.get("score", 0):
            state.best_validation = result
            state.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        self.validation_end_seconds = self._get_elapsed_seconds()
        self.validation_seconds = self.validation_end_seconds - start_seconds

    def _get_elapsed_seconds(self) -> float:
        return self.budget.initial_seconds + time.monotonic() - self.start_time

    def _require_finite(self, is_finite: bool, subject: str) -> None:
        if not is_finite:
            raise EndolensError(
                f"Stopped at step {self.state.step}: the {subject} no longer finite. The last checkpoint, if one was "
                "saved, is intact. Train again with a lower optimiser.learning_rate."
            )
