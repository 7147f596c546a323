"""The JSON bodies of the workspace routes."""

from collections.abc import Sequence
from typing import Any

from endolens.results.overlay import get_class_color
from endolens.workflows.review.study import Study
from endolens.workspace.annotations import list_readers
from endolens.workspace.consensus import load_review
from endolens.workspace.regions import ReviewedRegion, encode_runs
from endolens.workspace.review import Review
from endolens.workspace.store import SourceRecord

Body = dict[str, Any]
_SOURCE_FIELDS = {"id", "name", "kind", "status", "message", "is_missing", "frame_count", "duration_s", "frame_rate"}
_SOURCE_FIELDS |= {"width", "height", "pixel_aspect", "blanked_frame_count"}


class StudyFormatter:
    """Formats the list of sources, which the page polls. A source's progress is computed again only after a change."""

    def __init__(self) -> None:
        self._progress: dict[tuple[int, str], tuple[int, Body]] = {}

    def format_study(self, study: Study, view: str) -> Body:
        """Return the body of `GET /api/workspace` for `view`."""
        workspace, entries = study.workspace, []
        sources = workspace.list_sources(include_removed=True)
        track_counts = dict(workspace.execute("SELECT source_id, count(*) FROM predicted_tracks GROUP BY source_id"))
        revisions = dict(workspace.execute("SELECT source_id, max(id) FROM changes GROUP BY source_id"))
        for source in (each for each in sources if not each.is_removed):
            progress = {"track_count": track_counts.get(source.id, 0), "decided_count": 0, "is_reviewed": False}
            if source.is_editable and (revision := revisions.get(source.id)):
                if self._progress.get((source.id, view), (0,))[0] != revision:
                    self._progress[source.id, view] = revision, _format_progress(load_review(workspace, source, view))
                progress = self._progress[source.id, view][1]
            entries.append(_format_source(source) | progress)
        classes = [spec.model_dump() | {"color": get_class_color(i)} for i, spec in enumerate(study.predictor.classes)]
        return {
            "id": workspace.get_setting("id"),
            "name": None if study.is_temporary else workspace.directory.name.encode(errors="replace").decode(),
            "is_temporary": study.is_temporary,
            "is_blind": bool(workspace.get_setting("is_blind")),
            "readers": list_readers(workspace),
            "classes": classes,
            "error": study.error,
            "sources": entries,
            "removed": [{"id": source.id, "name": source.name} for source in sources if source.is_removed],
        }


def _format_source(source: SourceRecord) -> Body:
    progress = min(0.99, source.frame_count / source.expected_frame_count) if source.expected_frame_count else 0
    fields = {"is_editable": source.is_editable, "progress": 1 if source.is_finished else round(progress, 4)}
    return source.model_dump(include=_SOURCE_FIELDS) | fields


def _format_progress(review: Review) -> Body:
    decided_count = sum(track.decision is not None for track in review.tracks.values())
    return {"track_count": len(review.tracks), "decided_count": decided_count, "is_reviewed": review.is_complete}


def format_detail(review: Review) -> Body:
    """Return the body of `GET /api/workspace/sources/ID`."""
    source = review.source
    tracks = [
        each.row._asdict()
        | {"decision": each.decision, "note": each.note, "is_added": not each.segments, "is_disputed": each.is_disputed}
        for each in review.tracks.values()
    ]
    stretches = [
        {"start_frame": start, "end_frame": end, "start_s": review.get_time_s(start), "end_s": review.get_time_s(end)}
        for start, end in review.target_free
    ]
    return (_format_source(source) | _format_progress(review)) | {
        "revision": review.revision,
        "tracks": tracks,
        "marks": review.marks,
        "estimates": {name: source.procedure.get(name) for name in ("cecum_s", "withdrawal_s")},
        "withdrawal_s": review.withdrawal_s,
        "target_free": stretches,
        "outlined_frames": sorted(review.outlines),
        "poor_stretches": [
            dict(zip(("start_s", "end_s", "cause"), each, strict=True)) for each in source.poor_stretches
        ],
    }


def format_frame(review: Review, index: int) -> Body:
    """Return the body of `GET /api/workspace/sources/ID/frames/N`."""
    frame = review.get_frame(index)
    body = {name: getattr(frame.prediction, name) for name in ("frame", "time_s", "field", "problem", "is_blanked")}
    body |= {name: getattr(frame, name) for name in ("is_reviewed", "is_outlined", "is_disputed")}
    is_free = not frame.regions if frame.is_outlined else review.is_target_free(index, index)
    return body | {"revision": review.revision, "is_target_free": is_free, "regions": format_regions(frame.regions)}


def format_regions(regions: Sequence[ReviewedRegion]) -> list[Body]:
    """Return each region with its mask as run lengths and as polygons."""
    return [
        {name: getattr(each, name) for name in ("class_index", "track", "area_fraction", "decision", "is_drawn", "box")}
        | {
            "confidence": None if each.is_drawn else each.confidence,
            "counts": encode_runs(each.region),
            "outlines": [outline.tolist() for outline in each.outlines],
        }
        for each in regions
    ]
