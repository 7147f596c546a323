"""The metadata of a model file. Safetensors and ONNX files both store it as JSON under one key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, field_validator, model_validator

from endolens.core.errors import FileError
from endolens.core.migrations import Migration, migrate
from endolens.core.validation import FrozenModel, validate_model

FORMAT_VERSION = 2
MIGRATIONS: dict[int, Migration] = {1: dict}
"""Version 2 only adds to version 1: presence heads, int8 weights and several classes."""
METADATA_KEY = "endolens"
MAX_INPUT_SIZE = 2048
MAX_CLASS_COUNT = 255
"""A class map is uint8, with 0 for the background."""
ONE_CLASS_KEYS = {"target": "name", "threshold": "threshold", "min_confidence": "min_confidence"}
"""The keys that a one-class file stores in place of `classes`, and the `ClassSpec` field of each."""
TRAINING_ONLY_OPTIONS = ("sampled_keys",)
"""Network options that belong to one run's recipe. A model file does not pass them on to `--init`."""


class ClassSpec(FrozenModel):
    """One output class of a model, and its operating point."""

    model_config = ConfigDict(strict=True)

    name: str = "polyp"
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """A pixel belongs to a region when its probability is above this."""
    min_confidence: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """A region is a finding when its confidence reaches this."""


class TrainingDataset(FrozenModel):
    """One dataset that the weights depend on."""

    name: str
    frame_count: int | None = None
    origin: Literal["own", "init", "teacher"] = "own"
    """Whether this run trained on it, or inherited it from the initial weights or the teacher."""


class TrainingInfo(FrozenModel):
    """The provenance of the weights."""

    data: str = ""
    """The training data in one line, for tables."""
    datasets: tuple[TrainingDataset, ...] = ()
    method: str = ""
    terms: str = ""
    recipe: dict[str, Any] = Field(default_factory=dict)
    validation: dict[str, Any] = Field(default_factory=dict)
    frame_hashes: str = Field(default="", repr=False)
    """Packed hashes of the training frames, from `endolens.datasets.hashes`."""


class ModelInfo(FrozenModel):
    """All that is needed to rebuild a network and to use its outputs.

    The constructor and `replace` also take `target`, `threshold` and `min_confidence`, which apply to every class.
    """

    model_config = ConfigDict(strict=True)

    architecture: str
    options: dict[str, Any]
    input_size: Annotated[int, Field(ge=32, le=MAX_INPUT_SIZE)]
    """The width and height that an image is resized to."""
    restores: bool
    parameters: int
    gmac: float
    classes: Annotated[tuple[ClassSpec, ...], Field(strict=False, min_length=1, max_length=MAX_CLASS_COUNT)] = (
        ClassSpec(),
    )
    """In the order of the output channels."""
    training: TrainingInfo = TrainingInfo()

    @model_validator(mode="before")
    @classmethod
    def _apply_one_class_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict) or ONE_CLASS_KEYS.keys().isdisjoint(data):
            return data
        changes = {field: data[key] for key, field in ONE_CLASS_KEYS.items() if key in data}
        classes = TypeAdapter(list[ClassSpec]).validate_python(data.get("classes", [{}]))
        other_fields = {key: value for key, value in data.items() if key not in ONE_CLASS_KEYS}
        return other_fields | {"classes": [dict(spec) | changes for spec in classes]}

    @field_validator("classes")
    @classmethod
    def _check_unique_names(cls, classes: tuple[ClassSpec, ...]) -> tuple[ClassSpec, ...]:
        if len({spec.name for spec in classes}) < len(classes):
            raise ValueError(f"class names must be unique, got {[spec.name for spec in classes]}")
        return classes

    @field_validator("options")
    @classmethod
    def _drop_training_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name not in TRAINING_ONLY_OPTIONS}

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class, in the order of the output channels."""
        return tuple(spec.name for spec in self.classes)

    @property
    def target(self) -> str:
        """The class name or, for display, the names of several classes joined by commas."""
        return ", ".join(self.class_names)

    @property
    def threshold(self) -> float:
        """The threshold of the first class."""
        return self.classes[0].threshold

    @property
    def min_confidence(self) -> float:
        """The minimum confidence of the first class."""
        return self.classes[0].min_confidence

    @property
    def crop(self) -> bool:
        """Whether the training frames were cropped to the field of view, which prediction then does too."""
        data = self.training.recipe.get("data")
        return not (isinstance(data, dict) and data.get("crop") is False)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return validate_model(type(self), dict(self) | changes)

    def to_metadata(self) -> dict[str, str]:
        """Return the metadata entries to store in a safetensors or ONNX file."""
        stored = {"format_version": FORMAT_VERSION, **self.model_dump()}
        if len(self.classes) == 1:
            (spec,) = stored.pop("classes")
            stored |= {key: spec[field] for key, field in ONE_CLASS_KEYS.items()}
        return {METADATA_KEY: json.dumps(stored)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str] | None, path: Path) -> Self:
        """Parse the metadata entries of the file `path`, or raise `FileError`."""
        if not metadata or METADATA_KEY not in metadata:
            raise FileError(path, "not an endolens model file; make one with `endolens train` or `endolens export`")
        try:
            stored = json.loads(metadata[METADATA_KEY])
        except (ValueError, RecursionError) as error:
            raise FileError(path, f"its endolens metadata is damaged ({error})") from error
        return validate_model(cls, migrate(stored, FORMAT_VERSION, MIGRATIONS, path), path)
