"""The sampled parameters of one image, and their JSON form."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Annotated, Any, Self

from pydantic import PlainValidator, StrictBool, TypeAdapter

from endolens.core.errors import make_unknown_name_error
from endolens.core.validation import FrozenModel
from endolens.degradation.effects.base import Effect
from endolens.degradation.effects.compression import Compression, LowResolution
from endolens.degradation.effects.fog import DiscFog, Fog, Smoke
from endolens.degradation.effects.glare import Glare, Reflections
from endolens.degradation.effects.optics import Blur, Distortion
from endolens.degradation.effects.sensor import Exposure, Noise

EFFECTS: dict[str, type[Effect]] = {
    kind.__name__: kind
    for kind in (Exposure, Blur, Distortion, Fog, Smoke, DiscFog, Glare, Reflections, Noise, Compression, LowResolution)
}
_create_adapter = cache(TypeAdapter)


def _parse_effect(record: Any) -> Effect:
    values = dict(record) if isinstance(record, dict) else {}
    if (name := str(values.pop("effect", None))) not in EFFECTS:
        raise make_unknown_name_error("effect", name, EFFECTS)
    return _create_adapter(EFFECTS[name]).validate_python(values)


class _DegradationRecord(FrozenModel):
    field_only: StrictBool
    effects: tuple[Annotated[Effect, PlainValidator(_parse_effect)], ...]


@dataclass(frozen=True)
class Degradation:
    """The effects for one image."""

    steps: tuple[Effect | None, ...] = ()
    """In order of application. None is a skipped step, which keeps the steps of a batch aligned."""
    field_only: bool = False
    """Whether the margins around the field of view stay unchanged."""

    @property
    def effects(self) -> list[Effect]:
        return [step for step in self.steps if step]

    def to_record(self) -> dict[str, Any]:
        """Return the parameters as JSON-compatible data."""
        effects = [{"effect": type(effect).__name__, **asdict(effect)} for effect in self.effects]
        return {"field_only": self.field_only, "effects": effects}

    @classmethod
    def from_record(cls, record: Any) -> Self:
        """The inverse of `to_record`. Raises ValueError."""
        parsed = _DegradationRecord.model_validate(record)
        return cls(parsed.effects, parsed.field_only)
