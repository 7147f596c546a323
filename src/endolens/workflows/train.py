"""`endolens.train`, which the `train` command calls too."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from endolens.core.errors import UsageError
from endolens.core.extras import require_extra
from endolens.core.validation import validate_model
from endolens.modelfile.info import ModelInfo
from endolens.training.config.job import TrainingJob
from endolens.training.config.loading import build_recipe
from endolens.workspace.dataset import list_workspace_classes, open_path_or_workspace

if TYPE_CHECKING:
    from endolens.workflows.cross_validation import CrossValidation

PathLike = str | os.PathLike[str]


@overload
def train(
    datasets: PathLike | Sequence[PathLike], output: PathLike, *, folds: None = None, **options: Any
) -> ModelInfo | None: ...
@overload
def train(
    datasets: PathLike | Sequence[PathLike], output: PathLike, *, folds: int, **options: Any
) -> "CrossValidation": ...
def train(
    datasets: PathLike | Sequence[PathLike], output: PathLike, *, folds: int | None = None, **options: Any
) -> "ModelInfo | CrossValidation | None":
    """Train a model, and write it to `output/model.safetensors`.

    Args:
        datasets: One dataset or review workspace, or a list of them.
        output: The run directory.
        folds: Instead, cross-validate with this many folds, each in `output/fold-N`.
        **options: The options of `endolens train`, with underscores, such as `init="lite"` or `batch_size=8`. A
            repeatable option takes one value or a list. `config` also takes a dictionary of recipe sections.

    Returns:
        The metadata of the model file. With several devices, every process but the main one returns None. With
        `folds`, a `CrossValidation` of `folds` (the rows of folds.csv), `summary` and `models`.

    Raises:
        EndolensError: If an option or a dataset is invalid, or the run fails.
    """
    require_extra("train", "Training")
    job = validate_model(TrainingJob, {"datasets": datasets, "output": output, **options})
    build_recipe(job.overrides)  # report an invalid setting before the slow import of torch
    if not (job.classes or job.label or job.target) and len(classes := list_workspace_classes(job.datasets)) > 1:
        job = validate_model(TrainingJob, {**options, "datasets": datasets, "output": output, "classes": classes})
    if folds is None:
        from endolens.training.trainer import Trainer

        return Trainer(job, opener=open_path_or_workspace).fit()
    if not isinstance(folds, int) or folds < 2:
        raise UsageError(f"--folds must be an integer of at least 2, got {folds!r}.")
    if job.devices * job.nodes > 1:
        raise UsageError("--folds trains each fold on one device. Leave out --devices and --nodes.")

    from endolens.workflows.cross_validation import run_cross_validation

    return run_cross_validation(job, folds)
