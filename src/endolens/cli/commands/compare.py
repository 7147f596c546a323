from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options


def run_command(
    evaluations: Annotated[
        list[Path],
        typer.Argument(metavar="EVALUATION...", help="Output directories of `evaluate`. The first is the baseline."),
    ],
    output: options.Output,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare evaluations frame by frame, and write a table as Markdown and LaTeX."""
    from endolens.evaluation.storage import REPORT_FILENAME
    from endolens.reports.terminal import format_comparison
    from endolens.workflows.compare import run_comparison

    typer.echo("\n".join(format_comparison(run_comparison(evaluations, output, overwrite=overwrite))))
    typer.echo(f"Report: {output / REPORT_FILENAME}")
