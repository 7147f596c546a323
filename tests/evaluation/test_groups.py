import csv

import numpy as np
import pytest

from endolens.core.errors import UsageError
from endolens.datasets.groups import is_video_directory
from endolens.evaluation import evaluate
from endolens.evaluation.statistics import compute_estimates
from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation


@pytest.fixture
def write_videos(write_dataset, make_square):
    """Four videos of five equal frames, so that only four frames carry information."""

    def write_frames(name_format, sizes=(30, 24, 18, 4), predictions="maps"):
        frames = {
            name_format.format(video, index): (make_square(30), make_square(size))
            for video, size in enumerate(sizes)
            for index in range(5)
        }
        return write_dataset(frames, predictions=predictions)

    return write_frames


@pytest.mark.parametrize(
    ("name_format", "group"),
    [
        ("p{}_{}", r"^p(\d+)"),
        ("a{}/{}", "folder"),
        ("seq{}/{}", None),
        ("C1seq{}/{}", None),
        ("Patient_{}/v{}/0", None),
    ],
)
def test_groups_widen_intervals_and_keep_values(write_videos, name_format, group):
    dataset, predictions = write_videos(name_format)
    grouped, by_frame = (evaluate(dataset, predictions=predictions, group=each).summary for each in (group, ".*"))
    assert (grouped["groups"], by_frame["groups"]) == (4, None)
    for key in ("dice", "hd95", "polyp_sensitivity"):
        assert grouped[key] == by_frame[key]
        assert np.ptp(grouped["intervals"][key]) > 1.8 * np.ptp(by_frame["intervals"][key])
    assert 0 < grouped["intervals"]["dice"][0] < grouped["dice"] < grouped["intervals"]["dice"][1] < 1


def test_other_subdirectories_are_not_groups_and_a_partial_match_is_refused(write_videos):
    dataset, predictions = write_videos("centre{}/{}")
    assert evaluate(dataset, predictions=predictions).summary["groups"] is None
    assert evaluate(dataset, predictions=predictions, group="centre").summary["intervals"]["dice"] is None
    with pytest.raises(UsageError, match="15 frames do not match"):
        evaluate(dataset, predictions=predictions, group="centre0")


def test_compare_takes_groups_from_either_evaluation(write_videos, tmp_path):
    for name, sizes, group in (("a", (30, 24, 18, 4), None), ("b", (30, 30, 20, 30), r"p\d")):
        dataset, predictions = write_videos("p{}_{}", sizes, f"maps-{name}")
        run_evaluation(EvaluationJob([dataset], tmp_path / name, predictions=predictions, group=group))
    with (tmp_path / "b/per_image.csv").open() as file:
        assert {row["group"] for row in csv.DictReader(file)} == {"p0", "p1", "p2", "p3"}
    compared = run_comparison([tmp_path / "a", tmp_path / "b"], tmp_path / "out")["datasets"]["set"]
    difference = compared["differences"]["b"]
    assert compared["scores"]["a"]["groups"] == 4
    assert difference["polyp_sensitivity"] == 0.25
    assert difference["intervals"]["dice"][0] < 0 < difference["dice"]  # over frames, it would be significant
    assert all(text in (tmp_path / "out/table.md").read_text() for text in ("ΔSensitivity", "+25.0%", "groups"))


@pytest.mark.parametrize("group_count", [5, 20])
def test_group_intervals_cover_the_true_values(group_count):
    """Groups differ in size, and in their mean Dice and sensitivity, which are beta-distributed around 0.75."""
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        groups = np.repeat(np.arange(group_count), np.ceil(generator.lognormal(2.5, 0.8, group_count)).astype(int))
        methods, ones = [], np.ones(len(groups))
        for _ in range(2):
            means = generator.beta(4.5, 1.5, group_count)[groups]
            dice, found = generator.beta(5 * means, 5 * (1 - means)), generator.binomial(1, means)
            methods.append({"dice": (dice, ones), "polyp_sensitivity": (found, ones)})
        estimates = compute_estimates(methods[0], groups=groups), compute_estimates(*methods, groups=groups)
        intervals = np.array([list(estimate["intervals"].values()) for estimate in estimates])
        covered.append((intervals[..., 0] < [[0.75], [0]]) & (intervals[..., 1] > [[0.75], [0]]))
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.04)


def test_perfect_sensitivity_counts_each_group_as_one_trial():
    ones = np.ones(100)
    interval = compute_estimates({"polyp_sensitivity": (ones, ones)}, groups=np.arange(100) // 25)["intervals"]
    assert interval["polyp_sensitivity"] == pytest.approx([0.51, 1], abs=0.001)


def test_only_video_names_imply_consecutive_frames():
    assert all(map(is_video_directory, ["seq12", "data/C1seq3", "patient1/Video_2/images"]))
    assert not any(map(is_video_directory, ["patient1", "data/case_2", "covid19", "videos"]))
