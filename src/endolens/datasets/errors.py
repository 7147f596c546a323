"""The error that reports all of a dataset's problems in one message."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from endolens.core.errors import EndolensError
from endolens.core.names import format_list

if TYPE_CHECKING:
    from endolens.datasets.samples import Dataset

MAX_DISPLAYED_PROBLEMS = 50


class DatasetError(EndolensError):
    """`problems` holds every problem; the message shows the first `MAX_DISPLAYED_PROBLEMS`."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"{len(self.problems)} problems:", *self.problems[:MAX_DISPLAYED_PROBLEMS]]
        if len(self.problems) > MAX_DISPLAYED_PROBLEMS:
            lines.append(f"and {len(self.problems) - MAX_DISPLAYED_PROBLEMS} more")
        return "\n  ".join(lines)


def report_unpaired(dataset: "Dataset", kind: str, paths: Iterable[Path], remedy: str) -> None:
    """Append a problem to `dataset` that lists `paths`, if there are any, as files of this `kind`."""
    if names := [os.path.relpath(path, dataset.directory) for path in paths]:
        dataset.problems.append(f"{dataset.directory}: {kind} ({len(names)}): {format_list(names, 100)}. {remedy}.")
