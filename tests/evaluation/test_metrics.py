"""Agreement with PySODMetrics, scikit-image and SciPy, and each deliberate difference from them."""

import math

import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist, directed_hausdorff
from skimage import metrics as skimage

import endolens
from endolens.core.errors import UsageError
from endolens.evaluation import psnr, score, ssim
from endolens.media.images import read_image
from endolens.metrics import ConfusionCounts, compute_dice, convert_mse_to_psnr, is_false_alarm

HANDLERS = {
    "dice": "DICEHandler",
    "iou": "IOUHandler",
    "recall": "RecallHandler",
    "precision": "PrecisionHandler",
    "ber": "BERHandler",
    "accuracy": "OverallAccuracyHandler",
}


def compute_sod_scores(prediction, truth, stretch=False):
    sod = pytest.importorskip("py_sod_metrics", reason="needs `pip install --no-deps pysodmetrics==1.6.2`")
    counted = sod.FmeasureV2(
        {name: getattr(sod, kind)(True, False, with_binary=True) for name, kind in HANDLERS.items()}
    )
    results = {}
    for measure in (sod.MAE(), sod.Smeasure(), sod.Emeasure(), sod.WeightedFmeasure(), counted):
        measure.step(prediction, truth, normalize=stretch)
        results |= measure.get_results()
    return {name: results[name]["dynamic"].mean() if stretch else results[name]["binary"] for name in HANDLERS} | {
        "mae": results["mae"],
        "s_measure": results["sm"],
        "weighted_f": results["wfm"],
        "e_measure": results["em"]["curve"].mean() if stretch else results["em"]["adp"],
    }


def compute_scipy_distances(mask, truth):
    predicted, actual = (pixels & ~ndimage.binary_erosion(pixels) for pixels in (mask, truth))
    table = cdist(np.argwhere(predicted), np.argwhere(actual))
    return {
        "hd": skimage.hausdorff_distance(predicted, actual),
        "hd95": np.percentile(np.concatenate([table.min(0), table.min(1)]), 95),
        "row_hd": max(directed_hausdorff(mask, truth)[0], directed_hausdorff(truth, mask)[0]),
    }


def assert_agrees(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6, rel=0)


def assert_agrees_with_oracles(prediction, truth):
    exact = prediction / 255 if prediction.dtype == np.uint8 else prediction.astype(np.float64)
    expected = compute_sod_scores(exact, truth)
    if (exact > 0.5).any():
        expected |= compute_scipy_distances(exact > 0.5, truth)
    assert_agrees(score(prediction, truth), expected)
    if prediction.dtype == np.uint8:
        assert_agrees(
            score(prediction, truth, protocol="pranet"), compute_sod_scores(prediction, truth * np.uint8(255), True)
        )


def make_box_mask(rows, columns, shape=(32, 32)):
    mask = np.zeros(shape, bool)
    mask[slice(*rows), slice(*columns)] = True
    return mask


def make_random_case(seed):
    """Ragged blobs with holes, some on the frame's edge; in odd cases a small target in a wide frame."""
    generator = np.random.default_rng(seed)
    shape = generator.integers(24, 90, 2)
    field, noise = (cv2.GaussianBlur(generator.normal(size=shape), (0, 0), sigma) for sigma in (4, 1.2))
    truth = field > np.quantile(field, generator.uniform(0.5, 0.97))
    prediction = 1 / (1 + np.exp(-40 * (field - field[truth].min()) - 4 * noise))
    if seed % 2:
        margins = generator.integers(1, 220, (2, 2))
        truth, prediction = np.pad(truth, margins), np.pad(prediction, margins)
        prediction += (prediction == 0) * generator.uniform(0, 0.1, truth.shape) * (seed % 4 == 1)
    return prediction * generator.uniform(0.6, 1), truth


def test_reference_case():
    truth, prediction = make_box_mask((8, 20), (10, 26)), np.where(make_box_mask((10, 22), (8, 24)), 0.8, 0.1)
    expected = {"tp": 140, "fp": 52, "fn": 52, "tn": 780, "dice": 0.729167, "recall": 0.729167, "iou": 0.573770}
    expected |= {"soft_dice": 0.546642, "ber": 0.166667, "accuracy": 0.898438, "mae": 0.189844, "s_measure": 0.730769}
    expected |= {"weighted_f": 0.521943, "e_measure": 0.907337, "hd": 2.828427, "hd95": 2.200658, "row_hd": 2}
    assert_agrees(score(prediction, truth), expected)
    assert_agrees_with_oracles(prediction, truth)


