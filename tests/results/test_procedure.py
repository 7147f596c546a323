"""A procedure's times, from constructed frame records."""

import pytest

from endolens.inference.video.procedure import add_durations, fill_in_body, find_poor_intervals, summarise_procedure
from endolens.results.records import FrameRecord

OUTSIDE, BLACK, BLURRED = (False, "out-of-body", 0), (None, "darkness", 0), (True, "blur", 0.1)
COLON, CECUM = (True, None, 0.1), (True, None, 0.9)


def create_frames(*spans, rate=10):
    """Each span is a duration in seconds and an (in_body, problem, cecum_probability) tuple."""
    values = [value for duration_s, value in spans for _ in range(round(duration_s * rate))]
    records = (
        FrameRecord(index, index / rate, in_body, None, problem, None, probability)
        for index, (in_body, problem, probability) in enumerate(values)
    )
    return list(add_durations(fill_in_body(records), len(values) / rate))


@pytest.mark.parametrize("rate", [1, 25])
def test_out_of_body_time_is_apart_from_unusable_time(rate):
    spans = (2, BLACK), (3, OUTSIDE), (20, COLON), (4, BLURRED), (6, CECUM), (1, BLACK), (30, COLON), (5, OUTSIDE)
    frames = create_frames(*spans, rate=rate)
    expected = {"duration_s": 71, "in_body_s": 61, "usable_s": 56, "cecum_s": 29, "withdrawal_s": 37}
    assert summarise_procedure(frames).model_dump() == expected
    expected_intervals = [(0, 5, "out-of-body"), (25, 29, "blur"), (35, 36, "darkness"), (66, 71, "out-of-body")]
    assert find_poor_intervals(frames) == expected_intervals


@pytest.mark.parametrize(
    ("spans", "expected_s"),
    [
        pytest.param([(60, COLON)], None, id="no evidence"),
        pytest.param([(20, COLON), (1, CECUM), (20, COLON)], None, id="too short"),
        pytest.param([(10, COLON), (3, CECUM)] * 5, None, id="recurring noise"),
        pytest.param([(10, COLON), (1, CECUM), (10, COLON), (3, CECUM), (10, COLON)], 21, id="above the noise"),
        pytest.param([(10, COLON), (3, CECUM), (1, BLURRED), (9, CECUM), (10, COLON)], 10, id="dropout"),
        pytest.param([(10, COLON), (12, CECUM), (60, COLON), (40, CECUM)], 10, id="second visit"),
    ],
)
def test_cecum_needs_evidence(spans, expected_s):
    summary = summarise_procedure(create_frames(*spans))
    assert summary.cecum_s == expected_s
    assert (summary.withdrawal_s is None) == (expected_s is None)


def test_one_frame_is_no_evidence_at_any_stride():
    assert summarise_procedure(create_frames((100, COLON), (20, CECUM), (100, COLON), rate=0.05)).cecum_s is None
