import os
from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options
from endolens.cli.imports import pause_garbage_collection

RECIPE_HELP = "field, mixed, paper, paper-shifted, blur, fog or glare. [default: field]"
MARGINS_HELP = "Whether the margins are degraded too. [default: only by the paper recipes]"


def run_command(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Datasets, directories or images.")],
    output: options.Output,
    severity: Annotated[
        float | None, typer.Option(metavar="S", help="From 0, which changes nothing, to 3. [default: 1]")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The random seed. [default: 0]")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help=RECIPE_HELP)] = None,
    size: Annotated[int | None, typer.Option(metavar="PIXELS", help="Resize to this width and height first.")] = None,
    motion_px: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="MIN MAX", help="The paper recipes' motion kernel, at 224 pixels. [default: 3 29]"),
    ] = None,
    whole_frame: Annotated[bool | None, typer.Option("--whole-frame/--field-only", help=MARGINS_HELP)] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="L", help="Keep only this class of the masks. Repeatable.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="Write masks_NAME/ for each NAME or NAME=LABEL. [default: the input's]"),
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply an earlier run's degradation.json again.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Add blur, fog and glare to frames, and write them as a dataset with clean targets."""
    from endolens.core.errors import UsageError
    from endolens.core.extras import require_extra

    require_extra("train", "endolens degrade")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch: page faults outweigh the arithmetic
    with pause_garbage_collection():
        from endolens.core.parallel import configure_process_threads
        from endolens.core.validation import validate_model
        from endolens.datasets.labels import split_classes
        from endolens.degradation.arrays import disable_intra_op_threads
        from endolens.degradation.manifest import DegradationManifest
        from endolens.workflows.degrade import SamplingSettings, degrade_files

    values = {"recipe": recipe, "severity": severity, "seed": seed, "motion_px": motion_px, "whole_frame": whole_frame}
    given = {name: value for name, value in values.items() if value is not None}
    if replay and given:
        raise UsageError(f"--replay takes its parameters from the file; leave out --{min(given).replace('_', '-')}.")
    configure_process_threads()
    disable_intra_op_threads()
    source = DegradationManifest.read_file(replay) if replay else validate_model(SamplingSettings, given)
    result = degrade_files(
        inputs, output, source, size=size, labels=label or (), classes=split_classes(classes), overwrite=overwrite
    )
    for line in (*(f"Note: {note}" for note in result.notes), *(f"Error: {each}" for each in result.failures)):
        typer.echo(line, err=True)
    typer.echo(
        f"Wrote {result.written_count} degraded {'frame' if result.written_count == 1 else 'frames'} to {output}."
    )
    raise typer.Exit(1 if result.failures else 0)
