"""The files of a training run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from endolens.core.errors import UsageError
from endolens.core.files import compute_sha256
from endolens.core.output_directory import OutputDirectory
from endolens.modelfile.locate import RUN_MODEL_FILENAME

EVENT_FILE_PREFIX = "events.out.tfevents."


class RunDirectory:
    """The paths in a run directory, and the policy for replacing them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoint, self.recipe = (
            path / RUN_MODEL_FILENAME,
            path / "checkpoint.pt",
            path / "recipe.toml",
        )
        self.curves, self.samples, self.split = path / "curves.png", path / "samples.jpg", path / "split.csv"
        self.history, self.tensorboard = path / "history.csv", path / "tensorboard"

    def list_result_names(self) -> list[str]:
        """Return the names of the files that a run writes, except TensorBoard's."""
        paths = self.model, self.checkpoint, self.curves, self.samples, self.history, self.split, self.recipe
        return [path.name for path in paths]

    @property
    def has_results(self) -> bool:
        """Whether every file of a finished run exists."""
        return all((self.path / name).exists() for name in self.list_result_names())

    def check_output(self, output: OutputDirectory) -> None:
        """Raise UsageError unless this run may write its files. Nothing is changed."""
        if not output.has_manifest and (self.checkpoint.exists() or self.recipe.exists()):
            output.adopt_files(self.list_result_names())
        # An event file gets its checksum when it is closed, so a killed run's has none.
        event_paths = self.tensorboard.glob(f"{EVENT_FILE_PREFIX}*") if self.recipe.exists() else ()
        output.adopt_files({path.relative_to(self.path).as_posix() for path in event_paths} - output.manifest.names)
        if not output.overwrite and self.model.exists() and not self.checkpoint.exists():
            raise UsageError(f"{self.path} holds a model, and no checkpoint to resume. Replace it with --overwrite.")
        output.check_files(self.list_result_names())

    def prepare_output(self, output: OutputDirectory) -> None:
        """Clear what this run replaces. A run that was killed before its first checkpoint starts again."""
        output.prepare_files(
            self.list_result_names(), stale_names=() if self.checkpoint.exists() else output.list_files()
        )

    @contextmanager
    def record_event_file(self, output: OutputDirectory) -> Iterator[Path]:
        """Yield the path for this attempt's TensorBoard events, and add the file to the manifest afterwards."""
        path = self.tensorboard / f"{EVENT_FILE_PREFIX}{time.time():.6f}"
        try:
            yield path
        finally:
            with suppress(OSError):  # on a full disk, `check_output` adopts the file later
                output.manifest.add_entries([(path.relative_to(self.path).as_posix(), compute_sha256(path))])
                output.manifest.save_entries()
