"""The base class of effects."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

Float = Annotated[float, Field(strict=True, ge=-100, le=100)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


@dataclass(frozen=True)
class Effect(ABC):
    """The parameters of one effect on one image. pydantic validates them when they are read from a file.

    Lengths are fractions of the image's shorter edge and positions are fractions of its width and height, so an effect
    is independent of the resolution.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")
    linear_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are proportional to the severity."""

    def scale_severity(self, severity: float) -> Self:
        """Return the same effect, weaker for `severity` below 1 and stronger above."""
        return replace(self, **{name: getattr(self, name) * severity for name in self.linear_fields})

    @classmethod
    @abstractmethod
    def apply(cls, images: Tensor, effects: Sequence[Self]) -> Tensor:
        """Return new (B, 3, H, W) `images` in 0..1, each changed by its own effect. `effects` have one `variant`."""

    @property
    def variant(self) -> Hashable:
        """The key that two effects of one class must have in common to run in one batch."""
        return None


def to_device(values: Any, like: Tensor) -> Tensor:
    """Return host `values` with the device and dtype of `like`, without synchronising the device."""
    values = torch.as_tensor(values, dtype=like.dtype)
    return (values.pin_memory() if like.is_cuda else values).to(like.device, non_blocking=True)


def make_column_tensors(like: Tensor, rows: Sequence[Sequence[float]]) -> tuple[Tensor, ...]:
    """Return a (B, 1, 1, 1) tensor on the device of `like` for each column of `rows`, which has a row per image."""
    return to_device(rows, like)[:, :, None, None].split(1, dim=1)
