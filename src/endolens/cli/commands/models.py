from typing import Annotated

import typer


def run_command(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Run directories or model files to describe instead."),
    ] = None,
) -> None:
    """List the models, with their size, cost and training data."""
    from endolens.workflows.catalogue import describe_models

    print("\n\n".join(describe_models(names or ())))
