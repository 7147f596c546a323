import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest

from endolens.core.arrays import Box
from endolens.inference.video import tracking
from endolens.inference.video.motion import MotionFrame, estimate_motion
from endolens.inference.video.tracking import Tracker
from endolens.media.buffers import RgbBuffer
from endolens.results.findings import Finding
from endolens.results.result import Result

SIZE = 200
FIELD = Box.from_size(SIZE, SIZE)


def make_tissue(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(SIZE, SIZE)), (0, 0), 1.2)
    return ((1 + noise[..., None]) * (160, 90, 80)).clip(30, 255).astype(np.uint8)


TISSUE, OTHER_TISSUE = make_tissue(0), make_tissue(1)


def make_finding(x=80, y=80, size=30, class_index=0):
    box = Box.from_rect(x, y, size, size)
    return Finding(box, 0.99, box.area, box.area / FIELD.area, np.ones((size, size), bool), class_index=class_index)


def make_results(frames, rate=25, every=1):
    """Return the results of (image, findings) pairs, with real motion."""
    results, previous = [], None
    for index, (image, findings) in enumerate(frames):
        current = MotionFrame.from_crop(image, FIELD)
        result = Result(findings, FIELD, ("polyp",), RgbBuffer(image), image, None)
        result.frame, result.time_s = index * every, index * every / rate
        result.motion, previous = previous and estimate_motion(previous, current), current
        results.append(result)
    return results


def format_tracks(tracker, results):
    """Return a character per frame: the first finding's track number, - if it has none, or . without findings."""
    return "".join(str(each[0].track or "-") if each else "." for each in map(tracker.update, results))


def make_frames(pattern):
    """a and b: findings at one position of two tissues. s: a smaller one. c: one beside a. . and _: no finding."""
    frames = {
        "a": (TISSUE, [make_finding()]),
        "b": (OTHER_TISSUE, [make_finding()]),
        "c": (TISSUE, [make_finding(115)]),
        "s": (TISSUE, [make_finding(90, 90, 10)]),
        ".": (TISSUE, []),
        "_": (make_tissue(2), []),
    }
    return [frames[character] for character in pattern]


def track_pattern(pattern, rate=25, every=1, **settings):
    return format_tracks(Tracker(**settings), make_results(make_frames(pattern), rate, every))


@pytest.mark.parametrize("rate", [2, 25, 60])
@pytest.mark.parametrize("pattern", ["a.....aa.....a", "a.a.a.a.a.a.a.a.a"])
def test_flicker_raises_no_alarm(rate, pattern):
    assert track_pattern(pattern, rate) == pattern.replace("a", "-")


def test_persistence_is_in_seconds():
    assert track_pattern("a" * 8, rate=25) == "---11111"
    assert track_pattern("a" * 8, rate=60) == "------11"
    assert track_pattern("aa", persistence_s=0) == "11"


def test_tracking_works_at_a_large_frame_stride():
    assert track_pattern("aaa", every=50) == "-11"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        pytest.param("aaaa..........a", "---1..........1", id="dropout"),
        pytest.param("aaaa__________bbbb", "---1..........---2", id="another polyp 0.4 s later"),
        pytest.param("aaaabbbb", "---1---2", id="another polyp after a cut"),
        pytest.param("aaaa..........cccc", "---1..........---2", id="another polyp in the same view"),
        pytest.param("aaaassaa", "---1--11", id="smaller false alarm"),
        pytest.param("aaaa" + "b" * 30 + "aaaa", "---1---" + "2" * 27 + "---1", id="return after another polyp"),
    ],
)
def test_a_track_is_one_lesion(pattern, expected):
    assert track_pattern(pattern) == expected


def test_returning_lesion_continues_its_history_at_another_position():
    shifted = np.roll(TISSUE, 50, axis=1), [make_finding(130)]
    tracker = Tracker()
    assert format_tracks(tracker, make_results(make_frames("aaaa" + "_" * 30) + [shifted] * 4))[-1] == "1"
    assert [(track.start_frame, track.last_frame, track.hit_count) for track in tracker.tracks] == [(0, 37, 8)]


