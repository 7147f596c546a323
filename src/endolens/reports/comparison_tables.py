"""A comparison as a Markdown table and as a LaTeX table."""

import re
from pathlib import Path
from typing import NamedTuple

from endolens.core.files import write_text
from endolens.evaluation.protocols import PROTOCOLS
from endolens.reports.metric_formats import (
    IMAGE_METRICS,
    MEAN_LABEL,
    UNDEFINED,
    JsonObject,
    get_class_entries,
    get_target_noun,
    select_headline_metrics,
)

TABLE_FILENAMES = "table.md", "table.tex"
_METRICS = (
    *("dice", "iou", "s_measure", "e_measure", "weighted_f", "mae", "hd95"),
    *("polyp_sensitivity", "false_alarm_rate", "psnr", "ssim"),
)
_DIFFERENCE_TITLES = {"dice": "ΔDice", "polyp_sensitivity": "ΔSensitivity"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "×": r"$\times$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", UNDEFINED: "--", "[": "{[}", "*": "{*}"}
_LATEX |= {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "Δ": r"$\Delta$", "−": "$-$", "±": r"$\pm$"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class TableCell(NamedTuple):
    text: str
    is_best: bool = False


class ComparisonTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[TableCell]]
    label_count: int
    """The number of leading columns that are text: the dataset, the class if there are several, and the method."""


def list_sections(comparison: JsonObject) -> list[tuple[tuple[str, ...], JsonObject]]:
    """Return the labels and the entry of each dataset, or of each of its several classes and of their mean."""
    sections: list[tuple[tuple[str, ...], JsonObject]] = []
    for dataset, compared in comparison["datasets"].items():
        classes = get_class_entries(compared)
        sections += [((dataset, name), entry) for name, entry in classes.items()]
        sections.append(((dataset, MEAN_LABEL) if classes else (dataset,), compared))
    return sections


def list_grouped_datasets(comparison: JsonObject) -> list[str]:
    """Return the names of the datasets whose intervals resample groups."""
    return [name for name, entry in comparison["datasets"].items() if entry["scores"][comparison["baseline"]]["groups"]]


def build_comparison_table(comparison: JsonObject) -> ComparisonTable:
    """Return a row for each section and method of `comparison`, the content of comparison.json, and published rows."""
    baseline, sections, rows = comparison["baseline"], list_sections(comparison), []
    datasets = [record for entry in comparison["datasets"].values() for record in entry["scores"].values()]
    columns = select_headline_metrics(datasets, _METRICS)
    differences = {key: title for key, title in _DIFFERENCE_TITLES.items() if key in columns}
    header = ["Dataset", "Class", "Method"] if len(sections) > len(comparison["datasets"]) else ["Dataset", "Method"]
    for labels, compared in sections:
        records, prefix = compared["scores"], [TableCell(text) for text in (*labels, UNDEFINED)[: len(header) - 1]]
        for name, record in records.items():
            cells = [_create_cell(key, record[key], [other[key] for other in records.values()]) for key in columns]
            gains = [TableCell(format_estimate(compared["differences"].get(name), key, "+")) for key in differences]
            rows.append([*prefix, TableCell(name), *cells, *gains])
        for published in records[baseline].get("published", ()):
            texts = [metric.format_value(published["scores"].get(key)) for key, metric in columns.items()]
            texts += [UNDEFINED] * len(differences)
            rows.append([*prefix, *map(TableCell, (f"{published['model']} (published)", *texts))])

    protocol = PROTOCOLS[comparison["protocol"]]
    caption = (
        f"Protocol {protocol.name}: {protocol.description}. Bold is the best measured. "
        f"Δ is the paired difference from {baseline}, with its 95% interval."
    )
    if grouped := list_grouped_datasets(comparison):
        caption += f" The intervals of {', '.join(grouped)} resample groups of frames."
    if len(rows) > len(sections) * len(comparison["sources"]):
        caption += " Published rows are the papers' own figures, under their own protocols and training data."
    for name in comparison["sources"]:
        records = {key: entry["scores"].get(name, {}) for key, entry in comparison["datasets"].items()}
        caption += format_overlap_note(name, records)
    titles = [
        metric.get_title(get_target_noun(comparison["sources"].values(), datasets)) for metric in columns.values()
    ]
    return ComparisonTable(caption, [*header, *titles, *differences.values()], rows, len(header))


def format_overlap_note(method: str, datasets: JsonObject) -> str:
    """Return a caption's sentence on the `datasets`, by name, that overlap the training data of `method`, or ""."""
    counts = [
        f"{scores['near_training_frames']} of {scores['frames']} frames of {name}"
        for name, scores in datasets.items()
        if scores.get("near_training_frames")
    ]
    return (
        f" Scores are inflated: {method} was trained on {', '.join(counts)}, or on near-duplicates." if counts else ""
    )


def _create_cell(key: str, value: float | None, column: list[float | None]) -> TableCell:
    metric, values = IMAGE_METRICS[key], [other for other in column if other is not None]
    best = metric.format_value((max if metric.higher_is_better else min)(values)) if len(values) > 1 else None
    return TableCell(metric.format_value(value), metric.format_value(value) == best)


def format_estimate(record: JsonObject | None, key: str, sign: str = "") -> str:
    """Return "VALUE (LOW to HIGH)" for the metric `key` of `record`. `sign` is "+" for a difference."""
    if record is None:
        return UNDEFINED
    metric = IMAGE_METRICS[key]
    interval = metric.format_interval(record["intervals"][key], sign)
    return (metric.format_value(record[key], sign) + (interval and f" ({interval})")).replace("-", "−")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def to_markdown(table: ComparisonTable) -> str:
    """Return the content of table.md."""
    lines = [table.header, ["---"] * table.label_count + ["---:"] * (len(table.header) - table.label_count)]
    lines += [[f"**{text}**" if is_best else _escape_markdown(text) for text, is_best in row] for row in table.rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{_escape_markdown(table.caption)}\n"


def to_latex(table: ComparisonTable) -> str:
    """Return the content of table.tex, with a rule before each section."""
    body, section = [], slice(table.label_count - 1)
    for index, row in enumerate(table.rows):
        if not index or row[section] != table.rows[index - 1][section]:
            body.append(r"\midrule")
        cells = (rf"\textbf{{{_escape_latex(text)}}}" if is_best else _escape_latex(text) for text, is_best in row)
        body.append(" & ".join(cells) + r" \\")
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        rf"\caption{{{_escape_latex(table.caption)}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{{('l' * table.label_count).ljust(len(table.header), 'r')}}}",
        r"\toprule",
        " & ".join(map(_escape_latex, table.header)) + r" \\",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def write_table_files(directory: Path, table: ComparisonTable) -> None:
    """Write `table` to the TABLE_FILENAMES in `directory`."""
    for name, text in zip(TABLE_FILENAMES, (to_markdown(table), to_latex(table)), strict=True):
        write_text(directory / name, text)
