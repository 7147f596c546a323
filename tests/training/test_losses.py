import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from endolens.core.arrays import Box
from endolens.results.findings import find_regions
from endolens.training.calibration import (
    DEFAULT_INDEX,
    OPERATING_POINTS,
    OperatingPoint,
    count_predicted_pixels,
    select_operating_point,
)
from endolens.training.config.recipe import LossSettings, ScheduleSettings
from endolens.training.losses import terms as losses
from endolens.training.schedule import TimeBudget, compute_lr_multiplier


def create_rectangle_mask():
    mask = torch.zeros(2, 1, 48, 64)
    mask[..., 5:25, 20:50] = 1
    return mask


def test_weighted_loss_matches_its_formula():
    mask, logits = create_rectangle_mask(), torch.randn(2, 1, 48, 64, generator=torch.Generator().manual_seed(0))
    weight, p = 1 + 5 * (F.avg_pool2d(mask, 31, 1, 15) - mask).abs(), logits.sigmoid()
    bce = -(weight * (mask * p.log() + (1 - mask) * (1 - p).log())).sum((2, 3)) / weight.sum((2, 3))
    intersection, total = (weight * p * mask).sum((2, 3)), (weight * (p + mask)).sum((2, 3))
    assert torch.isclose(
        losses.compute_weighted_loss(logits, mask), (bce + 1 - (intersection + 1) / (total - intersection + 1)).mean()
    )


@pytest.mark.parametrize(
    "compute_loss", [*losses.MASK_LOSSES.values(), losses.compute_peak_loss, losses.compute_soft_bce]
)
def test_loss_is_the_sum_of_each_class_loss(compute_loss):
    mask = torch.cat([create_rectangle_mask(), torch.zeros(2, 1, 48, 64), 1 - create_rectangle_mask()], 1)
    logits = torch.randn(mask.shape, generator=torch.Generator().manual_seed(0))
    expected = sum(compute_loss(*pair) for pair in zip(logits.split(1, 1), mask.split(1, 1), strict=True))
    torch.testing.assert_close(compute_loss(logits, mask), expected)


def test_dice_loss_matches_a_worked_example():
    assert losses.compute_dice_loss(torch.zeros(2, 1, 48, 64), create_rectangle_mask()) == pytest.approx(
        1 - 600 / (48 * 64 / 2 + 600)
    )


@pytest.mark.parametrize("name", losses.MASK_LOSSES)
def test_mask_loss_has_a_gradient_on_an_empty_frame(name):
    logits = torch.zeros(1, 1, 32, 32, requires_grad=True)
    losses.MASK_LOSSES[name](logits, torch.zeros(1, 1, 32, 32)).backward()
    assert logits.grad.sum() > 0.4


def test_edge_loss_penalises_steps_more_than_smooth_errors():
    clean = torch.zeros(1, 3, 16, 16)
    smooth = clean + 0.1
    stepped = smooth * torch.tensor([1.0, -1.0]).repeat_interleave(4).repeat(2)
    assert losses.compute_edge_loss(smooth, clean) == pytest.approx(0.1, abs=0.004)
    assert losses.compute_edge_loss(stepped, clean) == pytest.approx(0.1 + 0.2 * (3 / 15) ** 0.5, abs=0.001)


def test_peak_loss_penalises_false_peaks_and_low_target_peaks():
    mask = torch.zeros(1, 1, 96, 96)
    mask[..., 10:30, 10:30] = 1
    logits = 40 * mask - 20
    logits[..., 35, 35] = 3  # beside the target, where only the mask loss applies
    assert losses.compute_peak_loss(logits, mask) == pytest.approx(0, abs=1e-6)
    assert losses.compute_peak_loss(logits.clamp(max=4), mask) == pytest.approx(math.log(2))
    logits[..., 90, 90] = 3
    assert losses.compute_peak_loss(logits, mask) == pytest.approx(math.log(1 + math.exp(3)))
    assert losses.compute_peak_loss(logits - 30, 0 * mask) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("locos", "weights"), [("rising", [1 / 3, 2 / 3, 1]), ("literal", [1, 2 / 3, 1 / 3]), ("fixed", [0.5] * 3)]
)
def test_locos_weights(locos, weights):
    for progress, weight in zip((0, 0.5, 1), weights, strict=True):
        assert losses.compute_task_weights(LossSettings(locos=locos), progress) == pytest.approx((weight, 1 - weight))


def test_warm_up_then_cosine():
    schedule = ScheduleSettings(warm_up=0.2, final_rate=0.1)
    assert [compute_lr_multiplier(schedule, p) for p in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx(
        [0.01, 0.5, 1, 0.55, 0.1]
    )
    assert {compute_lr_multiplier(ScheduleSettings(), p) for p in (0, 0.3, 1)} == {1}


def test_time_budget_spans_the_schedule_across_a_resume():
    first = TimeBudget(100, 0, 0)
    assert [first.compute_progress(spent, 10) for spent in (10, 50, 90)] == [0, 0.5, 1]
    resumed = TimeBudget(100, 50, 0.5)
    assert [resumed.compute_progress(spent, 10) for spent in (60, 75, 90)] == [0.5, 0.75, 1]


def test_pixel_counts_match_find_regions():
    generator = torch.Generator().manual_seed(1)
    logits = F.interpolate(torch.randn(1, 1, 9, 9, generator=generator) * 3 - 2, 64, mode="bicubic")[0, 0]
    truth = np.zeros((64, 64), np.uint8)
    truth[:32] = 255
    counts = count_predicted_pixels(logits.sigmoid().numpy(), truth, np.zeros_like(truth))
    assert len(set(counts[0])) > 10
    for point, (predicted_count, true_positive_count) in zip(OPERATING_POINTS, counts.T, strict=True):
        findings = find_regions(logits.numpy(), Box.from_size(64, 64), *point)
        assert predicted_count == sum(finding.area for finding in findings)
        assert true_positive_count == sum((truth[finding.box.slices][finding.region] > 0).sum() for finding in findings)


def test_default_operating_point_needs_a_significant_gain_to_change():
    scores = np.full((60, len(OPERATING_POINTS)), 0.7)
    lower, more_confident = (
        OPERATING_POINTS.index(OperatingPoint(0.3, 0.9)),
        OPERATING_POINTS.index(OperatingPoint(0.5, 0.98)),
    )
    scores[0, more_confident] = 1  # a gain on one frame only
    assert select_operating_point(scores) == DEFAULT_INDEX
    scores[:, lower] += 0.05
    assert (select_operating_point(scores), select_operating_point(scores[:20])) == (lower, DEFAULT_INDEX)
    scores[:10, more_confident] = 1
    assert (select_operating_point(scores[:20]), select_operating_point(scores[:3])) == (more_confident, DEFAULT_INDEX)
