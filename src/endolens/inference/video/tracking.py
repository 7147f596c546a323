"""Linking findings across frames by motion, size and appearance, with a causal persistence rule."""

import dataclasses
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import cv2
import numpy as np

from endolens.core.arrays import Box
from endolens.core.errors import UsageError
from endolens.inference.video.appearance import MAX_AREA_RATIO, Appearance, compare_appearances, describe_findings
from endolens.inference.video.verification import TrackVerification, Verifier
from endolens.media.motion import Motion
from endolens.results.findings import Finding
from endolens.results.result import Result

PERSISTENCE_S = 0.1
MAX_GAP_S = 1.0
MIN_SPAN_FRAMES = 3
DRIFT_PER_S, MAX_DRIFT = 1.5, 0.3
"""How far a finding may be from its predicted position, per second and in total, as a fraction of the field's size."""
FRAGMENT_AREA_RATIO, FRAGMENT_DISTANCE = 20, 0.04
"""A finding starts no track while it is this much smaller than another, and within this fraction of the field of it."""
CONTINUOUS_SIMILARITY = 0.65
"""Between adjacent frames, appearance must make up what `Motion.similarity` lacks of this: some cuts reach 0.45."""
MIN_GAP_SIMILARITY, MIN_RETURN_SIMILARITY = 0.35, 0.45
"""The least `compare_appearances` near the predicted position after a dropout or a cut, and anywhere on a return."""
MAX_RETURN_S, MAX_LOST_TRACKS = 60.0, 8
MAX_VIEWS = 4
NEIGHBOR_COUNT = 4
"""Each finding is compared with this many nearest tracks, so that the cost is not quadratic."""
_FLANN_EXACT_KD_TREE = 4


