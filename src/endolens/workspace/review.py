"""The tracks and regions of one source under one view's annotations. The page, the export and training all read it."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from endolens.core.arrays import Box, Mask
from endolens.media.sources import MediaKind
from endolens.results.result import OUT_OF_BODY
from endolens.workspace.annotations import Items
from endolens.workspace.frame_ranges import merge_ranges, subtract_range
from endolens.workspace.predictions import PredictedFinding, PredictedFrame, PredictionTables, TrackRow, find_intervals
from endolens.workspace.regions import (
    Decision,
    ReviewedRegion,
    create_region,
    redraw_region,
    unpack_logits,
    unpack_mask,
)
from endolens.workspace.store import NotFoundError, SourceRecord, Workspace

MAX_FRAME = 2**31
MARK_NAMES = ("cecum", "withdrawal_start", "withdrawal_end")

Segment = Sequence[int]
"""A predicted track's number, and an inclusive range of its frames."""


@dataclass(frozen=True)
class ReviewedTrack:
    """A track after merges and splits, with a reader's decision."""

    row: TrackRow
    segments: Sequence[Segment]
    """Empty for a lesion that the model missed."""
    decision: Decision | None
    note: str
    threshold: float | None
    """The threshold at which it was confirmed. None is that of the analysis."""
    is_disputed: bool

    def contains_frame(self, frame: int) -> bool:
        """Return whether `frame` lies in one of the track's periods in view."""
        return any(start <= frame <= end for start, end in self.row.intervals)


@dataclass(frozen=True)
class ReviewedFrame:
    """The regions of one frame. Only if `is_reviewed` are they ground truth."""

    prediction: PredictedFrame
    size: tuple[int, int]
    regions: list[ReviewedRegion]
    is_reviewed: bool
    is_outlined: bool
    is_disputed: bool

    @property
    def kept_regions(self) -> list[ReviewedRegion]:
        """The regions that are not rejected."""
        return [region for region in self.regions if region.decision != "rejected"]

    def make_mask(self, class_count: int) -> Mask:
        """Return the (`class_count`, H, W) bool mask of `kept_regions`."""
        mask = np.zeros((class_count, *self.size[::-1]), bool)
        for region in self.kept_regions:
            mask[region.class_index][region.box.slices] |= region.region
        return mask


