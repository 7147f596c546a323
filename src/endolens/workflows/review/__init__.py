"""Reviewing a study: filling a workspace, showing its frames, and exporting it."""

from endolens.workflows.review.export import export_workspace
from endolens.workflows.review.study import Study, open_study

__all__ = ["Study", "export_workspace", "open_study"]
