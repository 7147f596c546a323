from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options
from endolens.cli.imports import pause_garbage_collection


def run_command(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="DATASET...", help="Directories with images/ and masks/, or videos.")
    ],
    output: options.Output,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="The model to score: a name, a run directory or a model file.")
    ] = None,
    predictions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Score this directory of prediction maps, from any tool.")
    ] = None,
    protocol: Annotated[str, typer.Option(metavar="NAME", help="standard, pranet or endocaver.")] = "standard",
    label: Annotated[
        list[str] | None, typer.Option(metavar="L", help="The mask value, colour or category to score. Repeatable.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="The classes to score, each NAME or NAME=LABEL. [default: the model's]"),
    ] = None,
    ignore_label: Annotated[
        list[str] | None,
        typer.Option(metavar="L", help="A mask value, colour or category that counts in no metric. Repeatable."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX|folder",
            help="Compute intervals over videos or patients: a regular expression on frame names, or each frame's "
            "subdirectory. [default: the dataset's own groups]",
        ),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also score as blur, fog and glare each grow.")] = False,
    truth: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A video's boxes or masks. [default: NAME_boxes.json or NAME_masks/]"),
    ] = None,
    sequences: Annotated[
        bool | None, typer.Option(help="Also score each directory of frames as a video. [default: if named like seq12]")
    ] = None,
    frame_rate: Annotated[float, typer.Option(metavar="FPS", help="The assumed frame rate of sequences.")] = 25,
    smoothing: options.Smoothing = True,
    threshold: options.Threshold = None,
    min_confidence: options.MinConfidence = None,
    device: options.Device = "auto",
    redact: options.Redact = True,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model, or any tool's predictions, against masks or a video's boxes."""
    with pause_garbage_collection():
        from endolens.core.parallel import configure_process_threads
        from endolens.datasets.labels import split_classes
        from endolens.evaluation.storage import REPORT_FILENAME
        from endolens.reports.terminal import format_evaluation
        from endolens.workflows.evaluate import EvaluationJob, run_evaluation

    configure_process_threads()
    job = EvaluationJob(
        inputs,
        output,
        model=model,
        predictions=predictions,
        protocol=protocol,
        labels=label or (),
        classes=split_classes(classes),
        ignore_labels=ignore_label or (),
        group=group,
        sweep=sweep,
        truth=truth,
        sequences=sequences,
        frame_rate=frame_rate,
        smoothing=smoothing,
        threshold=threshold,
        min_confidence=min_confidence,
        device=device,
        redact=redact,
        overwrite=overwrite,
    )
    typer.echo("\n".join(format_evaluation(run_evaluation(job))))
    typer.echo(f"Report: {output / REPORT_FILENAME}")
