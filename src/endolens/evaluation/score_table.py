"""The per-frame scores of a dataset, and their aggregation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from endolens.evaluation.protocols import MetricProtocol
from endolens.evaluation.statistics import Column, Fractions, compute_estimates
from endolens.metrics.counts import ConfusionCounts, get_overlap_fractions
from endolens.metrics.detection import FINDING_COUNTS, REGION_COUNTS

SEGMENTATION_COLUMNS = (
    *("dice", "iou", "recall", "precision", "soft_dice", "mae", "s_measure", "e_measure", "weighted_f"),
    *("ber", "accuracy", "hd", "hd95", "row_hd"),
)
RESTORATION_COLUMNS = ("psnr", "ssim", "input_psnr", "input_ssim")
VERSION_2_COLUMNS = (*FINDING_COUNTS, "boxes")
COUNT_COLUMNS = (*REGION_COUNTS, "false_alarm", "near_training", *ConfusionCounts._fields, *VERSION_2_COLUMNS)
COLUMNS = (*SEGMENTATION_COLUMNS, *RESTORATION_COLUMNS, *COUNT_COLUMNS)
SMALL_AREA_FRACTION, LARGE_AREA_FRACTION = 0.025, 0.2
DEFAULT_CLASS_NAME = "target"
"""The name of the single class when neither `--classes` nor a model gives one."""
_METRICS_BY_SIZE = ("dice", "iou", "recall", "polyp_sensitivity")


@dataclass(frozen=True)
class ScoreTable:
    """The scores of each class on each frame.

    `table[column]` and the properties are (frames,) for one class, and (classes, frames) for several.
    """

    names: list[str]
    """The frames' names."""
    class_names: tuple[str, ...]
    values: NDArray[np.float64]
    """(classes, frames, COLUMNS). NaN is an undefined value."""
    groups: list[str] | None = None
    """Each frame's video or patient. None if the frames are taken as independent."""

    def __getitem__(self, column: str) -> Column:
        values = self.values[..., COLUMNS.index(column)]
        return values if len(values) > 1 else values[0]

    def select_rows(self, rows: NDArray[np.intp] | list[int]) -> Self:
        """Return the table of those frame indices, in that order."""
        groups = self.groups and [self.groups[row] for row in rows]
        return replace(self, names=[self.names[row] for row in rows], values=self.values[:, rows], groups=groups)

    def select_classes(self, *names: str) -> Self:
        """Return the table of the classes `names`, in that order."""
        return replace(self, class_names=names, values=self.values[[self.class_names.index(name) for name in names]])

    @property
    def pixel_count(self) -> Column:
        """Each frame's number of scored pixels."""
        return self["tp"] + self["fp"] + self["fn"] + self["tn"]

    @property
    def target_fraction(self) -> Column:
        """The fraction of each frame that the ground truth covers."""
        return (self["tp"] + self["fn"]) / np.maximum(self.pixel_count, 1)

    @property
    def has_target(self) -> NDArray[np.bool_]:
        """Whether each frame's ground truth is non-empty."""
        return self.target_fraction > 0

    @property
    def has_boxes(self) -> NDArray[np.bool_]:
        """Whether each frame's ground truth has a box without an outline, so that it has no segmentation metric."""
        return self["boxes"] > 0

    @property
    def has_outline(self) -> NDArray[np.bool_]:
        """Whether each frame counts in the segmentation means."""
        return self.has_target & ~self.has_boxes

    def get_fractions(self, protocol: MetricProtocol) -> Fractions:
        """Return each metric's terms. Segmentation means exclude frames with no target, which would inflate them."""
        has_target, counts = self.has_target, ConfusionCounts(*(self[column] for column in ConfusionCounts._fields))
        fractions = {name: self._get_mean_terms(name, has_target) for name in SEGMENTATION_COLUMNS}
        fractions |= {name: self._get_mean_terms(name, np.ones_like(has_target)) for name in RESTORATION_COLUMNS}
        fractions |= {f"mean_{name}": fractions[name] for name in ("dice", "iou") if protocol.is_pooled}
        is_pooled = ~self.has_boxes & self.has_outline.any(axis=-1, keepdims=True)
        for name, (numerator, denominator) in get_overlap_fractions(counts).items():
            fractions[f"pooled_{name}"] = numerator * is_pooled, denominator * is_pooled
            if protocol.is_pooled:
                fractions[name] = fractions[f"pooled_{name}"]
        found, total = self["polyps_found"], self["polyps"]
        finding_count, false_count = (np.nan_to_num(self[column]) for column in FINDING_COUNTS)
        return fractions | {
            "polyp_sensitivity": (found, total),
            "polyp_sensitivity_without_specks": (found - self["specks_found"], total - self["specks"]),
            "false_alarm_rate": self._get_mean_terms("false_alarm", ~has_target),
            "finding_precision": (finding_count - false_count, finding_count * has_target.any(axis=-1, keepdims=True)),
            "false_findings_per_frame": self._get_mean_terms("false_findings", self.pixel_count > 0),
        }

    def _get_mean_terms(self, column: str, rows: NDArray[np.bool_]) -> tuple[Column, Column]:
        is_counted = rows & ~np.isnan(self[column])
        return np.where(is_counted, self[column], 0), is_counted.astype(np.float64)

    def compute_summary(self, protocol: MetricProtocol) -> dict[str, Any]:
        """Return every metric with its interval, the frame and region counts, and the metrics by target size.

        With several classes, each metric is the mean over classes and each count is the sum.
        """
        fraction, has_target, is_clear = self.target_fraction, self.has_target, self["tp"] + self["fp"] == 0
        is_empty = ~has_target & (self.pixel_count > 0)  # a frame whose pixels are all ignored is not a negative
        counts = {
            "polyp_frames": has_target,
            "box_frames": self.has_boxes,
            "empty_frames": is_empty,
            "missed_frames": has_target & is_clear,
            "clear_frames": is_empty & is_clear,
            "false_alarm_frames": self["false_alarm"] == 1,
            **{name: self[name] for name in ("polyps", "polyps_found", "specks")},
            "restoration_frames": ~np.isnan(np.atleast_2d(self["input_psnr"])[0]),
        }
        sizes = np.select([fraction < SMALL_AREA_FRACTION, fraction > LARGE_AREA_FRACTION], [0, 2], 1)
        by_size = {
            name: self._select_cells(is_selected).estimate_metrics(protocol, _METRICS_BY_SIZE)
            for index, name in enumerate(("small", "medium", "large"))
            if (is_selected := np.atleast_2d(has_target & (sizes == index))).any()
        }
        totals = {name: int(column.sum()) for name, column in counts.items()}
        return self.estimate_metrics(protocol) | totals | {"by_size": by_size}

    def _select_cells(self, is_selected: NDArray[np.bool_]) -> Self:
        """Keep the (classes, frames) cells of `is_selected`. Other cells become zero, and count in no metric."""
        table = replace(self, values=np.where(is_selected[..., None], self.values, 0))
        return table.select_rows(np.flatnonzero(is_selected.any(axis=0)))

    def estimate_metrics(self, protocol: MetricProtocol, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return `frames`, `groups`, and the metrics `names` (by default, all) as `compute_estimates` does."""
        fractions = self.get_fractions(protocol)
        estimates = compute_estimates({name: fractions[name] for name in names or fractions}, groups=self.groups)
        return {"frames": len(self.names), "groups": self.groups and len(set(self.groups))} | estimates

    def compute_values(self, protocol: MetricProtocol, names: Sequence[str]) -> list[float | None]:
        """Return the metrics `names` of `estimate_metrics`, without the cost of their intervals."""
        fractions, values = self.get_fractions(protocol), []
        for name in names:
            numerators, denominators = (np.atleast_2d(terms).sum(axis=1) for terms in fractions[name])
            ratios = numerators[denominators > 0] / denominators[denominators > 0]
            values.append(float(ratios.mean()) if ratios.size else None)
        return values


def concatenate_tables(tables: Sequence[ScoreTable]) -> ScoreTable:
    """Return the frames of all `tables`, which have the same classes, as one table without groups."""
    names = [name for table in tables for name in table.names]
    return ScoreTable(names, tables[0].class_names, np.concatenate([table.values for table in tables], axis=1))
