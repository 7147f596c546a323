"""Combining several readers' annotations of one source. What they disagree on is not ground truth until settled."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from endolens.workspace.annotations import CONSENSUS, Items, get_revision, load_items
from endolens.workspace.frame_ranges import clip_ranges, merge_ranges, subtract_range
from endolens.workspace.regions import format_region
from endolens.workspace.review import MARK_NAMES, Review, ReviewedFrame, ReviewedTrack
from endolens.workspace.store import SourceRecord, Workspace

MIN_AGREEING_DICE = 0.8
MAX_MARK_DIFFERENCE_S = 2.0


@dataclass(frozen=True)
class Difference:
    """An item on which the readers of a source disagree."""

    kind: str
    key: str
    frame: int
    descriptions: dict[str, str]
    """By reader, their answer as text."""
    values: dict[str, Any]
    """By reader, the value that adopts their answer."""
    is_settled: bool


def load_review(
    workspace: Workspace, source: SourceRecord, view: str = CONSENSUS, threshold: float | None = None
) -> Review:
    """Return `source` as the reader `view` has annotated it or, by default, as all readers agree.

    `threshold` redraws the outlines of the tracks that are not confirmed.
    """
    with workspace.transaction(is_read_only=True):
        revision = get_revision(workspace, source.id)
        items = load_items(workspace, source.id, None if view == CONSENSUS else view)
    if view == CONSENSUS:
        return replace(Consensus(workspace, source, items).review, revision=revision, threshold=threshold)
    return Review(workspace, source, items.get(view, {}), revision, threshold)


def compute_frame_dice(first: ReviewedFrame, second: ReviewedFrame, class_count: int) -> float | None:
    """Return the Dice coefficient of two readers' masks over all classes, or None if both are empty."""
    if not (first.kept_regions or second.kept_regions):
        return None
    masks = first.make_mask(class_count), second.make_mask(class_count)
    return float(2 * np.count_nonzero(masks[0] & masks[1]) / sum(map(np.count_nonzero, masks)))


