"""Saving a frame's outlines. Each function fills a draft, and returns its text for the history."""

from collections.abc import Sequence
from dataclasses import replace

from endolens.core.arrays import Box, Mask
from endolens.core.errors import UsageError
from endolens.media.sources import MediaKind
from endolens.workspace.editing.draft import EditDraft
from endolens.workspace.editing.edits import AddOutlines, DrawOutline, RegionInput, SetOutlines
from endolens.workspace.regions import ReviewedRegion, create_region, format_region, paint_regions
from endolens.workspace.review import Review, ReviewedFrame

MAX_TRACK_GAP_S = 1.0
"""A new outline joins a track that is absent from its frame, if that track is at most this far in time."""


def set_outlines(draft: EditDraft, edit: SetOutlines) -> str:
    """Replace all regions of a frame."""
    frame = draft.review.get_frame(edit.frame)
    if edit.regions is None:
        draft.items["outlines", str(edit.frame)] = None
        return f"restored the model's outlines of frame {edit.frame}"
    _save_regions(draft, frame, decode_regions(frame, edit.regions))
    return f"saved the outlines of frame {edit.frame}"


def add_outlines(draft: EditDraft, edit: AddOutlines) -> str:
    """Accept proposals. The regions of other tracks are kept."""
    for entry in edit.frames:
        frame = draft.review.get_frame(entry.frame)
        regions = [_assign_track(draft, frame, each) for each in decode_regions(frame, entry.regions)]
        replaced_tracks = {None, *(region.track for region in regions)}
        _save_regions(
            draft, frame, [*(each for each in frame.kept_regions if each.track not in replaced_tracks), *regions]
        )
    return f"saved outlines in frames {', '.join(str(entry.frame) for entry in edit.frames)}"


def draw_outline(draft: EditDraft, edit: DrawOutline, shape: Mask) -> str:
    """Add or erase the (H, W) mask `shape`. A box replaces the track's region.

    Untracked findings that `shape` does not touch are dropped.
    """
    frame = draft.review.get_frame(edit.frame)
    field, is_erasing = frame.prediction.field, edit.mode == "erase"
    regions = [each for each in frame.kept_regions if each.track or (shape[each.box.slices] & each.region).any()]
    if is_erasing:
        for index, each in enumerate(regions):
            if edit.track in (None, each.track):
                regions[index] = replace(each, region=each.region & ~shape[each.box.slices])
        _save_regions(draft, frame, regions)
        draft.track = edit.track
        return f"erased in frame {edit.frame}"
    track = None if edit.track is None else draft.review.get_track(edit.track)
    if track and track.decision == "rejected":
        raise UsageError(f"Track {edit.track} is rejected. Clear that decision before you draw on it.")
    class_index = track.row.class_index if track else edit.class_index
    if drawn := create_region(shape, (0, 0), field, class_index=class_index, track=edit.track):
        drawn = _assign_track(draft, frame, drawn)
        joined = [each for each in regions if each.track in (None, drawn.track) and each.class_index == class_index]
        mask = shape if edit.shape.kind == "box" else shape | paint_regions(joined, Box.from_size(*frame.size))
        others = [each for each in regions if not any(each is other for other in joined)]
        _save_regions(draft, frame, [*others, replace(drawn, box=Box.from_size(*frame.size), region=mask)])
        draft.track = drawn.track
    return f"drew a {edit.shape.kind} in frame {edit.frame}"


def decode_regions(frame: ReviewedFrame, inputs: Sequence[RegionInput]) -> list[ReviewedRegion]:
    """Return the regions of `inputs` that are not empty."""
    regions = (
        create_region(
            each.decode_mask(*frame.size),
            each.box,
            frame.prediction.field,
            class_index=each.class_index,
            track=each.track,
        )
        for each in inputs
    )
    return [region for region in regions if region]


def _save_regions(draft: EditDraft, frame: ReviewedFrame, regions: Sequence[ReviewedRegion]) -> None:
    stored = []
    for each in regions:
        draft.check_class_index(each.class_index)
        fields = {"class_index": each.class_index, "track": each.track}
        if region := create_region(each.region, each.box, frame.prediction.field, **fields):
            stored.append(format_region(_assign_track(draft, frame, region)))
    store_outlines(draft, frame.prediction.frame, stored)


def store_outlines(draft: EditDraft, frame: int, stored: list[dict]) -> None:
    """Set the `outlines` item of `frame`. In a still, that also decides every track."""
    draft.items["outlines", str(frame)] = stored
    if draft.review.source.kind is MediaKind.STILL:
        class_indices = {region["track"]: region["class_index"] for region in stored}
        for number in draft.review.tracks.keys() | class_indices.keys() - {None}:
            if number in class_indices:
                draft.update_track(number, decision="confirmed", class_index=class_indices[number])
            else:
                draft.update_track(number, decision="rejected")


def _assign_track(draft: EditDraft, frame: ReviewedFrame, region: ReviewedRegion) -> ReviewedRegion:
    """Use the track of the region that it overlaps most, or else a track that is absent but near, or else a new one."""
    draft.check_class_index(region.class_index)
    if region.track is not None:
        if ("track", str(region.track)) not in draft.items:
            draft.review.get_track(region.track)
        return region
    mask = paint_regions([region], Box.from_size(*frame.size))
    overlaps = [
        (count, each.track or 0)
        for each in frame.kept_regions
        if each.class_index == region.class_index and (count := int((mask[each.box.slices] & each.region).sum()))
    ]
    number = max(overlaps, default=(0, 0))[1] or _find_nearby_track(draft.review, frame, region, bool(overlaps))
    number = number or draft.create_track(is_added=True, decision="confirmed", class_index=region.class_index)
    return replace(region, track=number)


def _find_nearby_track(review: Review, frame: ReviewedFrame, region: ReviewedRegion, was_detected: bool) -> int:
    """A predicted track qualifies if it is in view or `was_detected`, since its first findings are untracked."""
    index, present_tracks = frame.prediction.frame, {each.track for each in frame.regions}
    candidates = [
        (gap, number)
        for number, track in review.tracks.items()
        if number not in present_tracks and track.decision != "rejected" and track.row.class_index == region.class_index
        if (gap := min(max(start - index, index - end, 0) for start, end in track.row.intervals))
        <= (MAX_TRACK_GAP_S * review.source.frame_rate if was_detected or not track.segments else 0)
    ]
    return min(candidates, default=(0, 0))[1]
