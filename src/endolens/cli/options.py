"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")]
Model = Annotated[str, typer.Option(metavar="M", help="A model name, a run directory or a model file.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda[:N], mps, coreml or directml[:N].")]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="T", help="The mask probability threshold of all classes. [default: the model's]"),
]
MinConfidence = Annotated[
    float | None,
    typer.Option(metavar="C", help="Discard regions with a lower confidence. [default: the model's]"),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run's results.")]
Redact = Annotated[
    bool,
    typer.Option(help="Black out everything outside the endoscope's field of view, and blank out-of-body frames."),
]
Smoothing = Annotated[bool, typer.Option(help="Smooth a video's outlines and restoration across frames.")]
