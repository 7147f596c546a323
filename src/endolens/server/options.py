"""The query parameters of the HTTP API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from endolens.core.validation import FrozenModel
from endolens.inference.video.tracking import PERSISTENCE_S
from endolens.workflows.predict.settings import BatchSettings


def _split_commas(values: Any) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


class QueryOptions(FrozenModel):
    """The parameters of every POST route."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=False)

    threshold: float | None = Field(None, gt=0, lt=1, description="Outline the pixels whose probability is above this.")
    min_confidence: float | None = Field(None, ge=0, lt=1, description="Discard regions with a lower confidence.")
    every: int = Field(1, ge=1, le=10**6, description="Analyse one video frame in this many.")
    persistence: float = Field(PERSISTENCE_S, ge=0, description="Seconds that a finding must last to be tracked.")

    def to_batch_settings(self, save: tuple[str, ...] | None, redact: bool) -> BatchSettings:
        """Return the settings of a batch that saves the outputs `save`, or the default ones for None."""
        return BatchSettings(save=save, every=self.every, persistence_s=self.persistence, redact=redact)


class PredictOptions(QueryOptions):
    include: Annotated[list[Literal["mask", "overlay", "restored", "outlines"]], BeforeValidator(_split_commas)] = (
        Field([], description="For a still: what to add to the response, separated by commas.")
    )


class ResultsOptions(QueryOptions):
    save: str | None = Field(None, description="As for `endolens predict --save`.")