@pytest.mark.parametrize("seed", range(16))
def test_random_cases_match_oracles_in_each_dtype(seed):
    prediction, truth = make_random_case(seed)
    for values in (prediction, prediction.astype(np.float32), (prediction * 255).round().astype(np.uint8)):
        assert_agrees_with_oracles(values, truth)


@pytest.mark.parametrize("frame", ["etis/{}/100", "colondb/{}/33", "clinicdb/{}/100"])
def test_real_predictions(real_data_directory, frame):
    probability = endolens.load(threads=1)(real_data_directory / "test" / f"{frame.format('images')}.webp").probability
    truth = read_image(real_data_directory / "test" / f"{frame.format('masks')}.png")[..., 0] > 128
    assert_agrees_with_oracles(probability, truth)
    assert_agrees_with_oracles((probability * 255).round().astype(np.uint8), truth)


def test_pranet_saves_a_float_map_as_eight_bits():
    prediction, truth = make_random_case(2)
    saved = (255 * (prediction - prediction.min()) / (np.ptp(prediction) + 1e-8)).round().astype(np.uint8)
    assert_agrees(score(prediction, truth, protocol="pranet"), compute_sod_scores(saved, truth * np.uint8(255), True))


def test_pranet_does_not_normalize_negative_frames():
    probability = make_box_mask((4, 9), (4, 9)) * 0.02
    assert score(probability, np.zeros((32, 32)), protocol="pranet")["false_alarm"] == 0


def test_endocaver_scores_at_224_and_keeps_a_perfect_mask_perfect():
    _, truth = make_random_case(1)
    scores = score(truth, truth, protocol="endocaver")
    assert scores["dice"] == 1 and scores["tp"] + scores["tn"] == 224**2


def test_empty_masks():
    empty, polyp, diagonal = np.zeros((32, 32), bool), make_box_mask((4, 9), (4, 9)), math.hypot(32, 32)
    names = "dice", "iou", "recall", "precision", "hd", "hd95", "false_alarm"
    for prediction, truth, expected in (
        (empty, empty, [1, 1, None, None, 0, 0, 0]),
        (polyp, empty, [0, 0, None, 0, diagonal, diagonal, 1]),
        (empty, polyp, [0, 0, 0, 0, diagonal, diagonal, None]),
    ):
        scores, oracle = score(prediction, truth), compute_sod_scores(prediction.astype(float), truth)
        assert [scores[name] for name in names] == expected
        assert_agrees(scores, {name: oracle[name] for name in ("mae", "s_measure", "e_measure", "weighted_f")})


def test_false_alarm_requires_minimum_area():
    empty = np.zeros((100, 100), bool)
    assert [score(make_box_mask((0, 1), (0, width), empty.shape), empty)["false_alarm"] for width in (10, 11)] == [0, 1]


@pytest.mark.parametrize("value", [False, True])
def test_ber_excludes_absent_class(value):
    same = np.full((8, 8), value)
    assert score(same, same)["ber"] == 0
    assert compute_sod_scores(same.astype(float), same)["ber"] == 0.5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_s_measure_skips_an_empty_rectangle():
    truth = make_box_mask((31, 32), (4, 12))
    assert math.isnan(compute_sod_scores(truth.astype(float), truth)["s_measure"])
    assert score(truth, truth)["s_measure"] == pytest.approx(1)


def test_s_measure_detects_constant_quadrant():
    """The oracle's variance of a constant 0.1 is rounding noise, which turns that rectangle's 1 into 0."""
    truth = make_box_mask((2, 6), (2, 6), (40, 40)) | make_box_mask((30, 34), (30, 34), (40, 40))
    rounded, exact = (np.where(truth, 0.9, level) for level in (0.1, 0.125))
    assert score(exact, truth)["s_measure"] == pytest.approx(compute_sod_scores(exact, truth)["s_measure"], abs=1e-6)
    assert score(rounded, truth)["s_measure"] == pytest.approx(score(exact, truth)["s_measure"], abs=0.05)
    assert compute_sod_scores(rounded, truth)["s_measure"] < score(rounded, truth)["s_measure"] - 0.2


