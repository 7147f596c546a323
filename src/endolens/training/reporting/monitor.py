"""What a run reports while it trains: progress, log messages and TensorBoard scalars."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from endolens.training.checkpoint import TrainingState
from endolens.training.reporting.event_log import EventLog

METRIC_FORMATS = {
    "dice": "Dice {:.3f}",
    "false_alarm_rate": "false alarms {:.1%}",
    "degraded_dice": "degraded Dice {:.3f}",
    "degraded_psnr": "restored to {:.1f} dB",
}


def format_metrics(metrics: dict[str, float]) -> str:
    """Return the main validation metrics as one line. With several classes, each class's Dice follows their mean."""
    texts = {name: template.format(metrics[name]) for name, template in METRIC_FORMATS.items() if name in metrics}
    if class_dice := [
        f"{key.partition('/')[2]} {value:.3f}" for key, value in metrics.items() if key.startswith("dice/")
    ]:
        texts["dice"] += f" ({', '.join(class_dice)})"
    return ", ".join(texts.values())


@dataclass(frozen=True)
class Monitor:
    events: EventLog
    advance: Callable[..., None]
    """The callback of `track_progress`."""
    global_batch_size: int

    def log_losses(self, state: TrainingState, step_count: int, learning_rate: float) -> None:
        """Report the last losses of `state`, which cover `step_count` steps."""
        losses = {f"loss/{name}": value for name, value in state.losses[-1].items() if name != "step"}
        self.events.add_scalars(losses | {"learning_rate": learning_rate}, state.step)
        detail = f"step {state.step}, loss {sum(losses.values()):.3f}"
        self.advance(step_count * self.global_batch_size, state.progress, detail)

    def log_validation(self, state: TrainingState) -> None:
        """Report the last validation of `state`."""
        result = state.validations[-1]
        names = result.keys() - {"step", "progress", "seconds"}
        self.events.add_scalars({f"validation/{name}": result[name] for name in names}, state.step)
        if "score" in result:
            suffix = " (kept)" if result is state.best_validation else ""
            logging.getLogger(__name__).info("Validation at step %d: %s%s", state.step, format_metrics(result), suffix)
