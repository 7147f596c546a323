from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options


def run_command(
    checkpoint: Annotated[Path, typer.Argument(help="A .pt file of the authors' code, ReaganWu/EndoCaver.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.safetensors", help="The file to write.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Convert the EndoCaver authors' checkpoint to a model file."""
    from endolens.core.errors import UsageError
    from endolens.core.extras import require_extra

    if output.suffix.lower() != ".safetensors":
        raise UsageError(f"{output} must end in .safetensors.")
    if output.resolve() == checkpoint.resolve():
        raise UsageError(f"{output} is the input. Choose another output.")
    if output.exists() and not overwrite:
        raise UsageError(f"{output} exists. Add --overwrite to replace it.")
    require_extra("train", "Importing")
    from endolens.models.endocaver.authors_checkpoint import convert_checkpoint

    info = convert_checkpoint(checkpoint, output)
    print(f"Wrote {output}: {info.architecture}, {info.parameters:,} parameters. Give it as --model.")