class Consensus:
    """The combined `review` of `source` and the readers' `differences`, given the `items` of every view.

    An item of the view CONSENSUS always applies. Otherwise the earliest reader's does, unless another disagrees.
    """

    def __init__(self, workspace: Workspace, source: SourceRecord, items: dict[str, Items]) -> None:
        self._settled = items.get(CONSENSUS, {})
        self.readers = {name: Review(workspace, source, each) for name, each in items.items() if name != CONSENSUS}
        self.differences: list[Difference] = []
        self._items: Items = {}
        self._aliases: dict[int | None, int] = {}
        """For a missed lesion that two readers added, the later number maps to the earlier."""
        self._template = Review(workspace, source, {})
        if len(self.readers) == 1:
            self._items = next(iter(self.readers.values())).items
        elif self.readers:
            self._combine_segments()
            self._combine_tracks()
            self._combine_outlines()
            self._combine_marks()
        unsettled = [difference for difference in self.differences if not difference.is_settled]
        self.review = replace(
            self._template,
            items=self._items | self._settled,
            disputed_tracks={int(each.key) for each in unsettled if each.kind == "track"},
            disputed_frames={int(each.key) for each in unsettled if each.kind == "outlines"},
        )

    def _add_difference(self, kind: str, key: object, frame: int, answers: dict[str, tuple[str, Any]]) -> None:
        settled = self._settled.get((kind, str(key)))
        is_settled = settled is not None and (kind != "track" or bool(settled.get("decision")))
        descriptions, values = ({name: answer[index] for name, answer in answers.items()} for index in (0, 1))
        self.differences.append(Difference(kind, str(key), frame, descriptions, values, is_settled))

    def _combine_segments(self) -> None:
        values = {name: review.items.get(("segments", ""), {}) for name, review in self.readers.items()}
        self._items["segments", ""] = next(filter(None, values.values()), {})
        groups = {
            name: {tuple(sorted(map(tuple, segments))) for segments in review.segments.values() if segments}
            for name, review in self.readers.items()
        }
        if disputed := set.union(*groups.values()) - set.intersection(*groups.values()):
            answers = {name: (f"{len(groups[name])} tracks", value) for name, value in values.items()}
            self._add_difference(
                "segments", "", self._template.predicted_tracks[min(disputed)[0][0]].best_frame, answers
            )

    def _combine_tracks(self) -> None:
        segments = self._settled.get(("segments", ""), self._items["segments", ""])
        stretches = merge_ranges(each for review in self.readers.values() for each in review.target_free)
        tracks = replace(self._template, items={("segments", ""): segments}).tracks.values()
        matches = [
            (track, {name: _find_matching_tracks(review, track) for name, review in self.readers.items()})
            for track in tracks
        ]
        for track, by_reader in [*matches, *self._match_added_tracks()]:
            answers = {name: self._get_answer(name, track, matched) for name, matched in by_reader.items()}
            votes = {name: answer for name, answer in answers.items() if answer[0]}
            notes = dict.fromkeys(each.note for matched in by_reader.values() for each in matched if each.note)
            shared = {"note": "\n".join(notes)}
            value = next(iter((votes or answers).values()))[1] | shared
            if len({description for description, _ in votes.values()}) > 1:
                choices = {name: (text, value | choice | shared) for name, (text, choice) in votes.items()}
                self._add_difference("track", track.row.track, track.row.best_frame, choices)
                value = value | {"decision": None}
                settled_decision = self._settled.get(("track", str(track.row.track)), {}).get("decision")
                for interval in track.row.intervals if settled_decision != "rejected" else ():
                    stretches = subtract_range(stretches, *interval)
            if not track.segments:
                owner = next(name for name, matched in by_reader.items() if matched and matched[0] is track)
                value = self.readers[owner].items["track", str(track.row.track)] | value
            self._items["track", str(track.row.track)] = value
        self._items["target_free", ""] = stretches

    def _match_added_tracks(self) -> list[tuple[ReviewedTrack, dict[str, list[ReviewedTrack]]]]:
        """Group the readers' added lesions: those that overlap in time are taken to be the same."""
        groups: list[tuple[ReviewedTrack, dict[str, list[ReviewedTrack]]]] = []
        for name, review in self.readers.items():
            for track in (each for each in review.tracks.values() if not each.segments and each.decision != "rejected"):
                for first, by_reader in groups:
                    is_overlapping = first.contains_frame(track.row.start_frame) or track.contains_frame(
                        first.row.start_frame
                    )
                    if is_overlapping and not by_reader[name]:
                        by_reader[name], self._aliases[track.row.track] = [track], first.row.track
                        break
                else:
                    groups.append((track, {other: [track] * (other == name) for other in self.readers}))
        return groups

    def _get_answer(
        self, reader: str, track: ReviewedTrack, matched: list[ReviewedTrack]
    ) -> tuple[str, dict[str, Any]]:
        """Return a reader's decision on `track` as text, which is empty if undecided, and as an item."""
        review, class_names = self.readers[reader], self._template.workspace.class_names
        if not matched:
            return "not added", {"decision": "rejected"}
        decisions = {(each.decision, each.row.class_index * (each.decision == "confirmed")) for each in matched}
        if len(decisions) > 1:
            return "decided in parts", {"decision": None}
        first = matched[0]
        parts: list[str] = [first.decision or ""]
        if first.decision == "confirmed" and len(class_names) > 1:
            parts.append(f"as {class_names[first.row.class_index]}")
        if first.decision != "rejected" and any(clip_ranges(review.target_free, *each) for each in track.row.intervals):
            parts.append("partly free of the target")
        value = {"decision": first.decision, "class_index": first.row.class_index, "threshold": first.threshold}
        return ", ".join(filter(None, parts)), value

    def _combine_outlines(self) -> None:
        class_count = len(self._template.workspace.class_names)
        for index in sorted({frame for review in self.readers.values() for frame in review.outlines}):
            frames = {name: each for name in self.readers if (each := self.readers[name].get_frame(index)).is_reviewed}
            values = {
                name: [
                    format_region(replace(region, track=self._aliases.get(region.track, region.track)))
                    for region in frame.kept_regions
                ]
                for name, frame in frames.items()
            }
            self._items["outlines", str(index)] = next(values[name] for name in frames if frames[name].is_outlined)
            scores = (compute_frame_dice(*pair, class_count) for pair in combinations(frames.values(), 2))
            if any(dice is not None and dice < MIN_AGREEING_DICE for dice in scores):
                answers = {name: (_describe_regions(frames[name]), value) for name, value in values.items()}
                self._add_difference("outlines", index, index, answers)

    def _combine_marks(self) -> None:
        for mark in MARK_NAMES:
            times_s = {name: time_s for name, each in self.readers.items() if (time_s := each.marks[mark]) is not None}
            if times_s and max(times_s.values()) - min(times_s.values()) > MAX_MARK_DIFFERENCE_S:
                answers = {name: (f"{time_s:.1f} s", {"time_s": time_s}) for name, time_s in times_s.items()}
                self._add_difference(
                    "mark", mark, self._template.predictions.find_frame(min(times_s.values())), answers
                )
            elif times_s:
                self._items["mark", mark] = {"time_s": next(iter(times_s.values()))}


def _find_matching_tracks(review: Review, track: ReviewedTrack) -> list[ReviewedTrack]:
    return [owner for segment in track.segments for owner in review.find_owners(*segment)]


def _describe_regions(frame: ReviewedFrame) -> str:
    regions = frame.kept_regions
    return ", ".join(f"{each.class_name} of {each.area:,} pixels" for each in regions) or "free of the target"
