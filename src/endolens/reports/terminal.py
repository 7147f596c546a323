"""An evaluation and a comparison as lines of plain text."""

from collections.abc import Iterable, Iterator

from endolens.reports import metric_formats
from endolens.reports.comparison_tables import ComparisonTable, list_sections
from endolens.reports.metric_formats import (
    CLASS_METRICS,
    HEADLINE_METRICS,
    IMAGE_METRICS,
    MEAN_LABEL,
    VIDEO_METRICS,
    JsonObject,
    describe_intervals,
)


def format_evaluation(summary: JsonObject) -> Iterator[str]:
    """Yield the headline metrics and notes of `summary`, the content of summary.json."""
    noun = metric_formats.get_target_noun([summary["source"]], summary["datasets"].values())
    for name, dataset in summary["datasets"].items():
        classes = metric_formats.get_class_entries(dataset)
        empty = f", {dataset['empty_frames']} of them {noun}-free" if dataset["empty_frames"] and not classes else ""
        method = f"protocol {summary['protocol']}; {describe_intervals(dataset)}"
        yield f"{name}: {dataset['frames']} frames{empty}; {method}"
        for class_name, record in classes.items():
            yield f" {class_name}: in {record['polyp_frames']} frames, absent from {record['empty_frames']}"
            yield from _format_metrics(record, CLASS_METRICS, noun)
        if classes:
            yield f" {MEAN_LABEL}"
        yield from _format_metrics(dataset, HEADLINE_METRICS, noun)
        yield from (f"  Note: {note}" for note in dataset["notes"])
    pooled = [("All videos", summary["all_videos"])] if summary.get("all_videos") else []
    for name, video in [*summary["videos"].items(), *pooled]:
        targets = f"{video['polyps']} {noun}{'' if video['polyps'] == 1 else 's'}"
        duration = f"{video['duration_s']:.1f} s{metric_formats.describe_frame_rate(video)}"
        yield f"{name}: {video['frames']} frames, {duration}, {targets}" + "; no smoothing" * (
            not summary.get("smoothing")
        )
        yield f"  {'Persistence rule':<28}{'off':>8}{'on':>8}"
        records = video["without_persistence"], video["with_persistence"]
        for key, metric in VIDEO_METRICS.items():
            values = "".join(f"{metric.format_value(record[key]):>8}" for record in records)
            intervals = [metric.format_interval(record["intervals"].get(key)) for record in records]
            yield f"  {metric.get_label(noun):<28}{values}" + (f"  ({'; '.join(intervals)})" if all(intervals) else "")


def format_comparison(comparison: JsonObject) -> Iterator[str]:
    """Yield each dataset's Dice and sensitivity (with no target, its false alarm rate) from comparison.json."""
    baseline, datasets = comparison["baseline"], comparison["datasets"].values()
    noun = metric_formats.get_target_noun(comparison["sources"].values(), (d["scores"][baseline] for d in datasets))
    for labels, compared in list_sections(comparison):
        scores = compared["scores"]
        keys = metric_formats.select_defined_metrics(scores.values(), ("dice", "polyp_sensitivity"))
        for key in keys or ["false_alarm_rate"]:
            method = f"protocol {comparison['protocol']}; {describe_intervals(scores[baseline])}"
            yield f"{', '.join(labels)}: {IMAGE_METRICS[key].get_label(noun)}; {method}"
            yield from (_format_line(name, record, key) for name, record in scores.items())
            for name, difference in compared["differences"].items():
                yield _format_line(f"{name} - {baseline}", difference, key, "+")
    yield from comparison["notes"]


def _format_metrics(record: JsonObject, keys: Iterable[str], noun: str) -> Iterator[str]:
    for key, metric in metric_formats.select_headline_metrics([record], keys).items():
        yield _format_line(metric.get_label(noun), record, key)


def _format_line(label: str, record: JsonObject, key: str, sign: str = "") -> str:
    interval = IMAGE_METRICS[key].format_interval(record["intervals"][key], sign)
    return f"  {label:<28}{IMAGE_METRICS[key].format_value(record[key], sign):>8}" + (interval and f"  ({interval})")


def format_table(table: ComparisonTable) -> Iterator[str]:
    """Yield the header and the rows of `table`, in aligned columns."""
    rows = [table.header, *([cell.text for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
