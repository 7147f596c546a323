"""The routes of one source: its tracks, frames, images and edits."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse
from pydantic import Field, RootModel

from endolens.core.arrays import Box
from endolens.core.validation import FrozenModel
from endolens.inference.box_prompt import outline_box
from endolens.media.images import encode_image
from endolens.media.resizing import fit_size
from endolens.server.workspace.responses import format_detail, format_frame, format_regions
from endolens.server.workspace.sessions import Identifier, RawBody, Session, Source, parse_body
from endolens.workflows.review.export import encode_frame_mask
from endolens.workflows.review.proposals import MAX_PROPAGATED_FRAME_COUNT, propagate_regions
from endolens.workspace.editing.apply import apply_edit
from endolens.workspace.editing.edits import DrawOutline, Edit, RegionInput
from endolens.workspace.editing.outlines import decode_regions
from endolens.workspace.source_files import MissingFileError

router = APIRouter(prefix="/api/workspace/sources/{source_id}", include_in_schema=False)


class EditBody(RootModel[Annotated[Edit, Field(discriminator="action")]]):
    """The body of `POST /edits`."""


class PropagationBody(FrozenModel):
    """The body of `POST /frames/N/propagate`."""

    regions: Annotated[list[RegionInput], Field(max_length=20)]
    frame_count: Annotated[int, Field(ge=1, le=MAX_PROPAGATED_FRAME_COUNT)] = 5


@router.get("")
def read_source(session: Session, source: Source) -> Response:
    """The tracks, marks and stretches."""
    return JSONResponse(format_detail(session.load_review(source)))


@router.get("/frames")
def find_frame(session: Session, source: Source, time_s: Annotated[float, Query(ge=0, lt=1e9)]) -> Response:
    """The regions of the frame that is displayed at `time_s`."""
    review = session.load_review(source)
    return JSONResponse(format_frame(review, review.predictions.find_frame(time_s)))


@router.get("/frames/{frame}")
def read_frame(session: Session, source: Source, frame: Identifier) -> Response:
    """The regions of one frame."""
    return JSONResponse(format_frame(session.load_review(source), frame))


@router.get("/frames/{frame}/image")
def read_frame_image(
    session: Session,
    source: Source,
    frame: Identifier,
    restored: bool = False,
    max_size: Annotated[int, Query(ge=16, le=16384)] = 2048,
) -> Response:
    """The whole frame as a JPEG image."""
    source.check_frame(frame)
    buffer = session.study.images.render_frame(source, frame, restore=restored)
    size = fit_size(buffer.width, buffer.height, max_size)
    pixels = buffer.crop_and_resize(Box.from_size(buffer.width, buffer.height), *size)
    return Response(encode_image(pixels, ".jpg", 90), media_type="image/jpeg")


@router.get("/frames/{frame}/thumbnail")
def read_frame_thumbnail(session: Session, source: Source, frame: Identifier) -> Response:
    """The field of view as a small JPEG image."""
    source.check_frame(frame)
    return Response(session.study.images.encode_thumbnail(source, frame), media_type="image/jpeg")


@router.get("/frames/{frame}/mask")
def read_frame_mask(session: Session, source: Source, frame: Identifier) -> Response:
    """The regions that are not rejected, as a PNG file."""
    if not source.width:
        raise MissingFileError(source.name, "its file has not been read yet")
    mask = encode_frame_mask(session.load_review(source).get_frame(frame), session.study.workspace.class_names)
    return Response(mask, media_type="image/png")


@router.post("/frames/{frame}/propagate")
def post_propagate(session: Session, source: Source, frame: Identifier, body: RawBody) -> Response:
    """Proposed outlines for the neighbouring frames. Nothing is stored."""
    request, review = parse_body(PropagationBody, body), session.load_review(source)
    proposals = propagate_regions(
        session.study, review, frame, decode_regions(review.get_frame(frame), request.regions), request.frame_count
    )
    entries = [
        {"frame": index, "revision": review.revision, "regions": format_regions(each)} for index, each in proposals
    ]
    return JSONResponse({"frames": entries})


@router.post("/edits")
def post_edit(session: Session, source: Source, body: RawBody) -> Response:
    """Apply one edit. The response is sent after it has been flushed to the disk."""
    edit, study, author, box_mask = parse_body(EditBody, body).root, session.study, session.get_author(), None
    if isinstance(edit, DrawOutline) and edit.shape.kind == "box":  # outside the transaction, since the model runs
        source.check_frame(edit.frame)
        box_mask = outline_box(
            study.predictor, study.images.read_buffer(source, edit.frame), edit.shape.box, edit.class_index
        )
    with study.workspace.transaction():  # so that the response shows no later edit's state under this revision
        result = apply_edit(study.workspace, source, author, edit, session.threshold, box_mask)
        review = session.load_review(source)
    response: dict[str, Any] = result._asdict() | {"source": format_detail(review)}
    if (frame := getattr(edit, "frame", None)) is not None:
        response["frame"] = format_frame(review, frame)
    return JSONResponse(response)
