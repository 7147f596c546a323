"""The options of one training run."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, field_validator, model_validator

from endolens.core.validation import FrozenModel
from endolens.datasets.labels import parse_classes, split_classes
from endolens.modelfile.info import MAX_CLASS_COUNT
from endolens.training.config.loading import Config, parse_setting, read_config


def _to_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | int | Path | dict) else value


Item = TypeVar("Item")
Repeatable = Annotated[list[Item], BeforeValidator(_to_list), Field(default_factory=list)]


class TrainingJob(FrozenModel):
    """Each field is the `endolens train` option of the same name."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    datasets: Annotated[list[Path], BeforeValidator(_to_list), Field(min_length=1)]
    output: Path
    model: str | None = None
    encoder: str | None = None
    encoder_weights: Path | None = None
    init: str | Path | None = None
    init_encoder: str | Path | None = None
    from_scratch: bool = False
    teacher: str | Path | None = None
    unlabelled: Repeatable[Path]
    classes: Repeatable[str]
    """Items of the form NAME or NAME=LABEL. A string is split at commas, as on the command line."""
    label: Repeatable[str]
    ignore_label: Repeatable[str]
    target: str | None = None
    terms: str = ""
    time: str | None = None
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    batch_size: int | None = None
    size: int | None = None
    seed: int | None = None
    validation: Repeatable[Path]
    validation_share: float | None = None
    group: str | None = None
    config: Repeatable[str | Path | Config]
    set: Repeatable[str]
    device: str = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    redact: bool = True
    resume: bool = False
    overwrite: bool = False

    @field_validator("classes", mode="before")
    @classmethod
    def _split_classes(cls, value: Any) -> Any:
        return split_classes(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if sum(length is not None for length in (self.time, self.steps, self.epochs)) > 1:
            raise ValueError("Give only one of --time, --steps and --epochs.")
        if sum(map(bool, (self.init, self.init_encoder, self.from_scratch, self.encoder_weights))) > 1:
            raise ValueError("Give only one of --init, --init-encoder, --from-scratch and --encoder-weights.")
        if self.unlabelled and not self.teacher:
            raise ValueError("--unlabelled frames need a --teacher to label them.")
        if self.classes and (self.label or self.target):
            raise ValueError("--classes names and selects the classes itself. Leave out --label and --target.")
        if len(self.class_names) > MAX_CLASS_COUNT:
            raise ValueError(f"--classes takes at most {MAX_CLASS_COUNT} classes, got {len(self.class_names)}.")
        return self

    @property
    def class_names(self) -> list[str]:
        """The names in `classes`. Empty for a job with one unnamed target."""
        return list(parse_classes(self.classes))

    @property
    def class_count(self) -> int:
        """The number of output channels."""
        return len(self.class_names) or 1

    @cached_property
    def overrides(self) -> list[Config]:
        """The layers that go over the presets: each `config`, each `set`, then the options that name a setting."""
        length = f"{self.steps} steps" if self.steps else f"{self.epochs} epochs" if self.epochs else self.time
        sections: Config = {
            "network": {"encoder": self.encoder},
            "data": {"size": self.size},
            "schedule": {"length": length, "batch_size": self.batch_size, "cpu_batch_limit": self.batch_size},
            "validation": {"share": self.validation_share, "group": self.group},
        }
        return [
            *(source if isinstance(source, dict) else read_config(source) for source in self.config),
            *map(parse_setting, self.set),
            {name: {key: value for key, value in keys.items() if value is not None} for name, keys in sections.items()},
            {} if self.seed is None else {"seed": self.seed},
        ]
