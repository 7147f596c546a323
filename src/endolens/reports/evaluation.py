"""The page that `endolens evaluate` writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from endolens.core.parallel import map_in_order
from endolens.evaluation.evaluator import ALL_DATASETS, Evaluation
from endolens.evaluation.operating_points import OperatingCurve
from endolens.evaluation.protocols import PROTOCOLS
from endolens.evaluation.score_table import LARGE_AREA_FRACTION, SMALL_AREA_FRACTION
from endolens.reports import metric_formats
from endolens.reports.error_images import render_error_image
from endolens.reports.pages import write_page
from endolens.reports.plots import Axis, Plot, Series, create_scatter_series

MAX_WORST_CASES, MAX_FALSE_ALARM_CASES = 8, 4
_OPERATING_PLOTS = {
    "FROC": ("false_findings_per_frame", "polyp_sensitivity"),
    "Precision-recall": ("polyp_sensitivity", "finding_precision"),
    "Sensitivity by false alarms": ("false_alarm_rate", "polyp_sensitivity"),
}
_FALSE_ALARM_PLOTS = {"False alarms by minimum confidence": ("min_confidence", "false_alarm_rate")}
_SWEEP_ROWS = {
    "Dice": {"dice": ""},
    "Sensitivity": {"polyp_sensitivity": ""},
    "False alarms": {"false_alarm_rate": ""},
    "PSNR (dB)": {"psnr": "Restored", "input_psnr": "Input"},
}
"""For each row of plots, the metrics that it shows, with their names in the legend."""


def write_evaluation_report(
    path: Path,
    summary: Mapping[str, Any],
    evaluations: Mapping[str, Evaluation],
    curves: Mapping[str, Mapping[str, OperatingCurve]],
    *,
    redact: bool = True,
) -> None:
    """Write report.html for `summary`, the content of summary.json.

    `curves` has the operating points of each dataset and class. `redact` applies to the worst cases' images.
    """
    datasets, videos = summary["datasets"], summary["videos"]
    noun = metric_formats.get_target_noun([summary["source"]], datasets.values())
    plots, cases = {}, {}
    for name, evaluation in evaluations.items():
        class_names = evaluation.table.class_names
        plots[name] = {key: _create_score_plots(evaluation, key, noun) for key in class_names}
        cases[name] = {key: _render_worst_cases(evaluation, key, noun, redact) for key in class_names}
    settings = summary["source"].get("classes", {})
    operating_plots = {
        name: {key: _create_operating_plots(curve, settings.get(key), noun) for key, curve in class_curves.items()}
        for name, class_curves in curves.items()
    }
    write_page(
        path,
        "evaluation.html",
        summary=summary,
        protocol=PROTOCOLS[summary["protocol"]],
        formats=metric_formats,
        noun=noun,
        size_limits=(SMALL_AREA_FRACTION, LARGE_AREA_FRACTION),
        plots=plots,
        operating_plots=operating_plots,
        pooled_name=ALL_DATASETS,
        sweeps={name: _create_sweep_plots(scores["sweep"]) for name, scores in datasets.items() if "sweep" in scores},
        time_axes={name: Axis.from_values("Time", (0, videos[name]["duration_s"]), "{:g} s") for name in videos},
        cases=cases,
    )


def _render_worst_cases(
    evaluation: Evaluation, class_name: str, noun: str, redact: bool
) -> list[tuple[str, str, bytes]]:
    """Return each case's name, caption and JPEG."""
    table = evaluation.table.select_classes(class_name)
    dice, has_target, fp_fraction = table["dice"], table.has_target, table["fp"] / np.maximum(table.pixel_count, 1)
    found_count, false_count = table["polyps_found"], table["false_findings"]
    scores = np.where(table.has_boxes, found_count / np.maximum(table["polyps"] + false_count, 1), dice)
    worst = [row for row in np.argsort(scores, kind="stable") if has_target[row]][:MAX_WORST_CASES]
    alarms = [row for row in np.argsort(-fp_fraction, kind="stable") if table["false_alarm"][row] == 1]

    def render_case(row: np.intp) -> tuple[str, str, bytes]:
        caption = f"Dice {dice[row]:.3f}" if has_target[row] else f"No {noun}, {fp_fraction[row]:.1%} marked"
        if table.has_boxes[row]:
            caption = f"{found_count[row]:.0f} of {table['polyps'][row]:.0f} found, {false_count[row]:.0f} false"
        mask, truth = (packed.unpack() for packed in evaluation.error_masks[class_name][row])
        jpeg = render_error_image(evaluation.dataset.samples[row].read_images()[0], mask, truth, redact=redact)
        return table.names[row], caption, jpeg

    return list(map_in_order(render_case, worst + alarms[: MAX_FALSE_ALARM_CASES if worst else MAX_WORST_CASES]))


