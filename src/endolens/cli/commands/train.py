from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from endolens.cli.options import Redact


def run_command(
    datasets: Annotated[
        list[Path], Argument(metavar="DATASET...", help="Directories with images/ and masks/, or COCO.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="RUN", help="The run directory.")],
    model: Annotated[str | None, Option(help="lite (the default), endocaver, pfnet, large or a plug-in.")] = None,
    encoder: Annotated[str | None, Option(help="Another encoder, by its timm name.")] = None,
    encoder_weights: Annotated[str | None, Option(help="A directory or file with the encoder's weights.")] = None,
    init: Annotated[str | None, Option(help="Fine-tune this model: a name, a run directory or a file.")] = None,
    init_encoder: Annotated[str | None, Option(help="Start from the encoder of this trained model.")] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from random weights.")] = False,
    teacher: Annotated[str | None, Option(help="Distil this model's masks and features.")] = None,
    unlabelled: Annotated[list[Path] | None, Option(help="Frames for the teacher to label. Repeatable.")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="Learn several classes, each as NAME or NAME=LABEL.")
    ] = None,
    label: Annotated[list[str] | None, Option(help="A mask value, colour or category to learn. Repeatable.")] = None,
    ignore_label: Annotated[
        list[str] | None,
        Option(metavar="L", help="A mask value, colour or category to exclude from the loss. Repeatable."),
    ] = None,
    target: Annotated[str | None, Option(help="What the masks show. By default, from the first dataset.")] = None,
    terms: Annotated[str, Option(help="The data's terms of use, for the model file.", show_default=False)] = "",
    time: Annotated[str | None, Option(help="The time budget of the schedule: 90s, 10m, 1h30m.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Train for this many steps.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Train for this many epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Frames per step, on each device.")] = None,
    size: Annotated[int | None, Option(help="The width and height of the network's input.")] = None,
    seed: Annotated[int | None, Option(help="The random seed of the split, weights and augmentation.")] = None,
    validation: Annotated[list[Path] | None, Option(help="Validate on this dataset, not a split. Repeatable.")] = None,
    validation_share: Annotated[float | None, Option(help="The fraction of each dataset to hold out.")] = None,
    group: Annotated[
        str | None, Option(help='Keep a video or patient in one split: "folder", or a regular expression on names.')
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", help="Cross-validate: train K runs, and score each on the fold that it omits.")
    ] = None,
    config: Annotated[list[str] | None, Option(metavar="FILE", help="A TOML file or a preset. Repeatable.")] = None,
    set: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Override one recipe key. Repeatable.")] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    devices: Annotated[int, Option(min=1, help="GPUs (or CPU processes) per node.")] = 1,
    nodes: Annotated[int, Option(min=1, help="The number of nodes.")] = 1,
    redact: Redact = True,
    resume: Annotated[bool, Option("--resume", help="Continue from the run's last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run.")] = False,
) -> None:
    """Train a model on your own data, or by a paper's recipe. Writes RUN/model.safetensors."""
    options: dict[str, Any] = dict(locals())  # each parameter is a keyword argument of `endolens.train`

    import endolens
    from endolens.core.parallel import configure_process_threads
    from endolens.datasets.labels import split_classes
    from endolens.modelfile.locate import RUN_MODEL_FILENAME

    configure_process_threads()
    options["classes"] = split_classes(classes)
    if folds is not None:
        from endolens.reports.fold_table import build_fold_table
        from endolens.reports.terminal import format_table

        result = endolens.train(**options)
        typer.echo("\n".join(format_table(build_fold_table(result.folds, result.summary))))
        typer.echo(f"Wrote folds.csv, table.md, report.html and the out-of-fold predictions to {output}")
    elif info := endolens.train(**options):
        from endolens.training.reporting.monitor import format_metrics

        if metrics := info.training.validation:
            points = [f"threshold {spec.threshold}, minimum confidence {spec.min_confidence}" for spec in info.classes]
            summary = f"Validation on {metrics['frames']} frames: {format_metrics(metrics)} (step {metrics['step']}"
            if len(points) == 1:
                typer.echo(f"{summary}, {points[0]})")
            else:
                typer.echo("\n  ".join([f"{summary})", *map("{}: {}".format, info.class_names, points)]))
        typer.echo(f"Wrote {output / RUN_MODEL_FILENAME}, with curves.png and samples.jpg beside it")