@dataclass
class Review:
    """A snapshot of one view of `source`. Create it with `load_review`."""

    workspace: Workspace
    source: SourceRecord
    items: Items
    revision: int = 0
    threshold: float | None = None
    """Redraws the model's outlines, except those of confirmed tracks. None keeps those of the analysis."""
    disputed_tracks: set[int] = field(default_factory=set)
    disputed_frames: set[int] = field(default_factory=set)

    @cached_property
    def predictions(self) -> PredictionTables:
        """The model's output for `source`."""
        return PredictionTables(self.workspace, self.source)

    @cached_property
    def predicted_tracks(self) -> dict[int, TrackRow]:
        """The model's tracks, by number."""
        return {row.track: row for row in self.predictions.list_tracks()}

    @cached_property
    def segments(self) -> dict[int, Sequence[Segment]]:
        """By track number, its parts of the predicted tracks. Empty for a track that was merged into another."""
        edited = {int(key): value for key, value in self.items.get(("segments", ""), {}).items()}
        return {number: [[number, 0, MAX_FRAME]] for number in self.predicted_tracks} | edited

    @cached_property
    def outlines(self) -> dict[int, list[dict[str, Any]]]:
        """By frame, the stored regions that a reader saved."""
        return {int(key): value for (kind, key), value in self.items.items() if kind == "outlines"}

    @cached_property
    def target_free(self) -> list[list[int]]:
        """The inclusive frame ranges that are marked as free of the target."""
        ranges, cleared, added = (self.items.get(("target_free", key), []) for key in ("", "cleared", "added"))
        for start, end in cleared:
            ranges = subtract_range(ranges, start, end)
        return merge_ranges([*ranges, *added])

    @property
    def marks(self) -> dict[str, float | None]:
        """The time of each of MARK_NAMES in seconds, or None."""
        return {name: self.items.get(("mark", name), {}).get("time_s") for name in MARK_NAMES}

    @property
    def withdrawal_s(self) -> float | None:
        """The withdrawal time from the marks. By default it lasts from the cecum to the last in-body frame."""
        cecum_s, start_s, end_s = self.marks.values()
        if (start_s := cecum_s if start_s is None else start_s) is None:
            return None
        if end_s is None:
            end_s = self.source.duration_s
            for stretch_start_s, stretch_end_s, cause in self.source.poor_stretches[-1:]:
                if cause == OUT_OF_BODY and start_s < stretch_start_s and stretch_end_s >= end_s:
                    end_s = stretch_start_s
        return round(end_s - start_s, 4) if end_s >= start_s else None

    @cached_property
    def tracks(self) -> dict[int, ReviewedTrack]:
        """The tracks by number, in order of time."""
        drawn = defaultdict[int, dict[int, float]](dict)
        for frame, regions in self.outlines.items():
            for region in regions:
                drawn[region["track"]][frame] = drawn[region["track"]].get(frame, 0) + region["area_fraction"]
        values = {int(key): value for (kind, key), value in self.items.items() if kind == "track"}
        tracks = []
        for number in self.segments.keys() | values.keys():
            value, segments = values.get(number, {}), self.segments.get(number, [])
            if not (segments or value.get("is_added")):
                continue
            if not (row := self._summarise_track(number, segments, value, drawn[number])):
                continue
            decision = value.get("decision")
            is_disputed = number in self.disputed_tracks
            if not (decision or drawn[number] or is_disputed) and all(
                self.is_target_free(*each) for each in row.intervals
            ):
                decision = "rejected"
            note, threshold = value.get("note", ""), value.get("threshold")
            tracks.append(ReviewedTrack(row, segments, decision, note, threshold, is_disputed))
        tracks.sort(key=lambda track: (track.row.start_frame, track.row.track))
        return {track.row.track: track for track in tracks}

    def _summarise_track(
        self, number: int, segments: Sequence[Segment], value: dict[str, Any], drawn_areas: dict[int, float]
    ) -> TrackRow | None:
        """Return the track's row, or None if it has no frame. `drawn_areas` are its area fractions by frame."""
        origins = [self.predicted_tracks[segment[0]] for segment in segments]
        class_index = value.get("class_index", origins[0].class_index if origins else 0)
        if not drawn_areas and not value.get("span") and list(segments) == [[number, 0, MAX_FRAME]]:
            return origins[0]._replace(class_index=class_index)
        findings = [finding for segment in segments for finding in self.predictions.list_track_findings(*segment)]
        areas = {frame: area for frame, _, area in findings if frame not in self.outlines} | drawn_areas
        frames = [*(finding[0] for finding in findings), *drawn_areas, *value.get("span", ())]
        if not frames:
            return None
        ranges = [(origin, range(start, end + 1)) for origin, (_, start, end) in zip(origins, segments, strict=True)]
        start_frame = min(frames + [origin.start_frame for origin, span in ranges if origin.start_frame in span])
        best_frames = {origin.best_frame for origin, span in ranges if origin.best_frame in span}
        best_frame, confidence, _ = max(
            findings,
            key=lambda finding: (finding[0] in areas, finding[0] in best_frames, finding[1]),
            default=(max(areas, key=areas.__getitem__, default=start_frame), None, None),
        )
        start_s, end_s, best_s = map(self.get_time_s, (start_frame, max(frames), best_frame))
        alarm_s = self.get_time_s(min(findings)[0]) if findings else None
        frame_count = len(areas) + sum(
            self._count_frames_before_alarm(origin, span, areas)
            for origin, span in ranges
            if origin.start_frame in span
        )
        summary = (start_frame, max(frames), start_s, alarm_s, end_s, frame_count, best_frame, best_s, confidence)
        spans = [*([frame, frame] for frame in (start_frame, *frames)), *filter(None, [value.get("span")])]
        intervals = find_intervals(spans, self.source.frame_rate)
        return TrackRow._make((number, *summary, areas.get(best_frame), class_index, intervals))

    def _count_frames_before_alarm(self, origin: TrackRow, span: range, counted_frames: Iterable[int]) -> int:
        """Return how many frames of `origin` in `span` have a finding without a track number, and are not counted."""
        findings = self.predictions.list_track_findings(origin.track, 0, MAX_FRAME)
        end_frame = min(findings[0][0], span.stop) if findings else origin.start_frame
        uncounted_frames = set(range(origin.start_frame, end_frame)).difference(counted_frames, self.outlines)
        return min(origin.frames - len(findings), len(uncounted_frames))

    @property
    def is_complete(self) -> bool:
        """Whether every track is decided or, without tracks, some frame is marked."""
        is_marked = bool(self.tracks or self.outlines or self.target_free)
        return is_marked and not self.disputed_frames and all(track.decision for track in self.tracks.values())

    @cached_property
    def _owners(self) -> dict[int, list[tuple[int, int, ReviewedTrack]]]:
        owners = defaultdict(list)
        for track in self.tracks.values():
            for origin, start, end in track.segments:
                owners[origin].append((start, end, track))
        return owners

    def find_owners(self, origin: int | None, start_frame: int, end_frame: int) -> list[ReviewedTrack]:
        """Return the tracks that hold a part of the predicted track `origin` within an inclusive range."""
        owners = self._owners.get(origin or 0, ())
        return [track for start, end, track in owners if start <= end_frame and start_frame <= end]

    def get_track(self, number: int) -> ReviewedTrack:
        """Return the track `number`. Raises NotFoundError."""
        if number not in self.tracks:
            raise NotFoundError(f"{self.source.name} has no track {number}. It may have been merged into another.")
        return self.tracks[number]

    def get_time_s(self, frame: int) -> float | None:
        """Return the time of `frame`, or None in a still."""
        return self.predictions.get_frame(frame).time_s

    def is_target_free(self, start_frame: int, end_frame: int) -> bool:
        """Return whether an inclusive range lies inside a target-free stretch."""
        return any(start <= start_frame and end_frame <= end for start, end in self.target_free)

    def get_frame(self, frame: int) -> ReviewedFrame:
        """Return the regions of `frame`. A reader's outlines take precedence over stretches and tracks."""
        self.source.check_frame(frame)
        prediction, is_outlined = self.predictions.get_frame(frame), frame in self.outlines
        if is_outlined:
            regions, is_reviewed = [self._load_drawn_region(each, prediction) for each in self.outlines[frame]], True
        else:
            regions = self._load_predicted_regions(prediction)
            if is_free := self.is_target_free(frame, frame):
                regions = [replace(each, decision="rejected") for each in regions]
            expected = {number for number, track in self._confirmed_tracks if track.contains_frame(frame)}
            is_decided = bool(regions) and all(region.decision for region in regions)
            is_reviewed = is_free or (is_decided and expected <= {region.track for region in regions if region.area})
        is_disputed = frame in self.disputed_frames or any(each.track in self.disputed_tracks for each in regions)
        regions = [region for region in regions if region.area]
        size = self.source.width, self.source.height
        return ReviewedFrame(prediction, size, regions, is_reviewed and not is_disputed, is_outlined, is_disputed)

    @cached_property
    def _confirmed_tracks(self) -> list[tuple[int, ReviewedTrack]]:
        return [(number, track) for number, track in self.tracks.items() if track.decision == "confirmed"]

    def _load_drawn_region(self, stored: dict[str, Any], prediction: PredictedFrame) -> ReviewedRegion:
        box, track = Box(*stored["box"]), self.tracks.get(stored["track"])
        mask = unpack_mask(base64.b64decode(stored["mask"]), box)
        decision = "rejected" if track and track.decision == "rejected" else "confirmed"
        fields = self._get_region_fields(track, stored["class_index"]) | {"decision": decision}
        region = create_region(mask, box, prediction.field, is_drawn=True, **fields)
        assert region is not None
        return region

    def _get_region_fields(self, track: ReviewedTrack | None, class_index: int) -> dict[str, Any]:
        fields = {"class_index": class_index, "class_name": self.workspace.class_names[class_index]}
        return fields | {"track": track and track.row.track, "decision": track and track.decision}

    def _load_predicted_regions(self, prediction: PredictedFrame) -> list[ReviewedRegion]:
        """A finding that the threshold erases has an `area` of 0. It still needs a decision."""
        findings, regions = self.predictions.list_findings(prediction.frame), []
        originals = [_decode_finding(finding) for finding in findings]
        for finding, original in zip(findings, originals, strict=True):
            track = next(iter(self.find_owners(finding.track, finding.frame, finding.frame)), None)
            fields = self._get_region_fields(track, track.row.class_index if track else finding.class_index)
            if not self.source.is_editable:
                fields["track"] = finding.track
            threshold = track.threshold if track and track.decision == "confirmed" else self.threshold
            if threshold is None or prediction.logits is None:
                regions.append(replace(original, **fields))
                continue
            others = [each for each in originals if each is not original and each.class_index == finding.class_index]
            logits, view = unpack_logits(prediction.logits)[finding.class_index], prediction.field
            mask = redraw_region(original, others, logits, view, threshold)
            region = create_region(mask, view, view, confidence=finding.confidence, **fields)
            regions.append(region or replace(original, area=0, **fields))
        return regions

    def list_reviewed_frames(self, interval_s: float = 1.0, max_stretch_frame_count: int = MAX_FRAME) -> list[int]:
        """Return the indices of reviewed in-body frames, in ascending order. Empty until the analysis has finished.

        Args:
            interval_s: Adjacent frames are near-duplicates, so a decided track or a target-free stretch gives one
                frame in this time. Each outlined frame, and each track's best frame, is always included.
            max_stretch_frame_count: The most frames that one stretch gives.
        """
        if not self.source.is_finished:
            return []
        step = max(1, round(interval_s * self.source.frame_rate)) if self.source.kind is MediaKind.VIDEO else 1
        groups: list[Iterable[int]] = [[frame] for frame in self.outlines]
        for start, end in self.target_free:
            stride = max(step, math.ceil((end + 1 - start) / max_stretch_frame_count))
            groups += ([frame] for frame in range(start, end + 1, stride))
        for track in self.tracks.values():
            if track.decision:
                windows, best_frame = defaultdict(list), track.row.best_frame
                windows[best_frame // step].append(best_frame)
                for segment in track.segments:
                    for frame, _, _ in self.predictions.list_track_findings(*segment):
                        windows[frame // step].append(frame)
                groups += windows.values()
        return sorted({frame for group in groups if (frame := next(filter(self._is_usable, group), -1)) >= 0})

    def _is_usable(self, index: int) -> bool:
        frame = self.get_frame(index)
        return frame.is_reviewed and not frame.prediction.is_blanked


def _decode_finding(finding: PredictedFinding) -> ReviewedRegion:
    """An imported finding is its box until it has been outlined."""
    box = finding.box
    mask = np.ones(box.size[::-1], bool) if finding.mask is None else unpack_mask(finding.mask, box)
    area = int(np.count_nonzero(mask))
    return ReviewedRegion(box, finding.confidence, area, finding.area_fraction, mask, class_index=finding.class_index)
