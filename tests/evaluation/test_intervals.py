import numpy as np
import pytest
from scipy.stats import binomtest

from endolens.evaluation import evaluate
from endolens.evaluation.statistics import compute_estimates, compute_wilson_interval


@pytest.mark.parametrize(("success_count", "trial_count"), [(60, 60), (0, 60), (1, 1), (17, 40)])
def test_wilson_interval_agrees_with_scipy(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(tuple(expected))


def test_extreme_proportions_have_nonzero_interval(write_dataset, make_square):
    frames = {f"{size}-{index}": (make_square(size),) * 2 for size in (0, 20) for index in range(6)}
    dataset, predictions = write_dataset(frames)
    summary = evaluate(dataset, predictions=predictions).summary
    assert summary["intervals"]["polyp_sensitivity"] == pytest.approx([0.6097, 1], abs=1e-4)
    assert summary["intervals"]["false_alarm_rate"] == pytest.approx([0, 0.3903], abs=1e-4)
    assert summary["by_size"]["medium"]["intervals"]["polyp_sensitivity"] == summary["intervals"]["polyp_sensitivity"]


def estimate_difference(outcomes):
    methods = [{"false_alarm_rate": (method.astype(float), np.ones(len(method)))} for method in outcomes.T]
    estimates = compute_estimates(*methods)
    return estimates["false_alarm_rate"], estimates["intervals"]["false_alarm_rate"]


def test_difference_of_extreme_proportions_has_nonzero_interval():
    assert estimate_difference(np.ones((60, 2))) == (0, pytest.approx((-0.0602, 0.0602), abs=1e-4))


def test_paired_interval_covers_the_true_difference(monkeypatch):
    monkeypatch.setattr("endolens.evaluation.statistics.RESAMPLE_COUNT", 2)
    pairs, probabilities = np.array([[1, 1], [1, 0], [0, 1], [0, 0]]), [0.75, 0.12, 0.03, 0.1]
    draws = np.random.default_rng(0).choice(4, (400, 60), p=probabilities)
    intervals = np.array([estimate_difference(pairs[draw])[1] for draw in draws])
    assert 0.93 < np.mean((intervals[:, 0] < 0.09) & (intervals[:, 1] > 0.09)) < 0.99
