"""Progress on standard error, with the rate and the time left that Rich estimates."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_S = 10
REFRESH_INTERVAL_S = 0.25


@contextmanager
def track_progress(label: str, total: int | None, unit: str = "frames") -> Iterator[Callable[..., None]]:
    """Show a progress bar on a terminal. Elsewhere, log a line every `LOG_INTERVAL_S` seconds.

    Args:
        label: The name of the work.
        total: The number of items, or None if it is unknown.
        unit: The plural name of an item.

    Yields:
        `advance(count, fraction=None, detail="")`, which adds `count` completed items. For work without a `total`,
        `fraction` is the completed part, from 0 to 1. `detail` is text to show before the rate.
    """
    is_terminal, update_time = sys.stderr.isatty(), time.monotonic()
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        speed_estimate_period=600,  # longer than the slowest training step
    )
    progress.add_task(label, total=None, status="")
    progress.add_task(unit, total=None, visible=False)
    bar, counter = progress.tasks

    def advance(count: int, fraction: float | None = None, detail: str = "") -> None:
        nonlocal update_time
        progress.advance(counter.id, count)
        if completed := counter.completed / total if total else fraction:
            progress.advance(bar.id, completed - bar.completed)
            bar.total = 1
        if time.monotonic() - update_time > (REFRESH_INTERVAL_S if is_terminal else LOG_INTERVAL_S):
            update_time = time.monotonic()
            amount = f"{fraction:.0%}" if fraction else f"{counter.completed:.0f}{f'/{total}' if total else ''} {unit}"
            rate = counter.speed and f"{counter.speed:.1f} {unit}/s"
            time_left = bar.time_remaining and f"{TimeRemainingColumn(compact=True).render(bar)} left"
            status = ", ".join(str(part) for part in (amount, detail, rate, time_left) if part)
            progress.update(bar.id, status=status, refresh=True)
            if not is_terminal:
                logging.getLogger(__name__).info("%s: %s", label, status)

    with progress if is_terminal else nullcontext():
        yield advance
