"""The page that `endolens compare` writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endolens.evaluation.comparison import MIN_DICE_GAIN
from endolens.evaluation.protocols import PROTOCOLS
from endolens.reports import metric_formats
from endolens.reports.comparison_tables import ComparisonTable, list_grouped_datasets, list_sections
from endolens.reports.pages import write_page
from endolens.reports.plots import Axis


def write_comparison_report(path: Path, comparison: Mapping[str, Any], table: ComparisonTable) -> None:
    """Write report.html for `comparison`, the content of comparison.json."""
    sections = [(", ".join(labels), compared) for labels, compared in list_sections(comparison)]
    gains = [
        (title, name, difference)
        for title, compared in sections
        for name, difference in compared["differences"].items()
        if difference["dice"] is not None
    ]
    bounds = [bound for *_, difference in gains for bound in difference["intervals"]["dice"] or [difference["dice"]]]
    scores = [record for compared in comparison["datasets"].values() for record in compared["scores"].values()]
    write_page(
        path,
        "comparison.html",
        comparison=comparison,
        protocol=PROTOCOLS[comparison["protocol"]],
        formats=metric_formats,
        noun=metric_formats.get_target_noun(comparison["sources"].values(), scores),
        grouped_names=list_grouped_datasets(comparison),
        table=table,
        sections=sections,
        gains=gains,
        gain_axis=Axis.from_values("Difference in Dice", [0, *bounds]),
        min_dice_gain=MIN_DICE_GAIN,
    )
