"""The table of a cross-validation: each fold, their mean, and the out-of-fold scores of each dataset."""

from collections.abc import Sequence
from statistics import fmean, stdev

from endolens.evaluation.evaluator import ALL_DATASETS
from endolens.reports.comparison_tables import ComparisonTable, TableCell, format_estimate, format_overlap_note
from endolens.reports.metric_formats import JsonObject, MetricFormat, get_target_noun, select_headline_metrics

_METRICS = ("dice", "iou", "hd95", "polyp_sensitivity", "false_alarm_rate", "psnr")


def build_fold_table(folds: Sequence[JsonObject], summary: JsonObject) -> ComparisonTable:
    """Return the table for `folds`, the rows of folds.csv, and `summary`, the out-of-fold summary.json."""
    datasets = summary["datasets"]
    columns, pooled_name = select_headline_metrics(datasets.values(), _METRICS), ALL_DATASETS
    if len(datasets) == 1:
        (pooled_name,) = datasets
    rows = [
        [
            pooled_name,
            fold["fold"],
            fold["frames"],
            *(metric.format_value(fold[key]) for key, metric in columns.items()),
        ]
        for fold in folds
    ]
    means = [_format_mean(metric, [fold[key] for fold in folds]) for key, metric in columns.items()]
    rows.append([pooled_name, "Mean ± SD", "", *means])
    for name, scores in datasets.items():
        rows.append([name, "Out-of-fold", scores["frames"], *(format_estimate(scores, key) for key in columns)])
    noun = get_target_noun([summary["source"]], datasets.values())
    header = ["Dataset", "Fold", "Frames", *(metric.get_title(noun) for metric in columns.values())]
    caption = (
        f"{len(folds)}-fold cross-validation of the {summary['source']['architecture']} architecture, under the "
        "standard protocol. Out-of-fold rows score each frame by the model that held it out, with 95% intervals."
    ) + format_overlap_note("the starting model or the teacher", datasets)
    return ComparisonTable(caption, header, [[TableCell(str(text)) for text in row] for row in rows], 2)


def _format_mean(metric: MetricFormat, column: Sequence[float | None]) -> str:
    values = [value for value in column if value is not None]
    if len(values) < 2:
        return metric.format_value(None)
    return f"{metric.format_value(fmean(values))} ± {metric.format_value(stdev(values))}"
