"""95% confidence intervals.

For independent frames: Wilson's for proportions, and the percentile bootstrap for other metrics. For grouped frames:
the leave-one-group-out jackknife. Every metric is a ratio of two sums over frames, so one resampling serves all.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLE_COUNT = 2000
SEED = 0
BOOTSTRAP_SETTINGS = {"resamples": RESAMPLE_COUNT, "seed": SEED}
PROPORTIONS = ("polyp_sensitivity", "polyp_sensitivity_without_specks", "false_alarm_rate", "finding_precision")
"""The metrics that count successes among trials. At 0% and 100% their bootstrap interval would have no width."""
_UNBOUNDED = ("hd", "hd95", "row_hd", "psnr", "input_psnr", "false_findings_per_frame")
"""The metrics that are not limited to 0..1."""
_Z = NormalDist().inv_cdf(0.975)
_MAX_WEIGHT_COUNT = 1 << 18
"""The number of resampling weights in memory at once."""

Column = NDArray[np.float64]
Fractions = Mapping[str, tuple[Column, Column]]
"""For each metric, each frame's contribution to its numerator and denominator: (frames,) or (classes, frames)."""


def compute_estimates(
    fractions: Fractions, baseline: Fractions | None = None, groups: Sequence[str] | None = None
) -> dict[str, Any]:
    """Estimate each metric or, given a `baseline` on the same frames, its paired difference from that.

    With several classes, the estimate is the mean over the classes that define the metric. `groups` has each frame's
    video or patient. Without it, frames are taken as independent.

    Returns:
        Each value under its name, and each [low, high] under `intervals`. A value that no frame defines is None, and
        so is an interval that would resample fewer than two frames or groups.
    """
    methods = [fractions] if baseline is None else [fractions, baseline]
    # The axes are metric, method, term (numerator or denominator), class and unit (frame or group).
    terms = np.array([[np.atleast_2d(*method[name]) for method in methods] for name in fractions])
    totals = terms.sum(axis=-1, keepdims=True)
    if groups is None:
        units, resampled = terms, _draw_bootstrap_sums(terms)
    else:
        units = _sum_groups(terms, groups)
        resampled = totals - units
    sums = np.concatenate([totals, resampled], axis=-1)
    ratios = sums[:, :, 0] / np.where(sums[:, :, 1] > 0, sums[:, :, 1], np.nan)
    class_samples = ratios[:, 0] if baseline is None else ratios[:, 0] - ratios[:, 1]
    means = np.ma.masked_invalid(class_samples).mean(axis=1).filled(np.nan)
    values, intervals = dict.fromkeys(fractions), dict.fromkeys(fractions)
    for index, name in enumerate(fractions):
        unit_count = int(units[index, :, 1].any(axis=1).sum(axis=1).min())
        if np.isnan(means[index, 0]):
            continue
        values[name] = float(means[index, 0])
        if groups is not None:
            if unit_count > 1:
                intervals[name] = _compute_group_interval(name, class_samples[index], terms[index], unit_count)
        elif _is_proportion(name, terms[index]):
            intervals[name] = _compute_proportion_interval(terms[index])
        elif unit_count > 1:
            intervals[name] = np.nanpercentile(means[index, 1:], (2.5, 97.5)).tolist()
    return values | {"intervals": intervals}


def _is_proportion(name: str, terms: NDArray[np.float64]) -> bool:
    """Two methods have their own findings, so the trials of `finding_precision` cannot be paired."""
    return name in PROPORTIONS and not (name == "finding_precision" and len(terms) > 1)


