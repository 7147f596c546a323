"""The settings of a batch."""

from pydantic import Field, field_validator

from endolens.core.errors import UsageError, make_unknown_name_error
from endolens.core.validation import FrozenModel
from endolens.inference.video.tracking import PERSISTENCE_S
from endolens.media.sources import MediaKind

SAVE_CHOICES = ("masks", "overlays", "restored", "coco", "clips", "frames")


class BatchSettings(FrozenModel):
    """What a batch analyses and writes."""

    save: tuple[str, ...] | None = None
    """Names from SAVE_CHOICES. None saves overlays and restored frames, and masks for stills."""
    every: int = Field(default=1, ge=1)
    """The frame stride."""
    persistence_s: float = Field(default=PERSISTENCE_S, ge=0)
    smoothing: bool = True
    """Whether a video's outlines and restoration are smoothed across frames."""
    notice: str = ""
    """Shown at the top of the report."""
    redact: bool = True
    """Whether written images are black outside the field of view, and blank on out-of-body frames."""

    @field_validator("save")
    @classmethod
    def _check_save_choices(cls, choices: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name in choices or ():
            if name not in SAVE_CHOICES:
                raise make_unknown_name_error("--save choice", name, (*SAVE_CHOICES, "none"))
        return choices

    @property
    def saves_frames(self) -> bool:
        """Whether frames.csv is written."""
        return "frames" in (self.save or ())

    def get_save_choices(self, kind: MediaKind, restores: bool) -> set[str]:
        """Return the outputs of an input of `kind`. `restores` is whether the model has a restoration output."""
        if self.save is None:
            return {"overlays", *(["restored"] if restores else []), *(["masks"] if kind is MediaKind.STILL else [])}
        if "restored" in self.save and not restores:
            raise UsageError("This model makes masks only. Leave `restored` out of --save, or use lite.")
        return set(self.save)


def parse_save_choices(text: str | None) -> tuple[str, ...] | None:
    """Return `BatchSettings.save` for the comma-separated value of `--save`."""
    if text is None:
        return None
    names = {name.strip().lower() for name in text.split(",")}
    if "none" in names and len(names) > 1:
        raise UsageError("--save none cannot be combined with other choices.")
    return tuple(sorted(names - {"none"}))
