"""The routes of a whole study: its sources, settings, queue, history, agreement and export."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import to_json

from endolens.core.validation import FrozenModel
from endolens.server.handlers import write_archive
from endolens.server.request_limiter import RequestContext, StreamingJobResponse
from endolens.server.workspace.responses import Body
from endolens.server.workspace.sessions import Identifier, RawBody, Session, Source, parse_body
from endolens.workflows.review.decisions import DecisionImport, import_decisions
from endolens.workflows.review.export import export_workspace
from endolens.workspace.agreement import compute_agreement
from endolens.workspace.annotations import Author, list_changes, log_change
from endolens.workspace.uncertainty import iterate_queue

router = APIRouter(prefix="/api/workspace", include_in_schema=False)
Limit = Annotated[int, Query(ge=1, le=10_000)]


class StudySettings(FrozenModel):
    """The body of `PUT /settings`."""

    is_blind: bool


@router.get("")
def read_study(request: Request, session: Session) -> Response:
    """The settings, and the sources with their progress."""
    return JSONResponse(request.app.state.formatter.format_study(session.study, session.view))


@router.put("/settings")
def put_settings(request: Request, session: Session, body: RawBody) -> Response:
    """Turn blind mode on or off."""
    workspace, is_blind = session.study.workspace, parse_body(StudySettings, body).is_blind
    with workspace.transaction():
        if is_blind != session.is_blind:
            workspace.set_setting("is_blind", is_blind)
            description = f"turned blind mode {'on' if is_blind else 'off'}"
            log_change(workspace, Author(session.reader, session.reader), None, "set_blind", description)
    return read_study(request, replace(session, view=session.reader) if is_blind else session)


@router.post("/sources")
def post_sources(request: Request, session: Session) -> Response:
    """Copy uploaded files into the workspace."""

    def add_uploads(context: RequestContext) -> bytes:
        return to_json({"ids": session.study.add_uploads(context.uploads)})

    limiter = request.app.state.limiter
    return StreamingJobResponse(limiter, add_uploads, {"content-type": "application/json"}, limiter.limits.files)


@router.delete("/sources/{source_id}")
def delete_source(request: Request, session: Session, source_id: Identifier) -> Response:
    """Hide a source from the list, the export and training. Nothing is erased."""
    session.study.set_removed(source_id, session.reader, is_removed=True)
    return read_study(request, session)


@router.post("/sources/{source_id}/restore")
def post_restore(request: Request, session: Session, source_id: Identifier) -> Response:
    """Undo the removal of a source."""
    session.study.set_removed(source_id, session.reader, is_removed=False)
    return read_study(request, session)


@router.post("/sources/{source_id}/retry")
def post_retry(request: Request, session: Session, source: Source) -> Response:
    """Search for a missing file, or analyse a failed one again."""
    session.study.retry_source(source)
    return read_study(request, session)


@router.post("/decisions")
def post_decisions(session: Session, body: RawBody) -> DecisionImport:
    """Import decisions.csv."""
    return import_decisions(session.study.workspace, session.get_author(), body)


@router.get("/queue")
def read_queue(session: Session, limit: Limit = 50) -> Body:
    """The unreviewed frames, the least certain first."""
    return {"frames": [each._asdict() for each in islice(iterate_queue(session.study.workspace, session.view), limit)]}


@router.get("/history")
def read_history(
    session: Session, source_id: Annotated[int | None, Query(ge=0, lt=2**31)] = None, limit: Limit = 200
) -> Body:
    """The changes, the newest first. In blind mode, only the reader's own."""
    workspace = session.study.workspace
    changes = list_changes(workspace, source_id, session.reader if session.is_blind else None, limit)
    names = {each: workspace.get_source(each).name for each in {change.source_id for change in changes} if each}
    return {"changes": [change._asdict() | {"name": names.get(change.source_id or 0)} for change in changes]}


@router.get("/agreement")
def read_agreement(session: Session) -> Body:
    """Kappa and Dice for each pair of readers, and their differences."""
    session.refuse_if_blind()
    pairs, differences = compute_agreement(session.study.workspace)
    entries = [
        {"source_id": source.id, "name": source.name, "values": each.descriptions}
        | {name: getattr(each, name) for name in ("kind", "key", "frame", "is_settled")}
        for source, each in differences
    ]
    return {"pairs": [pair.model_dump() for pair in pairs], "differences": entries}


@router.get("/export")
def read_export(session: Session) -> Response:
    """The tables, the report, the masks and coco.json, as a ZIP file."""
    with ExitStack() as stack, session.study.temporary_directories.acquire() as directory:
        export_workspace(session.study, directory, session.view, session.threshold)
        file = stack.enter_context(tempfile.TemporaryFile())
        write_archive(file, directory)
        headers = {
            "content-length": str(file.tell()),
            "content-disposition": "attachment; filename=endolens-review.zip",
        }
        stack.pop_all()
    return StreamingResponse(_read_chunks(file), media_type="application/zip", headers=headers)


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(lambda: file.read(2**20), b"")
