from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options


def run_command(
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help="A model to benchmark; repeat it, or give `all`. [default: lite]"),
    ] = None,
    video: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Your own video, instead of a synthetic one.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Your own directory of images.")
    ] = None,
    device: options.Device = "auto",
    seconds: Annotated[float, typer.Option(min=0.05, max=60, help="The approximate duration of each measurement.")] = 2,
    baseline: Annotated[bool, typer.Option(help="Compare with EndoCaver as its authors ship it.")] = True,
) -> None:
    """Measure speed and memory on this machine."""
    from endolens.modelfile.locate import list_model_names
    from endolens.workflows.benchmark.run import run_benchmark

    models = list_model_names() if model == ["all"] else model or ["lite"]
    for line in run_benchmark(models, device, seconds, video, images, baseline):
        print(line, flush=True)