def test_much_smaller_finding_at_the_same_position_is_not_a_return():
    frames = (
        [(TISSUE, [make_finding(88, 88, 24)])] * 4 + [(TISSUE, [])] * 30 + [(TISSUE, [make_finding(97, 97, 6)])] * 4
    )
    assert format_tracks(Tracker(), make_results(frames))[-1] == "2"


def test_identical_finding_elsewhere_in_a_still_view_is_another_lesion():
    image = np.tile(TISSUE[:, :100], (1, 2, 1))
    frames = [(image, [make_finding(40, 90, 20)])] * 4 + [(image, [])] * 10 + [(image, [make_finding(140, 90, 20)])] * 4
    assert format_tracks(Tracker(), make_results(frames))[-1] == "2"


def test_lesion_is_forgotten_after_the_return_timeout():
    assert track_pattern("aa" + "." * 7 + "aa", every=250) == "-1.......-2"


def test_track_follows_the_tissue_and_not_the_screen_position():
    frames = [(np.roll(TISSUE, 8 * index, axis=1), []) for index in range(12)]
    for index in range(4):
        frames[index][1].append(make_finding(20 + 8 * index))
    frames[-1][1].extend([make_finding(44), make_finding(108)])
    tracker = Tracker()
    assert [finding.track for finding in [*map(tracker.update, make_results(frames))][-1]] == [None, 1]


def test_neighboring_polyps_keep_their_numbers_in_any_order():
    pair, tracker = [make_finding(60), make_finding(95)], Tracker(persistence_s=0)
    for result in make_results([(TISSUE, pair), (TISSUE, pair[::-1])] * 2):
        tracked = tracker.update(result)
        assert [each.box for each in tracked] == [each.box for each in result.findings]
        assert {each.box.x0: each.track for each in tracked} == {60: 1, 95: 2}


def test_fragment_beside_an_outline_is_no_track_but_a_distant_small_finding_is():
    findings = [make_finding(20, 20, 60), make_finding(83, 40, 6), make_finding(120, 40, 6)]
    *_, tracked = map(Tracker().update, make_results([(TISSUE, findings)] * 4))
    assert [finding.track for finding in tracked] == [1, None, 2]


def test_track_does_not_continue_with_another_class():
    frames = [(TISSUE, [make_finding(class_index=index)]) for index in (0, 1, 1, 0)]
    assert format_tracks(Tracker(persistence_s=0), make_results(frames)) == "1221"


def test_comparisons_are_linear_in_a_frames_findings(monkeypatch):
    calls, compute_match_cost = [], tracking._compute_match_cost
    monkeypatch.setattr(tracking, "_compute_match_cost", lambda *args: calls.append(1) or compute_match_cost(*args))
    findings = [make_finding(x, y, 4) for x in range(0, SIZE, 10) for y in range(0, SIZE, 10)]
    tracker = Tracker(persistence_s=0)
    first, second = map(tracker.update, make_results([(TISSUE, findings), (TISSUE, findings[::-1])]))
    assert first == second[::-1]
    assert len(calls) <= 4 * len(findings)


def test_state_is_bounded_over_a_long_video():
    tracker = Tracker(persistence_s=0)
    format_tracks(tracker, make_results([(make_tissue(seed), [make_finding()]) for seed in range(30)], every=30))
    assert max(track.number for track in tracker.tracks) > 2 * tracking.MAX_LOST_TRACKS
    assert len(tracker.tracks) <= tracking.MAX_LOST_TRACKS + 2
    (result,) = make_results(make_frames("a"))
    format_tracks(tracker := Tracker(), [replace(result, frame=index, time_s=index / 25) for index in range(100)])
    assert len(tracker.tracks[0].views) <= tracking.MAX_VIEWS


@pytest.mark.parametrize("stop", [2, 6, 33])
def test_restored_tracker_continues_like_the_original(stop):
    results = make_results(make_frames("aaaa" + "b" * 30 + "aaaa"))
    original, restored = Tracker(), Tracker()
    format_tracks(original, results[:stop])
    restored.set_state(copy.deepcopy(original.get_state()))
    assert format_tracks(restored, results[stop:]) == format_tracks(original, results[stop:])