def _draw_bootstrap_sums(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sums over RESAMPLE_COUNT resamples of the last axis."""
    size, generator, sums = terms.shape[-1], np.random.default_rng(SEED), []
    step = max(_MAX_WEIGHT_COUNT // size, 1)
    for start in range(0, RESAMPLE_COUNT, step):
        count = min(step, RESAMPLE_COUNT - start)
        indices = generator.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
        weights = np.bincount(indices.ravel(), minlength=indices.size).reshape(count, size)
        sums.append(terms.reshape(-1, size) @ weights.T.astype(np.float64))
    return np.hstack(sums).reshape(*terms.shape[:-1], -1)


def _sum_groups(terms: NDArray[np.float64], groups: Sequence[str]) -> NDArray[np.float64]:
    indices = np.unique(groups, return_inverse=True)[1]
    return np.apply_along_axis(lambda row: np.bincount(indices, row), -1, terms)


def _compute_group_interval(
    name: str, samples: NDArray[np.float64], terms: NDArray[np.float64], group_count: int
) -> list[float]:
    """The interval from the jackknife's variance and Student's t. A bootstrap of few groups is far too narrow.

    A metric in 0..1 gets Wilson's interval at its effective sample size (Korn and Graubard 1998), for its skew.

    Args:
        name: The metric.
        samples: (classes, 1 + groups): the estimate, then the estimate without each group.
        terms: (methods, 2, classes, frames).
        group_count: The number of groups that define the metric.
    """
    from scipy.special import stdtrit

    samples = samples[~np.isnan(samples[:, 0])]
    value, deviations = float(samples[:, 0].mean()), np.nan_to_num(samples[:, 1:] - samples[:, :1]).mean(axis=0)
    variance = float(np.square(deviations).sum()) * (group_count - 1) / group_count
    quantile, is_proportion = float(stdtrit(group_count - 1, 0.975)), _is_proportion(name, terms)
    low, high = value - quantile * math.sqrt(variance), value + quantile * math.sqrt(variance)
    if len(terms) > 1:
        if is_proportion:  # the jackknife has no width where two methods agree on every frame
            lowest, highest = _compute_proportion_interval(terms)
            low, high = min(low, lowest), max(high, highest)
        return [low, high] if name in _UNBOUNDED else [max(low, -1), min(high, 1)]
    if is_proportion and value in (0, 1):
        return compute_wilson_interval(value * group_count, group_count)
    if name in _UNBOUNDED or not 0 < value < 1:
        return [max(low, min(value, 0)), high]
    size = value * (1 - value) / max(variance, 1e-24)
    size = (min(size, terms[0, 1].sum()) if is_proportion else size) * (_Z / quantile) ** 2
    return compute_wilson_interval(value * size, size)


def _compute_proportion_interval(terms: NDArray[np.float64]) -> list[float]:
    """The interval of the mean over classes of a proportion or, for two methods, of its difference.

    `terms` is (methods, 2, classes, frames). The classes' intervals are combined as independent, by adding their
    squared radii (the MOVER method of Zou and Donner 2008).
    """
    successes, trial_counts, values, intervals = terms[:, 0], terms[0, 1].sum(axis=1), [], []
    for (first, *baseline), trial_count in zip(successes.swapaxes(0, 1), trial_counts, strict=True):
        if trial_count:
            values.append((first.sum() - np.sum(baseline)) / trial_count)
            if baseline:
                intervals.append(_compute_newcombe_interval(first, baseline[0], trial_count))
            else:
                intervals.append(compute_wilson_interval(first.sum(), trial_count))
    if len(intervals) == 1:
        return intervals[0]
    radii = np.linalg.norm(np.transpose(intervals) - values, axis=1) / len(values)
    return (np.mean(values) + radii * (-1, 1)).tolist()


def compute_wilson_interval(success_count: float, trial_count: float) -> list[float]:
    """Return the Wilson score interval [low, high] of a proportion. `trial_count` must be positive."""
    centre = success_count + _Z**2 / 2
    radius = _Z * math.sqrt(success_count * (1 - success_count / trial_count) + _Z**2 / 4)
    low, high = (float((centre + sign * radius) / (trial_count + _Z**2)) for sign in (-1, 1))
    return [low if success_count else 0.0, high if success_count < trial_count else 1.0]


def _compute_newcombe_interval(successes: Column, baseline: Column, trial_count: float) -> list[float]:
    """The interval of a difference between paired proportions (Newcombe 1998, method 10).

    `successes` and `baseline` are counts per frame. Within a frame, both are taken to succeed on the same trials first.
    """
    counts = np.array([successes.sum(), baseline.sum()])
    covariance = np.minimum(successes, baseline).sum() * trial_count - counts.prod()
    if covariance > 0:
        covariance = max(covariance - trial_count / 2, 0)
    marginal_product = np.prod(counts * (trial_count - counts))
    correlation = covariance / math.sqrt(marginal_product) if marginal_product else 0
    a, b = (np.abs(np.subtract(compute_wilson_interval(count, trial_count), count / trial_count)) for count in counts)
    radii = np.sqrt(a**2 - 2 * correlation * a * b[::-1] + b[::-1] ** 2)
    return ((counts[0] - counts[1]) / trial_count + radii * (-1, 1)).tolist()
