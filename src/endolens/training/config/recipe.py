"""Every setting of a training run; docs/reference/recipes.md describes each. The presets override these defaults."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, field_validator, model_validator

from endolens.core.errors import UsageError
from endolens.core.validation import FrozenModel

UnitFloat = Annotated[float, Field(ge=0, le=1)]
Coefficient = Annotated[float, Field(ge=0, le=1000)]
BatchSize = Annotated[int, Field(ge=2, le=65536)]  # BatchNorm needs two samples

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DURATION = r"([0-9]{1,12}(?:\.[0-9]+)?) ?(hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s) ?"


class TrainingLength(NamedTuple):
    amount: float
    unit: str
    """"steps", "epochs" or "seconds"."""


def parse_length(text: str) -> TrainingLength:
    """Parse a length such as "1h30m", "500 steps" or "20 epochs", or raise UsageError."""
    normalized, amount, unit = text.strip().lower(), 0.0, "seconds"
    if match := re.fullmatch(r"([0-9]{1,12}) ?(step|epoch)s?", normalized):
        amount, unit = int(match[1]), f"{match[2]}s"
    elif re.fullmatch(f"(?:{_DURATION})+", normalized):
        amount = sum(float(number) * _UNIT_SECONDS[name[0]] for number, name in re.findall(_DURATION, normalized))
    if not amount:
        raise UsageError(f"{text!r} is not a length of training. Write it as 90s, 10m, 1h30m, 500 steps or 20 epochs.")
    return TrainingLength(amount, unit)


class _RecipeSection(FrozenModel):
    model_config = ConfigDict(strict=True)


class DataSettings(_RecipeSection):
    size: int = Field(default=352, ge=64, le=2048)
    stored_scale: float = Field(default=1.0, ge=1, le=4)
    scales: list[Annotated[float, Field(ge=0.25, le=4)]] = Field(default=[1.0], min_length=1)
    crop: bool = True
    augment: Literal["none", "paper", "field", "scopes"] = "none"
    weights: dict[str, Annotated[float, Field(ge=0.001, le=1000)]] = Field(default={})

    @property
    def input_sizes(self) -> list[int]:
        """The sizes at which each batch is trained, one step each."""
        return [self.size if scale == 1 else max(64, 32 * round(self.size * scale / 32)) for scale in self.scales]

    @property
    def cache_size(self) -> int:
        """The width and height of a cached training frame."""
        return round(self.size * self.stored_scale)


class DegradationSettings(_RecipeSection):
    recipe: Literal["field", "mixed", "paper", "paper-shifted", "blur", "fog", "glare"] = "field"
    probability: UnitFloat = 0.0
    severity: float = Field(default=1.0, ge=0, le=3)


class LossSettings(_RecipeSection):
    mask: Literal["structure", "weighted", "dice", "bce-dice"] = "structure"
    mask_weight: Coefficient = 1.0
    restoration: Literal["charbonnier", "mse", "l1", "edges"] = "charbonnier"
    restoration_weight: Coefficient = 1.0
    locos: Literal["off", "rising", "literal", "fixed", "released"] = "off"
    locos_floor: UnitFloat = 1 / 3
    peak_weight: Coefficient = 0.0
    cache_teacher: bool = False
    teacher_size: int = Field(default=0, ge=0, le=2048)
    teacher_mask_weight: Coefficient = 4.0
    teacher_feature_weight: Coefficient = 3.0


class OptimiserSettings(_RecipeSection):
    method: Literal["adamw", "muon"] = "adamw"
    learning_rate: Coefficient = 1e-3
    encoder_rate: Coefficient = 1.0
    frozen_encoder_fraction: UnitFloat = 0.0
    layer_decay: UnitFloat = 1.0
    weight_decay: UnitFloat = 0.0
    decay_vectors: bool = False
    clip_norm: Coefficient = 0.0
    clip_value: Coefficient = 0.0
    average_decay: float = Field(default=0.0, ge=0, le=0.99999)


class ScheduleSettings(_RecipeSection):
    length: str = "100 epochs"
    batch_size: BatchSize = 16
    cpu_batch_limit: BatchSize = 8
    warm_up: UnitFloat = 0.0
    final_rate: UnitFloat = 1.0

    @field_validator("length")
    @classmethod
    def _check_length(cls, text: str) -> str:
        parse_length(text)
        return text


class ValidationSettings(_RecipeSection):
    share: float = Field(default=0.1, ge=0, le=0.9)
    group: str = ""
    detect_sequences: bool = True
    checks: int = Field(default=20, ge=1, le=100_000)
    degraded: bool = False
    keep: Literal["best", "last"] = "best"


class MachineSettings(_RecipeSection):
    """Settings that affect speed and memory only. They may change when a run is resumed."""

    compile: Literal["auto", "always", "never"] = "auto"
    precision: Literal["auto", "float32"] = "auto"
    graphs: bool = True
    cache: Literal["auto", "device", "stream"] = "auto"
    checkpoint_seconds: float = Field(default=30.0, ge=0, le=86400)


class Recipe(_RecipeSection):
    seed: int = Field(default=0, ge=0, lt=2**32)
    network: dict[str, Any] = Field(default={})
    """The architecture's options, which it validates itself."""
    data: DataSettings = DataSettings()
    degradation: DegradationSettings = DegradationSettings()
    loss: LossSettings = LossSettings()
    optimiser: OptimiserSettings = OptimiserSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    validation: ValidationSettings = ValidationSettings()
    machine: MachineSettings = MachineSettings()

    @model_validator(mode="before")
    @classmethod
    def _check_sections(cls, config: Any) -> Any:
        """A key without its section is a common mistake, so its error names the section."""
        for section, field in cls.model_fields.items():
            for key in getattr(field.annotation, "model_fields", {}).keys() & dict(config):
                raise ValueError(f"Unknown key {key!r}. Did you mean '{section}.{key}'?")
        return config
