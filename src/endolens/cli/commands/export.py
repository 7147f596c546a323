from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options


def run_command(
    model: Annotated[str, typer.Argument(help="A model's name, a run directory or a .safetensors file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    half: Annotated[bool, typer.Option("--half", help="Store the weights in 16 bits, to halve the file.")] = False,
    restore_switch: Annotated[
        bool, typer.Option("--restore-switch", help="Add an optional input that skips restoration.")
    ] = False,
    end_to_end: Annotated[
        bool,
        typer.Option("--end-to-end", help="Take a cropped uint8 image of any size, and return its final mask."),
    ] = False,
    threshold: options.Threshold = None,
    min_confidence: options.MinConfidence = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model as ONNX, checked against torch."""
    from endolens.core.errors import UsageError
    from endolens.core.extras import require_extra
    from endolens.modelfile.locate import is_onnx, locate_model

    if not is_onnx(output):
        raise UsageError(f"{output} must end in .onnx.")
    if output.exists() and not overwrite:
        raise UsageError(f"{output} exists. Add --overwrite to replace it.")
    source = locate_model(model, for_torch=True)
    require_extra("train", "Exporting")
    from endolens.export.exporter import export_onnx

    difference = export_onnx(
        source,
        output,
        half=half,
        restore_switch=restore_switch,
        end_to_end=end_to_end,
        threshold=threshold,
        min_confidence=min_confidence,
    )
    print(f"Wrote {output}. Its largest difference from torch is {difference:.1e}.")