def test_row_distance_is_invariant_to_vertical_shift():
    truth, moved = make_box_mask((10, 30), (10, 35), (120, 60)), make_box_mask((70, 90), (10, 35), (120, 60))
    assert_agrees(score(moved, truth), {"row_hd": 0, "hd": 60})
    assert score(np.zeros_like(truth), truth)["row_hd"] == 5


def test_detection_requires_one_region_with_minimum_iou():
    truth = make_box_mask((0, 4), (0, 4)) | make_box_mask((10, 14), (10, 14)) | make_box_mask((20, 24), (20, 24))
    quarter, two_eighths = (
        make_box_mask((0, 1), (0, 4)),
        make_box_mask((10, 11), (10, 12)) | make_box_mask((13, 14), (12, 14)),
    )
    assert_agrees(score(quarter | two_eighths, truth), {"polyps": 3, "polyps_found": 1})


def test_mask_argument_affects_only_binary_metrics():
    truth = make_box_mask((4, 9), (4, 9))
    scores = score(truth * 0.75, truth, mask=np.zeros_like(truth))
    assert scores["dice"] == 0 and scores["mae"] == score(truth * 0.75, truth)["mae"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2)])
@pytest.mark.parametrize("protocol", ["standard", "pranet"])
def test_tiny_frames_have_finite_scores(shape, protocol):
    truth = make_box_mask((0, 1), (0, 1), shape)
    scores = score(truth * 0.9, truth, protocol=protocol)
    assert all(math.isfinite(value) for value in scores.values() if value is not None)
    assert score(truth, truth)["dice"] == 1


@pytest.mark.parametrize(
    ("prediction", "truth", "message"),
    [
        (np.full((4, 4), 3.0), np.ones((4, 4)), "sigmoid"),
        (np.full((4, 4), np.nan), np.ones((4, 4)), "0..1"),
        (np.ones((4, 5)), np.ones((4, 4)), "resize"),
        (np.ones((4, 4, 3)), np.ones((4, 4)), "height, width"),
        (np.ones((4, 4), np.uint8), np.ones((4, 4)), "low-probability map"),
        (np.ones((4, 4)), np.full((4, 4), 2), "select its classes"),
    ],
)
def test_invalid_arrays_are_rejected(prediction, truth, message):
    with pytest.raises(UsageError, match=message):
        score(prediction, truth)


@pytest.mark.parametrize("shape", [(11, 11), (74, 40), (75, 33), (224, 224)])
def test_psnr_and_ssim(shape):
    generator = np.random.default_rng(0)
    clean = cv2.GaussianBlur(generator.integers(0, 256, (*shape, 3), np.uint8), (0, 0), 1)
    noisy = (clean + generator.normal(8, 12, clean.shape)).clip(0, 255).astype(np.uint8)
    settings = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "channel_axis": 2}
    pair = clean / 255, noisy / 255
    assert ssim(noisy, clean) == pytest.approx(skimage.structural_similarity(*pair, data_range=1, **settings), abs=1e-6)
    assert psnr(noisy, clean) == pytest.approx(skimage.peak_signal_noise_ratio(*pair, data_range=1), abs=1e-6)
    assert psnr(clean, clean) == 100


def test_hausdorff_uses_boundaries_and_stays_finite():
    solid = make_box_mask((2, 29), (2, 29))
    holed, empty = solid & ~make_box_mask((15, 16), (15, 16)), np.zeros_like(solid)
    assert (skimage.hausdorff_distance(holed, solid), score(holed, solid)["hd"]) == (1, 14 - 2)  # rim to edge
    assert (skimage.hausdorff_distance(empty, solid), score(empty, solid)["hd"]) == (math.inf, math.hypot(32, 32))


def test_array_metrics_accept_area_fractions():
    counts = ConfusionCounts(*np.array([[0.1, 0.1, 0.1, 0.7], [0, 0, 0, 1], [0, 0.002, 0, 0.998]]).T)
    assert compute_dice(counts) == pytest.approx([0.5, 1, 0])
    assert is_false_alarm(counts).tolist() == [False, False, True]
    assert convert_mse_to_psnr([0.01, 0]) == pytest.approx([20, 100])
