"""The `endolens compare` workflow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endolens.core.errors import UsageError
from endolens.core.names import get_unique_names
from endolens.core.output_directory import open_output_directory
from endolens.evaluation.comparison import compare_evaluations
from endolens.evaluation.storage import REPORT_FILENAME, SUMMARY_FILENAME, read_evaluation, write_record
from endolens.reports.comparison import write_comparison_report
from endolens.reports.comparison_tables import TABLE_FILENAMES, build_comparison_table, write_table_files

_COMPARISON_FILENAME = "comparison.json"
_OUTPUT_NAMES = (_COMPARISON_FILENAME, *TABLE_FILENAMES, REPORT_FILENAME)


def run_comparison(evaluations: Sequence[Path], output: Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Compare evaluations frame by frame, and write comparison.json, table.md, table.tex and report.html.

    Args:
        evaluations: Output directories of `evaluate`. The first is the baseline.
        output: The output directory.
        overwrite: Whether to replace an earlier comparison there.

    Returns:
        The content of comparison.json.
    """
    paths = [path.parent if path.name == SUMMARY_FILENAME else path for path in evaluations]
    if (output / SUMMARY_FILENAME).exists():
        raise UsageError(f"{output} holds an evaluation, whose report this would replace. Choose another directory.")
    with open_output_directory(output, "compare", overwrite=overwrite) as directory:
        if not directory.has_manifest and (output / _COMPARISON_FILENAME).exists():
            directory.adopt_files(_OUTPUT_NAMES)
        directory.check_files(_OUTPUT_NAMES)
        comparison = compare_evaluations(dict(zip(get_unique_names(paths), map(read_evaluation, paths), strict=True)))
        table = build_comparison_table(comparison)
        directory.prepare_files(_OUTPUT_NAMES)
        write_comparison_report(output / REPORT_FILENAME, comparison, table)
        write_table_files(output, table)
        write_record(output / _COMPARISON_FILENAME, comparison)
    return comparison
