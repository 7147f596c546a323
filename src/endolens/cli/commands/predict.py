from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options
from endolens.cli.batch_summary import print_batch_summary

SAVE_HELP = (
    "Any of masks,overlays,restored,coco,clips,frames, or none. "
    "[default: masks,overlays,restored; for a video, no frame masks]"
)


def run_command(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, videos, DICOM or directories.")],
    output: options.Output,
    model: options.Model = "lite",
    save: Annotated[str | None, typer.Option(metavar="LIST", help=SAVE_HELP)] = None,
    threshold: options.Threshold = None,
    min_confidence: options.MinConfidence = None,
    device: options.Device = "auto",
    every: Annotated[int, typer.Option(metavar="N", help="Analyse one video frame in N, for a quick pass.")] = 1,
    persistence: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a finding must last to be tracked; 0 tracks them all.")
    ] = 0.1,
    crop: Annotated[
        bool | None, typer.Option(help="Crop the network's input to the field of view. [default: as it was trained]")
    ] = None,
    smoothing: options.Smoothing = True,
    verify: Annotated[
        str, typer.Option(metavar="MODEL|none", help="A second model, such as large, that must agree with a finding.")
    ] = "none",
    redact: options.Redact = True,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    overwrite: options.Overwrite = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on a Ray cluster.")] = None,
) -> None:
    """Outline polyps in images and video, restore the frames, and write a report."""
    from endolens.core.extras import require_extra
    from endolens.core.parallel import configure_process_threads
    from endolens.core.progress import track_progress
    from endolens.core.validation import validate_model
    from endolens.inference.predictor import load
    from endolens.workflows.predict.cluster import run_on_cluster
    from endolens.workflows.predict.run import run_batch, run_locally
    from endolens.workflows.predict.settings import BatchSettings, parse_save_choices

    configure_process_threads()
    values = {
        "save": parse_save_choices(save),
        "every": every,
        "persistence_s": persistence,
        "redact": redact,
        "smoothing": smoothing,
    }
    settings = validate_model(BatchSettings, values)
    if ray:
        require_extra("cluster", "--ray")
    execute = partial(run_on_cluster, ray, device) if ray else run_locally
    predictor = load(
        model,
        device="cpu" if ray else device,
        threshold=threshold,
        min_confidence=min_confidence,
        crop=crop,
        verify=verify,
    )
    print_batch_summary(
        run_batch(
            predictor,
            inputs,
            output,
            settings,
            resume=resume,
            overwrite=overwrite,
            progress=track_progress,
            execute=execute,
        )
    )
