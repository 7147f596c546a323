"""The checkpoint from which an interrupted run resumes."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from endolens.core.errors import FileError, UsageError
from endolens.core.files import write_atomically
from endolens.core.migrations import migrate
from endolens.training.config.loading import build_recipe, drop_removed_keys
from endolens.training.config.recipe import Recipe

FORMAT_VERSION = 2


@dataclass
class TrainingState:
    """The progress of a run. Each item of `losses` and `validations` has a "step"."""

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, float]] = field(default_factory=list)
    best_validation: dict[str, float] = field(default_factory=dict)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)


class Checkpoint(NamedTuple):
    identity: dict[str, Any]
    """The options, the recipe and the data, which must not change when the run is resumed."""
    state: TrainingState
    learner: dict[str, Any]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace `path` atomically."""
    buffer = io.BytesIO()  # writing to a file, torch.save would turn a full disk's OSError into a RuntimeError
    torch.save(checkpoint._asdict() | {"format_version": FORMAT_VERSION, "state": vars(checkpoint.state)}, buffer)
    with write_atomically(path, durable=True) as partial_path:
        partial_path.write_bytes(buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any release, or raise FileError. No code in the file is run."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        content = migrate(stored, FORMAT_VERSION, {1: lambda data: _migrate_version_1(data, path)}, path)
        return Checkpoint(content["identity"], TrainingState(**content["state"]), content["learner"])
    except FileError:
        raise
    except Exception as error:  # a damaged archive can raise anything
        raise FileError(path, "damaged, or not an endolens checkpoint; use --overwrite") from error


def check_identity(stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Raise UsageError unless the `current` job is the one that began the run."""
    if differences := list(_list_differences(stored, current)):
        raise UsageError(
            f"This run began with other settings: {'; '.join(differences[:3])}. Repeat its command with --resume. "
            "To train further in another way, give the run as --init and choose another output directory."
        )


def _list_differences(stored: Any, current: Any, prefix: str = "") -> Iterator[str]:
    """A key that only one release knows is skipped. The keys of `data.weights` are values: they name datasets."""
    if isinstance(stored, dict) and isinstance(current, dict) and prefix != "recipe.data.weights.":
        for key in filter(stored.__contains__, current):
            yield from _list_differences(stored[key], current[key], f"{prefix}{key}.")
    elif stored != current and _join_items(stored) != _join_items(current):
        yield f"{prefix.removeprefix('recipe.')[:-1]} was {stored!r}, not {current!r}"


def _join_items(value: Any) -> Any:
    """Version 1 stored labels joined by commas, which cannot be split again: a label may contain one."""
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else value


def _migrate_version_1(data: dict[str, Any], path: Path) -> dict[str, Any]:
    old, record, learner = data["identity"], data["record"], data["learner"]
    if old["loss"].get("copy_teacher"):  # such a run has no weights for the feature adapter
        raise FileError(path, "loss.copy_teacher was removed, so this run cannot resume; give it as --init")
    sections = drop_removed_keys({name: old[name] for name in Recipe.model_fields if name in old})
    recipe = build_recipe([sections, {"validation": {"detect_sequences": False}}])  # the run keeps its split
    identity = {
        "architecture": old["--model"],
        "from_scratch": old["--from-scratch"],
        "classes": [],
        "labels": [old["--label"]],
        "ignore_labels": [old.get("--ignore-label", "")],
        "recipe": recipe.model_dump(mode="json", exclude={"machine"}),
        "dataset_fingerprint": old["the data"].rpartition(" ")[2],
        "global_batch_size": old["the frames in a step"],
    }
    for key, option in (("init", "--init"), ("init_encoder", "--init-encoder"), ("teacher", "--teacher")):
        match = re.fullmatch(r"(?P<architecture>\S+) \((?P<method>.*)\)", old.get(option) or "", re.DOTALL)
        identity[key] = match and match.groupdict()
    keys = {"checks": "validations", "kept": "best_validation", "kept_weights": "best_weights"}
    learner |= {"ema": learner.pop("average"), "adamw": learner.pop("optimiser")["state"]}
    if muon := learner.get("muon"):
        learner["muon"] = {
            index: {"momentum_buffer": state["momentum"]} for index, state in muon["state"].items() if state
        }
    return {
        "identity": identity,
        "state": {keys.get(key, key): value for key, value in record.items()},
        "learner": learner,
    }