@dataclasses.dataclass(eq=False)
class Track:
    """The state of one tracked region. `number` is None until the track is confirmed."""

    class_index: int
    start_frame: int
    start_s: float
    box: Box
    """The last finding's box, moved along with the tissue since then."""
    area: int
    appearance: Appearance
    """That of the last finding."""
    last_frame: int
    last_seen_s: float
    views: list[Appearance] = dataclasses.field(default_factory=list)
    """Up to MAX_VIEWS earlier appearances, `view_stride` findings apart."""
    view_stride: int = 2
    hit_count: int = 0
    miss_count: int = 0
    is_located: bool = True
    """Whether `box` is reliable: the video has been continuous since the last finding, for at most `max_gap_s`."""
    is_persistent: bool = False
    verification: TrackVerification | None = None
    """None if the track needs no check, or has passed one."""
    number: int | None = None

    def apply_motion(self, motion: Motion | None) -> None:
        """Move `box` into the next frame."""
        self.is_located &= motion is not None and motion.similarity >= CONTINUOUS_SIMILARITY
        if motion and not motion.is_cut:
            self.box = motion.move_box(self.box)

    def add_finding(self, finding: Finding, appearance: Appearance, frame: int, time_s: float) -> None:
        """Continue the track with `finding`."""
        self.box, self.area, self.appearance = finding.box, finding.area, appearance
        self.last_frame, self.last_seen_s, self.is_located = frame, time_s, True
        if finding.is_carried and self.hit_count and not self.is_persistent:  # smoothing must not confirm a track
            self.miss_count += 1
            return
        self.hit_count += 1
        if self.hit_count % self.view_stride == 0:
            self.views.append(appearance)
            if len(self.views) > MAX_VIEWS:
                self.views, self.view_stride = self.views[1::2], 2 * self.view_stride

    def get_state(self) -> dict[str, Any]:
        """Return the fields as built-in types and arrays."""
        return vars(self) | {
            "views": [*self.views],
            "verification": self.verification and self.verification.get_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `get_state`."""
        track = cls(**state)
        track.box, track.appearance = Box(*state["box"]), Appearance(*state["appearance"])
        track.views = [Appearance(*view) for view in state["views"]]
        track.verification = state["verification"] and TrackVerification.from_state(state["verification"])
        return track


class Tracker:
    """Assigns track numbers to persistent findings. It never moves or smooths an outline.

    All findings of a track have the same class. Track numbers are unique across classes. A lesion that returns to the
    view continues its track, if that is among the last MAX_LOST_TRACKS and was seen within MAX_RETURN_S.

    Args:
        persistence_s: A track is confirmed once it spans this duration and three frames, if it was detected in most
            of the frames analysed since its start.
        max_gap_s: The longest dropout over which a track's position is predicted.
        verifier: If given, a track is confirmed only once this accepts one of its best frames.
    """

    def __init__(
        self, persistence_s: float = PERSISTENCE_S, max_gap_s: float = MAX_GAP_S, verifier: Verifier | None = None
    ) -> None:
        if not (persistence_s >= 0 and max_gap_s >= 0):
            raise UsageError(f"persistence_s and max_gap_s must be >= 0, got {persistence_s} and {max_gap_s}.")
        self.persistence_s, self.max_gap_s, self.verifier = persistence_s, max_gap_s, verifier
        self._active_tracks, self._lost_tracks = list[Track](), list[Track]()
        self._confirmed_count = 0
        self._previous_s = -math.inf

    @property
    def tracks(self) -> list[Track]:
        """The tracks that can still continue."""
        return self._active_tracks + self._lost_tracks

    def update(self, result: Result) -> list[Finding]:
        """Add a video's next frame, and return its findings in the same order, with `track` set on the confirmed ones.

        The findings of a track that the verifier has rejected are left out.
        """
        frame, time_s = result.frame, result.time_s
        assert frame is not None and time_s is not None
        if time_s < self._previous_s:
            raise UsageError(f"Frame {frame} has time_s={time_s}, before the previous frame's {self._previous_s}.")
        self._expire_tracks(time_s)
        for track in self._active_tracks:
            track.apply_motion(result.motion)
        appearances = describe_findings(result.findings, result.network_input, result.field)
        matches = self._match_findings(result, appearances, time_s)
        for unmatched_track in set(self._active_tracks) - set(matches.values()):
            unmatched_track.miss_count += 1
        for index, (finding, appearance) in enumerate(zip(result.findings, appearances, strict=True)):
            if index not in matches:
                matches[index] = self._start_track(finding, appearance, frame, time_s)
            matches[index].add_finding(finding, appearance, frame, time_s)
        self._previous_s = time_s
        return list(self._label_findings(result, matches))

    def get_state(self) -> dict[str, Any]:
        """Return what `set_state` needs to continue a video, as built-in types and arrays."""
        active, lost = ([each.get_state() for each in tracks] for tracks in (self._active_tracks, self._lost_tracks))
        return {"active": active, "lost": lost, "count": self._confirmed_count, "previous_s": self._previous_s}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`, from a tracker with the same arguments."""
        self._active_tracks, self._lost_tracks = (list(map(Track.from_state, state[key])) for key in ("active", "lost"))
        self._confirmed_count, self._previous_s = state["count"], state["previous_s"]

    def _expire_tracks(self, time_s: float) -> None:
        active_tracks = []
        for track in self._active_tracks:
            is_recent = time_s - track.last_seen_s <= self.max_gap_s
            is_plausible = track.is_persistent or track.miss_count <= track.hit_count
            if track.last_seen_s == self._previous_s or (is_recent and is_plausible):  # at any frame stride
                active_tracks.append(track)
            elif track.number is not None:
                track.is_located = False
                self._lost_tracks.append(track)
        self._active_tracks = active_tracks
        lost_tracks = self._lost_tracks[-MAX_LOST_TRACKS:]
        self._lost_tracks = [track for track in lost_tracks if time_s - track.last_seen_s <= MAX_RETURN_S]

    def _match_findings(self, result: Result, appearances: Sequence[Appearance], time_s: float) -> dict[int, Track]:
        """Return each matched finding's track by index. Greedy: confirmed first, then last seen, then by cost."""
        candidates = [
            (track.number is None, -track.last_seen_s, cost, index, track)
            for index, track in _find_nearest_tracks(result.findings, self._active_tracks, result.field)
            if (cost := _compute_match_cost(track, result.findings[index], result.field, time_s)) < math.inf
        ]
        matches, matched_tracks = dict[int, Track](), set[Track]()
        for *_, index, track in sorted(candidates, key=lambda candidate: candidate[:-1]):
            if index in matches or track in matched_tracks:
                continue
            required = MIN_GAP_SIMILARITY if track.is_persistent else 0
            if result.motion and track.last_seen_s == self._previous_s:
                required = min(required, CONTINUOUS_SIMILARITY - result.motion.similarity)
            if required <= 0 or _recall_track(track, appearances[index]) >= required:
                matches[index] = track
                matched_tracks.add(track)
        return matches

    def _start_track(self, finding: Finding, appearance: Appearance, frame: int, time_s: float) -> Track:
        track = Track(finding.class_index, frame, time_s, finding.box, finding.area, appearance, frame, time_s)
        if self.verifier and finding.class_name in self.verifier.class_names:
            track.verification = TrackVerification()
        self._active_tracks.append(track)
        return track

    def _label_findings(self, result: Result, matches: dict[int, Track]) -> Iterator[Finding]:
        """Confirm the tracks that qualify in this frame, and yield the findings that are not rejected."""
        unseen_tracks = [each for each in self.tracks if each.number and not each.is_located]
        unseen_tracks = sorted(unseen_tracks, key=lambda track: track.last_seen_s)[-MAX_LOST_TRACKS:]
        largest_findings = heapq.nlargest(NEIGHBOR_COUNT, result.findings, key=lambda finding: finding.area)
        needs_verifier = any(track.verification for track in matches.values())
        verifier_input = self.verifier.create_input(result) if self.verifier and needs_verifier else None
        for index, finding in enumerate(result.findings):
            track = matches[index]
            if not track.is_persistent and self._can_confirm_track(track, finding, largest_findings, result.field):
                track.is_persistent = True
                track = self._join_earlier_track(track, unseen_tracks)
            if self.verifier and verifier_input and track.verification:
                track.verification.add_frame(result, finding, verifier_input)
                if track.is_persistent and track.verification.check_best_frame(self.verifier, track.last_seen_s):
                    track.verification = None
            if track.is_persistent and track.number is None:
                if track.verification:
                    continue
                track.number = self._confirmed_count = self._confirmed_count + 1
            yield dataclasses.replace(finding, track=track.number)

    def _can_confirm_track(self, track: Track, finding: Finding, largest: Sequence[Finding], field: Box) -> bool:
        if not self.persistence_s:
            return True
        has_duration = track.last_seen_s - track.start_s >= self.persistence_s - 1e-6
        has_frames = track.last_frame - track.start_frame + 1 >= MIN_SPAN_FRAMES
        has_hits = track.hit_count > track.miss_count + 1
        return (
            has_duration and has_frames and has_hits and not any(_is_fragment(finding, each, field) for each in largest)
        )

    def _join_earlier_track(self, track: Track, unseen_tracks: list[Track]) -> Track:
        """Merge `track` into the one of `unseen_tracks` that it matches, and return that. Otherwise return `track`."""
        scores = {
            earlier: _recall_track(earlier, track.appearance)
            for earlier in unseen_tracks
            # Two findings that were visible at the same time are two lesions.
            if earlier.class_index == track.class_index and earlier.last_frame < track.start_frame
        }
        if max(scores.values(), default=0) < MIN_RETURN_SIMILARITY:
            return track
        earlier = max(scores, key=scores.__getitem__)
        earlier.box, earlier.area, earlier.appearance = track.box, track.area, track.appearance
        earlier.last_frame, earlier.last_seen_s, earlier.is_located = track.last_frame, track.last_seen_s, True
        earlier.hit_count += track.hit_count
        unseen_tracks.remove(earlier)
        self._active_tracks.remove(track)
        if earlier in self._lost_tracks:
            self._lost_tracks.remove(earlier)
            self._active_tracks.append(earlier)
        return earlier


def _is_fragment(finding: Finding, other: Finding, field: Box) -> bool:
    """Return whether `finding` is a small region just off the outline of `other`, and so not a lesion of its own."""
    if finding.class_index != other.class_index or finding.area * FRAGMENT_AREA_RATIO > other.area:
        return False
    margin = round(FRAGMENT_DISTANCE * math.sqrt(field.area))
    corners = np.reshape(finding.box, (2, 2)) - other.box[:2] + [[-margin], [margin]]
    return bool(other.region[Box(*corners.clip(0).ravel()).slices].any())


def _recall_track(track: Track, appearance: Appearance) -> float:
    """Return the highest similarity between `appearance` and the track's stored ones."""
    return max(compare_appearances(view, appearance) for view in (track.appearance, *track.views))


def _find_nearest_tracks(findings: Sequence[Finding], tracks: Sequence[Track], field: Box) -> list[tuple[int, Track]]:
    """Return (finding index, track) for each finding's NEIGHBOR_COUNT nearest tracks in class, position and size."""
    if not (findings and tracks):
        return []

    def create_points(items: Sequence[Finding | Track]) -> np.ndarray:
        boxes = np.array([each.box for each in items])
        centers = (boxes[:, :2] + boxes[:, 2:]) / (2 * math.sqrt(field.area))
        attributes = [(10 * each.class_index, 0.05 * math.log(each.area)) for each in items]
        return np.column_stack([centers, attributes]).astype(np.float32)

    tree = cv2.flann.Index(create_points(tracks), {"algorithm": _FLANN_EXACT_KD_TREE})
    neighbors, _ = tree.knnSearch(create_points(findings), min(NEIGHBOR_COUNT, len(tracks)), params={})
    return [(index, tracks[track_index]) for index, row in enumerate(neighbors) for track_index in row]


def _compute_match_cost(track: Track, finding: Finding, field: Box, time_s: float) -> float:
    """Return the distance plus the size difference, each over its maximum. Infinite if either exceeds it."""
    box, predicted = finding.box, track.box
    offset = box.x0 + box.x1 - predicted.x0 - predicted.x1, box.y0 + box.y1 - predicted.y0 - predicted.y1
    drift = min(DRIFT_PER_S * (time_s - track.last_seen_s), MAX_DRIFT) * math.sqrt(field.area)
    distance = math.hypot(*offset) / 2 / (0.6 * math.sqrt(max(box.area, predicted.area)) + drift)
    size_difference = abs(math.log(finding.area / track.area, MAX_AREA_RATIO))
    is_allowed = track.class_index == finding.class_index and max(distance, size_difference) < 1
    return distance + size_difference if is_allowed else math.inf
