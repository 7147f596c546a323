"""How each metric is labelled and rounded, in pages, tables and the terminal."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

UNDEFINED = "–"
MEAN_LABEL = "Mean over classes"
JsonObject = Mapping[str, Any]


class MetricFormat(NamedTuple):
    label: str
    higher_is_better: bool = True
    spec: str = ".3f"

    def get_label(self, noun: str) -> str:
        """Return the label, with `noun` as the name of the target."""
        return self.label.replace("polyp", noun)

    def get_title(self, noun: str) -> str:
        """Return the label, with an arrow in the direction of better values."""
        return f"{self.get_label(noun)} {'↑' if self.higher_is_better else '↓'}"

    def format_value(self, value: float | None, sign: str = "") -> str:
        """Return `value` rounded, or a dash for None. `sign` is "+" for a difference."""
        return UNDEFINED if value is None else format(value, sign + self.spec)

    def format_interval(self, interval: list[float] | None, sign: str = "") -> str:
        """Return "LOW to HIGH", or an empty string for None."""
        return " to ".join(self.format_value(bound, sign) for bound in interval or ())


IMAGE_METRICS = {
    "dice": MetricFormat("Dice"),
    "iou": MetricFormat("IoU"),
    "recall": MetricFormat("Recall"),
    "precision": MetricFormat("Precision"),
    "mean_dice": MetricFormat("Mean Dice"),
    "mean_iou": MetricFormat("Mean IoU"),
    "max_dice": MetricFormat("Max Dice"),
    "soft_dice": MetricFormat("Soft Dice"),
    "mae": MetricFormat("MAE", False, ".4f"),
    "s_measure": MetricFormat("S-measure"),
    "e_measure": MetricFormat("E-measure"),
    "max_e_measure": MetricFormat("Max E-measure"),
    "weighted_f": MetricFormat("Weighted F"),
    "ber": MetricFormat("BER", False),
    "accuracy": MetricFormat("Accuracy"),
    "hd": MetricFormat("Hausdorff (px)", False, ".1f"),
    "hd95": MetricFormat("HD95 (px)", False, ".1f"),
    "row_hd": MetricFormat("Row-wise distance", False, ".2f"),
    "pooled_dice": MetricFormat("Pooled Dice"),
    "pooled_iou": MetricFormat("Pooled IoU"),
    "pooled_recall": MetricFormat("Pooled recall"),
    "pooled_precision": MetricFormat("Pooled precision"),
    "polyp_sensitivity": MetricFormat("Per-polyp sensitivity", spec=".1%"),
    "polyp_sensitivity_without_specks": MetricFormat("… without specks", spec=".1%"),
    "false_alarm_rate": MetricFormat("False alarms", False, ".1%"),
    "finding_precision": MetricFormat("Per-finding precision", spec=".1%"),
    "false_findings_per_frame": MetricFormat("False findings per frame", False),
    "psnr": MetricFormat("PSNR (dB)", spec=".2f"),
    "input_psnr": MetricFormat("Input PSNR (dB)", spec=".2f"),
    "ssim": MetricFormat("SSIM"),
    "input_ssim": MetricFormat("Input SSIM"),
}
HEADLINE_METRICS = ("dice", "iou", "hd95", "polyp_sensitivity", "false_alarm_rate", "psnr", "input_psnr")
DETECTION_METRICS = ("finding_precision", "false_findings_per_frame")
"""Headline metrics only for frames with boxes, which have no Dice."""
CLASS_METRICS = ("dice", "iou", "hd95", "polyp_sensitivity", "false_alarm_rate")

VIDEO_METRICS = {
    "polyp_sensitivity": MetricFormat("Per-polyp sensitivity", spec=".0%"),
    "time_to_first_detection_s": MetricFormat("Time to first detection (s)", False, ".2f"),
    "frame_sensitivity": MetricFormat("Per-frame sensitivity", spec=".1%"),
    "dice": IMAGE_METRICS["dice"],
    "flicker": MetricFormat("Flicker", False),
    "loose_findings": MetricFormat("Loose findings", False, ".0f"),
    "false_alarms": MetricFormat("False alarms", False, ".0f"),
    "false_alarms_per_minute": MetricFormat("False alarms per minute", False, ".1f"),
}


def describe_frame_rate(video: JsonObject) -> str:
    """Return the assumption behind the duration of a video's entry, with a leading space, or nothing."""
    return f" at an assumed {rate:g} frames per second" if (rate := video.get("assumed_frame_rate")) else ""


def get_class_entries(dataset: JsonObject) -> JsonObject:
    """Return the `classes` of a dataset's entry, or nothing for a single class, which the entry itself describes."""
    return dataset["classes"] if len(dataset["classes"]) > 1 else {}


def get_target_noun(sources: Iterable[JsonObject], datasets: Iterable[JsonObject]) -> str:
    """Return "polyp" if a model or a standard test set says that the target is one, and otherwise "target"."""
    is_polyp = any(source.get("target") == "polyp" for source in sources) or any(d["standard_set"] for d in datasets)
    return "polyp" if is_polyp else "target"


def select_defined_metrics(
    records: Iterable[JsonObject], keys: Iterable[str] = IMAGE_METRICS
) -> dict[str, MetricFormat]:
    """Return the formats of those `keys` that have a value in at least one of `records`."""
    defined = {key for record in records for key, value in record.items() if value is not None}
    return {key: IMAGE_METRICS[key] for key in keys if key in defined}


def select_headline_metrics(records: Iterable[JsonObject], keys: Iterable[str]) -> dict[str, MetricFormat]:
    """As `select_defined_metrics`, with the DETECTION_METRICS too if one of `records` has frames with boxes."""
    records = list(records)
    has_boxes = any(record["box_frames"] for record in records)
    return select_defined_metrics(records, (*keys, *(DETECTION_METRICS if has_boxes else ())))


def describe_intervals(record: JsonObject) -> str:
    """Return what the intervals of a dataset's entry resample, for a heading."""
    return "95% intervals" + (f" over {record['groups']} groups" if record["groups"] else "")
