"""A MkDocs hook that appends every command's help to the command reference."""

import html
import inspect
import re
from typing import Any

import typer

from endolens.cli.app import app

PAGE_PATH = "reference/commands.md"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Return the Markdown of `page`. MkDocs calls this by name."""
    if page.file.src_uri != PAGE_PATH:
        return markdown
    commands = typer.main.get_command(app).commands
    return "\n\n".join([markdown, *(format_command(name, command) for name, command in commands.items())])


def format_command(name: str, command: Any) -> str:
    """Return a section with the command's description, its usage line and a table of its parameters."""
    context = typer.Context(command, info_name=f"endolens {name}")
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [
        f"| <code>{escape_text(re.sub(r' <.*>$', '', usage))}</code> | {escape_text(text)} |" for usage, text in records
    ]
    table = "\n".join(["| Argument or option | Meaning |", "|---|---|", *rows]) if rows else ""
    usage = command.get_usage(context).removeprefix("Usage: ")
    return f"## `{name}`\n\n{escape_text(inspect.cleandoc(command.help))}\n\n```text\n{usage}\n```\n\n{table}"


def escape_text(text: str) -> str:
    """Escape HTML, and the characters that Markdown reads as a table cell, a link or emphasis."""
    return re.sub(r"[|\[\]*_]", lambda match: f"&#{ord(match[0])};", html.escape(text))
