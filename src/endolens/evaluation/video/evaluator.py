"""Scoring a video: per-lesion sensitivity, detection delay and false-alarm events, with Dice and flicker."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError
from endolens.core.progress import track_progress
from endolens.evaluation.statistics import compute_wilson_interval
from endolens.evaluation.video.episodes import Episode, EpisodeLinker
from endolens.evaluation.video.ground_truth import FrameGroundTruth, VideoGroundTruth
from endolens.evaluation.video.outlines import OutlineScores
from endolens.metrics.detection import MIN_DETECTION_IOU
from endolens.metrics.maps import find_bounding_box
from endolens.results.findings import Finding
from endolens.results.result import Result


class _FindingScores:
    """The running scores of one set of a video's findings: all of them, or those of confirmed tracks."""

    def __init__(self) -> None:
        self.delays_s: dict[int, float] = {}
        """By the index of each target that was found."""
        self.detection_count = self.low_iou_count = 0
        self.false_alarms, self.outlines = EpisodeLinker(), OutlineScores()

    def add_detections(
        self, time_s: float, findings: Sequence[Box], boxes: Sequence[Box], delays_s: Sequence[tuple[int, float]]
    ) -> None:
        """`delays_s` has, for each of `boxes` in order, its target's index and time in view."""
        for (target_index, delay_s), box in zip(delays_s, boxes, strict=True):
            if any(_is_detected(finding, box) for finding in findings):
                self.delays_s.setdefault(target_index, delay_s)
                self.detection_count += 1
        unmatched = [finding for finding in findings if not any(_is_detected(finding, box) for box in boxes)]
        disjoint = [finding for finding in unmatched if not any(map(finding.compute_intersection_area, boxes))]
        self.low_iou_count += len(unmatched) - len(disjoint)
        self.false_alarms.link_boxes(time_s, disjoint)


class VideoScorer:
    """Accumulates the scores of one class in one video."""

    def __init__(self, class_index: int = 0) -> None:
        self._class_index, self._start_s, self._time_s = class_index, 0.0, 0.0
        self.frame_count, self.targets = 0, EpisodeLinker()
        self.scores = {"with_persistence": _FindingScores(), "without_persistence": _FindingScores()}

    @property
    def duration_s(self) -> float:
        """The last frame lasts as long as the others."""
        return self._time_s * self.frame_count / max(self.frame_count - 1, 1)

    def add_frame(self, result: Result, truth: FrameGroundTruth) -> None:
        """Add the next frame's result and its ground truth, which has the same size."""
        assert result.time_s is not None
        self._start_s = self._start_s if self.frame_count else result.time_s
        self._time_s, self.frame_count = result.time_s - self._start_s, self.frame_count + 1
        indices = self.targets.link_boxes(self._time_s, truth.boxes, truth.ids)
        delays_s = [(index, self._time_s - self.targets.episodes[index].start_s) for index in indices]
        for scores, all_findings in zip(self.scores.values(), (result.alarms, result.findings), strict=True):
            findings = [finding for finding in all_findings if finding.class_index == self._class_index]
            scores.add_detections(self._time_s, _list_scored_boxes(findings, truth.ignored), truth.boxes, delays_s)
            scores.outlines.add_frame(findings, result.motion, truth)

    def compute_entry(self) -> dict[str, Any]:
        """Return `pool_scores` of this video alone, with the times of each target and each false alarm."""
        entry: dict[str, Any] = pool_scores([self]) | {"polyp_spans": _list_spans(self.targets.episodes)}
        for rule, scores in self.scores.items():
            entry[rule]["detection_delays_s"] = [scores.delays_s.get(index) for index in range(entry["polyps"])]
            entry[rule]["false_alarm_spans"] = _list_spans(scores.false_alarms.episodes)
        return entry


def pool_scores(scorers: Sequence[VideoScorer]) -> dict[str, Any]:
    """Return the scores over all frames and targets of one or more videos, as in summary.json."""
    targets = [target for scorer in scorers for target in scorer.targets.episodes]
    duration_s = sum(scorer.duration_s for scorer in scorers)
    totals = {"frames": sum(scorer.frame_count for scorer in scorers), "duration_s": duration_s, "polyps": len(targets)}
    return totals | {
        rule: _compute_metrics([scorer.scores[rule] for scorer in scorers], targets, duration_s)
        for rule in scorers[0].scores
    }


def _compute_metrics(videos: Sequence[_FindingScores], targets: Sequence[Episode], duration_s: float) -> dict[str, Any]:
    delays_s = [delay_s for video in videos for delay_s in video.delays_s.values()]
    dice_scores = [score for video in videos for score in video.outlines.dice_scores]
    changes = [change for video in videos for change in video.outlines.changes]
    false_alarm_count = sum(len(video.false_alarms.episodes) for video in videos)
    counts = {
        "polyp_sensitivity": (len(delays_s), len(targets)),
        "frame_sensitivity": (sum(each.detection_count for each in videos), sum(each.frame_count for each in targets)),
    }
    return {name: found / total if total else None for name, (found, total) in counts.items()} | {
        "intervals": {name: compute_wilson_interval(*pair) if pair[1] else None for name, pair in counts.items()},
        "polyps_found": len(delays_s),
        "time_to_first_detection_s": median(delays_s) if delays_s else None,
        "dice": fmean(dice_scores) if dice_scores else None,
        "flicker": fmean(changes) if changes else None,
        "loose_findings": sum(video.low_iou_count for video in videos),
        "false_alarms": false_alarm_count,
        "false_alarms_per_minute": 60 * false_alarm_count / duration_s if duration_s else None,
    }


def _is_detected(finding: Box, target: Box) -> bool:
    intersection = finding.compute_intersection_area(target)
    return intersection >= MIN_DETECTION_IOU * (finding.area + target.area - intersection)


def _list_scored_boxes(findings: Iterable[Finding], ignored: Mask | None) -> list[Box]:
    """The boxes of `findings`, without the pixels of `ignored`. A finding wholly on them is dropped."""
    if ignored is None:
        return [finding.box for finding in findings]
    parts = ((finding.box, find_bounding_box(finding.region & ~ignored[finding.box.slices])) for finding in findings)
    return [Box.from_rect(box.x0 + part.x0, box.y0 + part.y0, *part.size) for box, part in parts if part.area]


def _list_spans(episodes: Iterable[Episode]) -> list[dict[str, float]]:
    return [{"start_s": span.start_s, "end_s": span.end_s, "frames": span.frame_count} for span in episodes]


def score_video(results: Iterable[Result], truth: VideoGroundTruth, class_index: int = 0) -> VideoScorer:
    """Return the scores of a video.

    Args:
        results: From `predictor.stream`, one for each frame of `truth`.
        truth: The boxes or masks of one class.
        class_index: That class's index in the model.
    """
    scorer = VideoScorer(class_index)
    with track_progress(truth.path.name, truth.frame_count) as advance:
        for index, result in enumerate(results):
            if index >= truth.frame_count:
                raise FileError(truth.path, f"it covers {truth.frame_count} frames but the video has more")
            frame_truth = truth.read_frame(index)
            if frame_truth.size != (video_size := (result.buffer.width, result.buffer.height)):
                sizes = "{}x{} here but {}x{} in the video".format(*frame_truth.size, *video_size)
                raise FileError(truth.path, f"frame {index} is {sizes}")
            scorer.add_frame(result, frame_truth)
            advance(1)
    if scorer.frame_count != truth.frame_count:
        raise FileError(truth.path, f"it covers {truth.frame_count} frames but the video has {scorer.frame_count}")
    return scorer
