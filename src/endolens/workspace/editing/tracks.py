"""Decisions, merges, splits and missed lesions. Each function fills a draft, and returns its text for the history."""

from collections.abc import Collection, Mapping, Sequence

from endolens.core.errors import UsageError
from endolens.workspace.editing.draft import EditDraft
from endolens.workspace.editing.edits import AddTrack, MergeTracks, SetTrack, SplitTrack
from endolens.workspace.review import Segment


def set_track(draft: EditDraft, edit: SetTrack) -> str:
    """Set a track's decision, note or class. A confirmation records the threshold of the outlines that were shown."""
    track = draft.review.get_track(edit.track)
    fields = edit.model_dump(include=edit.model_fields_set & {"decision", "note", "class_index"})
    if "class_index" in fields:
        draft.check_class_index(edit.class_index)
        _update_drawn_regions(draft, [edit.track], 0, class_index=edit.class_index)
    is_newly_confirmed = edit.decision == "confirmed" and track.decision != "confirmed"
    draft.update_track(edit.track, **fields, **{"threshold": draft.review.threshold} if is_newly_confirmed else {})
    return f"track {edit.track}: " + ", ".join(f"{name} {value!r}" for name, value in fields.items())


def merge_tracks(draft: EditDraft, edit: MergeTracks) -> str:
    """Merge tracks and their notes. The result is undecided unless all have the same decision."""
    numbers = list(dict.fromkeys(edit.tracks))
    if len(numbers) < 2:
        raise UsageError(f"tracks must hold two different numbers, got {edit.tracks}.")
    first, *others = tracks = [draft.review.get_track(number) for number in numbers]
    span = [frame for number in numbers for frame in draft.get_track_value(number).get("span") or ()]
    draft.update_track(
        first.row.track,
        decision=first.decision if all(track.decision == first.decision for track in others) else None,
        note="\n".join(dict.fromkeys(track.note for track in tracks if track.note)),
        class_index=first.row.class_index,
        span=[min(span), max(span)] if span else [],
    )
    for number in numbers[1:]:
        draft.items["track", str(number)] = {}
    segments = [segment for track in tracks for segment in track.segments]
    _update_segments(draft, dict.fromkeys(numbers[1:], ()) | {numbers[0]: segments})
    _update_drawn_regions(draft, numbers[1:], 0, track=numbers[0], class_index=first.row.class_index)
    return f"merged tracks {', '.join(map(str, numbers))}"


def split_track(draft: EditDraft, edit: SplitTrack) -> str:
    """Split a track. The new one has its decision and class."""
    track, frame = draft.review.get_track(edit.track), edit.frame
    if not track.row.start_frame < frame <= track.row.end_frame:
        raise UsageError(
            f"frame must be from {track.row.start_frame + 1} to {track.row.end_frame} to split track {edit.track}, "
            f"got {frame}."
        )
    value = draft.get_track_value(edit.track)
    start, end = value.get("span") or (frame, frame - 1)
    number = draft.create_track(**value | {"note": "", "span": [max(start, frame), end] if end >= frame else []})
    draft.update_track(edit.track, span=[start, min(end, frame - 1)] if start < frame else [])
    earlier = [[origin, start, min(end, frame - 1)] for origin, start, end in track.segments if start < frame]
    later = [[origin, max(start, frame), end] for origin, start, end in track.segments if end >= frame]
    _update_segments(draft, {edit.track: earlier, number: later})
    _update_drawn_regions(draft, [edit.track], frame, track=number)
    return f"split track {edit.track} at frame {frame} into track {number}"


def add_track(draft: EditDraft, edit: AddTrack) -> str:
    """Add a confirmed track that has no outline yet."""
    span = sorted([edit.frame, edit.frame if edit.end_frame is None else edit.end_frame])
    draft.review.source.check_frame(span[1])
    draft.check_class_index(edit.class_index)
    fields = edit.model_dump(include={"class_index", "note"})
    number = draft.create_track(is_added=True, span=span, decision="confirmed", **fields)
    return f"added track {number} at frame {span[0]}"


def _update_segments(draft: EditDraft, segments: Mapping[int, Sequence[Segment]]) -> None:
    stored = draft.review.items.get(("segments", ""), {})
    draft.items["segments", ""] = stored | {str(number): list(each) for number, each in segments.items()}


def _update_drawn_regions(draft: EditDraft, tracks: Collection[int], start_frame: int, **fields: int) -> None:
    for frame, regions in draft.review.outlines.items():
        if frame >= start_frame and any(region["track"] in tracks for region in regions):
            draft.items["outlines", str(frame)] = [
                each | fields if each["track"] in tracks else each for each in regions
            ]