def _create_score_plots(evaluation: Evaluation, class_name: str, noun: str) -> list[Plot]:
    table = evaluation.table.select_classes(class_name)
    table = table.select_rows(np.flatnonzero(table.has_outline))
    if not table.names:
        return []
    counts, edges = np.histogram(table["dice"], bins=20, range=(0, 1))
    count_axis = Axis.from_values("Frames", (0, counts.max()), min_step=1)
    size_axis = Axis(f"{noun.capitalize()}'s fraction of the frame", (0.001, 0.01, 0.1, 1), "{:.1%}", is_log=True)
    scatter = create_scatter_series(table.target_fraction, table["dice"])
    plots = [
        Plot("Frames by Dice", Axis("Dice"), count_axis, [Series("bars", list(zip(edges[:-1], counts, strict=True)))]),
        Plot(f"Dice by {noun} size", size_axis, Axis("Dice"), [scatter]),
    ]
    if curves := evaluation.curves[class_name]:
        lines = [
            Series("line", [(level / 255, value) for level, value in enumerate(curves[key])], label)
            for key, label in (("dice", "Dice"), ("e_measure", "E-measure"))
        ]
        plots.append(Plot("Scores by threshold", Axis("Threshold"), Axis("Score"), lines))
    return plots


def _create_operating_plots(curve: OperatingCurve, settings: Mapping[str, float] | None, noun: str) -> list[Plot]:
    """Return the FROC and precision-recall plots, and those of false alarms. `settings` are the run's own."""
    columns: dict[str, Sequence[float | None]] = {"min_confidence": curve.min_confidences, **curve.metrics}
    labels = {key: metric.get_label(noun) for key, metric in metric_formats.IMAGE_METRICS.items()}
    labels |= {"min_confidence": "Minimum confidence", "false_alarm_rate": f"False alarms on {noun}-free frames"}
    own_index = curve.min_confidences.index(settings["min_confidence"]) if settings else None
    has_sensitivity, plots = curve.metrics["polyp_sensitivity"][0] is not None, []
    for title, (x_key, y_key) in (_OPERATING_PLOTS if has_sensitivity else _FALSE_ALARM_PLOTS).items():
        pairs = enumerate(zip(columns[x_key], columns[y_key], strict=True))
        if points := {index: (x, y) for index, (x, y) in pairs if x is not None and y is not None}:
            series = [Series("line", list(dict.fromkeys(points.values())), "Each minimum confidence")]
            if own_index in points:
                series.append(Series("marker", [points[own_index]], f"This run: {curve.min_confidences[own_index]:g}"))
            x_values, y_values = zip(*points.values(), strict=True)
            plots.append(
                Plot(title, _create_axis(x_key, labels, x_values), _create_axis(y_key, labels, y_values), series)
            )
    return plots


def _create_axis(key: str, labels: Mapping[str, str], values: Sequence[float]) -> Axis:
    if key in ("false_findings_per_frame", "false_alarm_rate"):
        return Axis.from_values(labels[key], (0, *values), "{:.0%}" if key == "false_alarm_rate" else "{:g}", 0.01)
    return Axis(labels[key], tick_format="{:g}" if key == "min_confidence" else "{:.0%}")


def _create_sweep_plots(sweep: Mapping[str, Any]) -> list[Plot]:
    """Return a row of plots for each metric, with one plot for each degradation."""
    severities, plots = sweep["severities"], []
    for label, names in _SWEEP_ROWS.items():
        lines = {
            kind: [line for key in names if (line := _create_sweep_line(severities, steps, key, names[key])).points]
            for kind, steps in sweep["degradations"].items()
        }
        if values := [y for series in lines.values() for line in series for _, y in line.points]:
            axes = Axis("Severity", severities), Axis.from_values(label, values) if "psnr" in names else Axis(label)
            plots += [Plot(f"{label} as {kind} grows", *axes, series) for kind, series in lines.items()]
    return plots


def _create_sweep_line(severities: list[float], steps: list[dict[str, Any]], key: str, name: str) -> Series:
    first = 1 if "psnr" in key else 0  # at severity 0 the input's PSNR is the cap, which would flatten the plot
    defined = [(x, step) for x, step in zip(severities[first:], steps[first:], strict=True) if step[key] is not None]
    bounds = [(x, *step["intervals"][key]) for x, step in defined if step["intervals"][key]]
    band = [(x, low) for x, low, _ in bounds] + [(x, high) for x, _, high in reversed(bounds)]
    return Series("line", [(x, step[key]) for x, step in defined], name, band)
