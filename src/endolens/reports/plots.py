"""Plots as plain numbers. templates/plots.html draws them as inline SVG, so no plotting library is needed."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

MAX_SCATTER_POINTS = 1000


class Axis(NamedTuple):
    label: str
    ticks: Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1)
    """The first and the last are the axis's limits."""
    tick_format: str = "{:g}"
    is_log: bool = False

    @classmethod
    def from_values(cls, label: str, values: Sequence[float], pattern: str = "{:g}", min_step: float = 1e-3) -> Self:
        """Return a linear axis that covers `values` with about five round ticks."""
        low, high = min(values), max(values)
        raw_step = max((high - low) / 5, min_step)
        unit = 10 ** math.floor(math.log10(raw_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= raw_step)
        first, last = math.floor(low / step), math.ceil(high / step)
        return cls(label, [index * step for index in range(first, max(last, first + 1) + 1)], pattern)

    def get_position(self, value: float) -> float:
        """Return 0 at the first tick and 1 at the last. A `value` beyond them is clipped."""
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        return math.log(value / low) / math.log(high / low) if self.is_log else (value - low) / (high - low)


class Series(NamedTuple):
    kind: Literal["line", "scatter", "bars", "marker"]
    points: Sequence[tuple[float, float]]
    name: str = ""
    band: Sequence[tuple[float, float]] = ()
    """The polygon of a confidence interval, drawn behind a line."""


class Plot(NamedTuple):
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]


def create_scatter_series(xs: Iterable[float], ys: Iterable[float]) -> Series:
    """Return the points, subsampled evenly to at most MAX_SCATTER_POINTS to bound the page's size."""
    points = list(zip(xs, ys, strict=True))
    return Series("scatter", points[:: len(points) // (MAX_SCATTER_POINTS + 1) + 1])
