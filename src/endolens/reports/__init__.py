"""Rendering of results as offline HTML pages, Markdown, LaTeX and terminal text. No stored schema is defined here."""

from endolens.reports.pages import write_page

__all__ = ["write_page"]
