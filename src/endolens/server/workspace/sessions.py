"""The dependencies of the workspace routes: the reader, what blind mode lets them see, the source and the body."""

import unicodedata
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request
from pydantic import ValidationError

from endolens.core.validation import ModelType
from endolens.server.uploads import stream_body
from endolens.workflows.review.study import Study
from endolens.workspace.annotations import CONSENSUS, DEFAULT_READER, Author
from endolens.workspace.consensus import load_review
from endolens.workspace.review import Review
from endolens.workspace.store import NotFoundError, SourceRecord

MAX_BODY_MB = 20
MIN_THRESHOLD, MAX_THRESHOLD = 0.01, 0.99
ReaderName = Query(max_length=80, pattern=r"^[^\x00-\x1f]*$")


@dataclass(frozen=True)
class ReaderSession:
    """The study, and the query parameters that every workspace route takes."""

    study: Study
    reader: str
    view: str
    threshold: float | None

    @property
    def is_blind(self) -> bool:
        """Whether readers see only their own annotations."""
        return bool(self.study.workspace.get_setting("is_blind"))

    def refuse_if_blind(self) -> None:
        """Raise HTTP 403 in blind mode."""
        if self.is_blind:
            raise HTTPException(403, "Blind mode is on, so each reader sees only their own annotations.")

    def get_author(self) -> Author:
        """Return the author of an edit. Raises HTTP 403 if `view` is another reader's."""
        if self.view not in (self.reader, CONSENSUS):
            raise HTTPException(403, f"Not saved: {self.reader} cannot change the annotations of {self.view}.")
        return Author(self.reader, self.view)

    def load_review(self, source: SourceRecord) -> Review:
        """Return `source` in this session's view and at its threshold."""
        return load_review(self.study.workspace, source, self.view, self.threshold)


def open_session(
    request: Request,
    reader: Annotated[str, ReaderName] = "",
    view: Annotated[str, ReaderName] = "",
    threshold: Annotated[float | None, Query(ge=MIN_THRESHOLD, le=MAX_THRESHOLD)] = None,
    study_id: str | None = None,
) -> ReaderSession:
    """Return the session of `request`. Raises HTTP 403 if blind mode hides `view`, and 412 for another `study_id`."""
    reader, view = (unicodedata.normalize("NFC", name.strip()) for name in (reader, view))
    if reader == CONSENSUS:
        raise HTTPException(400, f"reader must not be {CONSENSUS!r}, which names the combined view.")
    reader = reader or DEFAULT_READER
    session = ReaderSession(request.app.state.get_study(), reader, view or reader, threshold)
    if study_id and study_id != session.study.workspace.get_setting("id"):
        raise HTTPException(412, "The server now has another study. Start it on this page's workspace, or reload.")
    if session.view != reader:
        session.refuse_if_blind()
    return session


Session = Annotated[ReaderSession, Depends(open_session)]
Identifier = Annotated[int, Path(ge=0, lt=2**31)]


def get_source(session: Session, source_id: Identifier) -> SourceRecord:
    """Return the source of a request's path. Raises NotFoundError if it is removed."""
    if (source := session.study.workspace.get_source(source_id)).is_removed:
        raise NotFoundError(f"{source.name} was removed from the workspace. Restore it first.")
    return source


Source = Annotated[SourceRecord, Depends(get_source)]


async def read_body(request: Request) -> bytes:
    """Return the body of `request`. Raises HTTP 413 beyond MAX_BODY_MB, which FastAPI's own parsing would not."""
    chunks = stream_body(request, MAX_BODY_MB, request.app.state.limiter.limits.stall_s)
    return b"".join([chunk async for chunk in chunks])


RawBody = Annotated[bytes, Depends(read_body)]


def parse_body(model: type[ModelType], body: bytes) -> ModelType:
    """Return the JSON `body` as an instance of `model`. Raises HTTP 400."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        messages = (f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}." for each in error.errors()[:5])
        raise HTTPException(400, " ".join(messages)) from None
