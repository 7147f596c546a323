"""Rendering the templates. Every value is escaped, so users' text stays text."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from endolens import __version__
from endolens.core.files import write_atomically
from endolens.results.records import to_jpeg_url

templates = Environment(
    loader=PackageLoader("endolens.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,  # each template is rendered once, and optimising takes longer than that
)
templates.globals["version"] = __version__
templates.filters["jpeg_url"] = to_jpeg_url


def write_page(path: Path, template: str, **values: object) -> None:
    """Render `template` with `values`, and write it to `path` atomically."""
    with write_atomically(path) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(templates.get_template(template).generate(**values))
