"""The review store: the model's predictions, people's annotations, and their history."""

from endolens.workspace.annotations import CONSENSUS, Author
from endolens.workspace.consensus import load_review
from endolens.workspace.editing.apply import apply_edit
from endolens.workspace.review import Review, ReviewedFrame
from endolens.workspace.source_files import SourceReader
from endolens.workspace.store import SourceRecord, Workspace, is_workspace

__all__ = [
    "CONSENSUS",
    "Author",
    "Review",
    "ReviewedFrame",
    "SourceReader",
    "SourceRecord",
    "Workspace",
    "apply_edit",
    "is_workspace",
    "load_review",
]
