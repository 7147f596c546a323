"""Applying an edit to a workspace in one transaction."""

from collections.abc import Callable
from typing import Any, NamedTuple

from endolens.core.arrays import Mask
from endolens.core.errors import UsageError
from endolens.media.sources import MediaKind
from endolens.workspace.annotations import (
    CONSENSUS,
    Author,
    ConflictError,
    get_previous_items,
    load_items,
    write_items,
)
from endolens.workspace.consensus import Consensus, load_review
from endolens.workspace.editing import edits, outlines, tracks
from endolens.workspace.editing.draft import EditDraft
from endolens.workspace.frame_ranges import clip_ranges
from endolens.workspace.predictions import TrackRow
from endolens.workspace.review import Review
from endolens.workspace.store import NotFoundError, SourceRecord, Workspace


class EditResult(NamedTuple):
    """The id of an edit's change, which is None if it changed nothing, and the track that it created or drew on."""

    change_id: int | None
    track: int | None


def apply_edit(
    workspace: Workspace,
    source: SourceRecord,
    author: Author,
    edit: edits.Edit,
    threshold: float | None = None,
    box_mask: Mask | None = None,
) -> EditResult:
    """Apply `edit` to the view of `author`. It is on the disk when this returns.

    Args:
        workspace: The store.
        source: The still or video.
        author: The reader, and the view to change.
        edit: The change.
        threshold: The threshold of the outlines that the reader saw.
        box_mask: For a drawn box, the (H, W) outline of its content.

    Raises:
        ConflictError: If the edit would overwrite a change after `edit.revision`, or the tracks are not final.
    """
    if not source.is_editable:
        raise ConflictError(f"Not saved: {source.name} cannot be edited while its status is {source.status}.")
    if isinstance(edit, edits.DrawOutline | edits.SetOutlines | edits.AddOutlines) and not source.is_finished:
        raise ConflictError(f"Not saved: the outlines of {source.name} can be edited once its import has finished.")
    with workspace.transaction():
        if rows := workspace.execute("SELECT id, track FROM changes WHERE request_id = ?", edit.request_id):
            return EditResult(*rows[0])
        draft, revision = EditDraft(load_review(workspace, source, author.view, threshold), author.view), edit.revision
        if isinstance(edit, edits.UndoChange):
            draft.items = get_previous_items(workspace, source.id, author.view, edit.change_id)
            description, revision = f"undid change {edit.change_id}", draft.review.revision
        elif isinstance(edit, edits.DrawOutline):
            shape = edit.shape.rasterise_mask(source.width, source.height) if box_mask is None else box_mask
            description = outlines.draw_outline(draft, edit, shape)
        elif isinstance(edit, edits.SettleDifference) and author.view != CONSENSUS:
            raise UsageError(f"settle needs view={CONSENSUS}.")
        else:
            description = _HANDLERS[edit.action](draft, edit)
        change_id = write_items(workspace, author, source.id, draft.items, revision, edit.action, description)
        workspace.execute(
            "UPDATE changes SET request_id = ?, track = ? WHERE id = ?", edit.request_id, draft.track, change_id
        )
        return EditResult(change_id, draft.track)


def _set_target_free(draft: EditDraft, edit: edits.SetTargetFree) -> str:
    """A stretch leaves the reader's outlines in it. Marking a single frame replaces them."""
    review, (start, end) = draft.review, sorted([edit.start_frame, edit.end_frame])
    review.source.check_frame(end)
    draft.mark_stretch(start, end, is_free=edit.is_free)
    if start == end and start in review.outlines and (edit.is_free or not review.outlines[start]):
        draft.items["outlines", str(start)] = [] if edit.is_free and draft.view == CONSENSUS else None
    if edit.is_free and review.source.kind is MediaKind.STILL:
        for number in (number for number, track in review.tracks.items() if track.decision == "confirmed"):
            draft.update_track(number, decision="rejected")
    return f"{'marked' if edit.is_free else 'unmarked'} frames {start} to {end} as free of the target"


def _set_mark(draft: EditDraft, edit: edits.SetMark) -> str:
    source = draft.review.source
    if source.kind is MediaKind.STILL or (edit.time_s or 0) > source.duration_s:
        raise UsageError(f"time_s must lie in a video, but {source.name} lasts {source.duration_s} s.")
    draft.items["mark", edit.name] = {"time_s": edit.time_s}
    return f"cleared {edit.name}" if edit.time_s is None else f"set {edit.name} to {edit.time_s:.2f} s"


def _settle_difference(draft: EditDraft, edit: edits.SettleDifference) -> str:
    workspace, source = draft.review.workspace, draft.review.source
    consensus = Consensus(workspace, source, load_items(workspace, source.id))
    for difference in consensus.differences:
        if (difference.kind, difference.key) == (edit.kind, edit.key) and edit.chosen_reader in difference.values:
            value = difference.values[edit.chosen_reader]
            if edit.kind == "outlines":
                outlines.store_outlines(draft, int(edit.key), value)
            elif edit.kind == "track":
                draft.update_track(int(edit.key), **value)
                if track := draft.review.tracks.get(int(edit.key)):
                    _adopt_stretches(draft, consensus.readers[edit.chosen_reader], track.row)
            else:
                draft.items[edit.kind, edit.key] = value
            return f"settled {edit.kind} {edit.key} as {edit.chosen_reader} has it"
    raise NotFoundError(f"{edit.chosen_reader} has no difference of kind {edit.kind!r} and key {edit.key!r}.")


def _adopt_stretches(draft: EditDraft, chosen: Review, row: TrackRow) -> None:
    """Within the frames of a track, replace the target-free stretches by those of `chosen`."""
    for interval in row.intervals if draft.review.source.kind is MediaKind.VIDEO else ():
        draft.mark_stretch(*interval, is_free=False)
        for stretch in clip_ranges(chosen.target_free, *interval):
            draft.mark_stretch(*stretch, is_free=True)


_HANDLERS: dict[str, Callable[[EditDraft, Any], str]] = {
    "set_track": tracks.set_track,
    "merge_tracks": tracks.merge_tracks,
    "split_track": tracks.split_track,
    "add_track": tracks.add_track,
    "set_outlines": outlines.set_outlines,
    "add_outlines": outlines.add_outlines,
    "set_target_free": _set_target_free,
    "set_mark": _set_mark,
    "settle": _settle_difference,
}
