"""The `endolens` command."""

import importlib
import sys
from typing import Annotated

import typer

from endolens import __version__
from endolens.core.errors import EndolensError, UsageError
from endolens.core.logging import configure_logging

COMMANDS = (
    *("demo", "predict", "serve", "live"),
    *("evaluate", "compare"),
    *("train", "degrade", "export", "import"),
    *("models", "datasets", "benchmark"),
)
"""In the order that --help lists them. Each is `run_command` in the module of that name."""
_MODULE_NAMES = {"import": "import_checkpoint"}
"""For a command whose name is a Python keyword."""

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"endolens {__version__}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Outline polyps and clear fog, blur and glare in endoscopic images and video. For research only."""
    configure_logging()


for name in COMMANDS:
    command = importlib.import_module(f"endolens.cli.commands.{_MODULE_NAMES.get(name, name)}").run_command
    summary = (command.__doc__ or "").partition("\n")[0]  # without short_help, the list truncates it
    app.command(name, short_help=summary)(command)


def main() -> None:
    """Exit with 0 when all was done, 1 when something failed and 2 for wrong usage."""
    try:
        app(prog_name="endolens")
    except (EndolensError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
