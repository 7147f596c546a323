"""A dataset in, a summary out."""

import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import endolens
from endolens.core.errors import EndolensError
from endolens.datasets import hashes
from endolens.datasets.folder import open_dataset
from endolens.evaluation import evaluate, psnr, score
from endolens.evaluation.classes import select_classes
from endolens.evaluation.statistics import compute_estimates
from endolens.evaluation.sweep import run_sweep
from endolens.media.images import read_image


@pytest.fixture
def mixed_dataset(write_dataset, make_square):
    """A small polyp found, a medium one half covered, a large one missed; two clear frames and a false alarm."""
    frames = {
        "small": (make_square(10), make_square(10)),
        "medium": (make_square(20), make_square(20, 20)),
        "large": (make_square(50), make_square(0)),
    }
    return write_dataset(
        frames
        | {
            "a": (make_square(0), make_square(0)),
            "b": (make_square(0), make_square(0)),
            "c": (make_square(0), make_square(10)),
        }
    )


@pytest.fixture(scope="module")
def predictor():
    return endolens.load(threads=1)


@pytest.fixture
def real_dataset(real_data_directory, tmp_path):
    for role, suffix in (("images", "webp"), ("masks", "png")):
        (tmp_path / "real" / role).mkdir(parents=True)
        for name in ("1", "200"):
            shutil.copy(real_data_directory / "test/colondb" / role / f"{name}.{suffix}", tmp_path / "real" / role)
    return tmp_path / "real"


def test_negative_frames_are_counted_separately(mixed_dataset):
    summary = evaluate(mixed_dataset[0], predictions=mixed_dataset[1]).summary
    expected = {"frames": 6, "polyp_frames": 3, "empty_frames": 3, "missed_frames": 1, "clear_frames": 2}
    expected |= {"dice": 0.5, "false_alarm_rate": 1 / 3, "polyp_sensitivity": 2 / 3, "pooled_dice": 600 / 3600}
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert {size: part["dice"] for size, part in summary["by_size"].items()} == {"small": 1, "medium": 0.5, "large": 0}
    assert summary["psnr"] is None and summary["published"] == []


def test_negative_dataset_has_no_dice(write_dataset, make_square):
    dataset, maps = write_dataset({"a": (make_square(0), make_square(0)), "b": (make_square(0), make_square(10))})
    summary = evaluate(dataset, predictions=maps).summary
    assert (summary["dice"], summary["pooled_dice"], summary["false_alarm_rate"]) == (None, None, 0.5)


def test_endocaver_pools_and_pranet_averages_thresholds(mixed_dataset):
    pooled, pranet = (
        evaluate(mixed_dataset[0], predictions=mixed_dataset[1], protocol=name).summary
        for name in ("endocaver", "pranet")
    )
    assert pooled["dice"] == pooled["pooled_dice"] == pytest.approx(1 / 6, abs=0.01)
    assert (pooled["mean_dice"], pooled["resolution"]) == (pytest.approx(0.5, abs=0.01), "224×224")
    everything_marked = np.mean([2 * area / (area + 10_000) for area in (100, 400, 2500)])
    assert (pranet["max_dice"], pranet["dice"]) == pytest.approx((0.5, (255 * 0.5 + everything_marked) / 256))


def test_small_components_are_reported(write_dataset, make_square):
    dataset, maps = write_dataset({"a": (make_square(20) | make_square(1, 80), make_square(20))})
    summary = evaluate(dataset, predictions=maps).summary
    assert (summary["polyp_sensitivity"], summary["polyp_sensitivity_without_specks"]) == (0.5, 1)
    assert "specks" in summary["notes"][0]


def to_palette_image(mask):
    image = Image.fromarray(mask // 255)
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


ENCODERS = {
    "ones.png": lambda mask: mask // 255,
    "classes.png": lambda mask: mask // 255 * 2,
    "bits.png": lambda mask: mask > 0,
    "deep.png": lambda mask: mask.astype(np.uint16) * 257,
    "deep-ones.png": lambda mask: mask.astype(np.uint16) // 255,
    "deep-255.png": lambda mask: mask.astype(np.uint16),
    "rgb.bmp": lambda mask: np.dstack([mask] * 3),
    "red.png": lambda mask: np.dstack([mask, 0 * mask, 0 * mask]),
    "alpha.png": lambda mask: np.dstack([0 * mask] * 3 + [mask]),
    "palette.png": to_palette_image,
    "noisy.jpg": lambda mask: mask,
    "old.gif": lambda mask: mask,
    "float.tif": lambda mask: mask.astype(np.float32) / 255,
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_masks_and_predictions_decode_in_each_encoding(encoding, tmp_path, save_image, make_square):
    suffix = encoding.partition(".")[2]
    save_image(tmp_path / "set/Original/Côlon 1.PNG", np.full((100, 100, 3), 99, np.uint8))
    save_image(tmp_path / f"set/Ground Truth/Côlon 1_mask.{suffix}", ENCODERS[encoding](make_square(20)))
    save_image(tmp_path / f"maps/côlon 1.{suffix}", ENCODERS[encoding](make_square(20, 20)))
    for unrelated_name in ("Thumbs.db", "._côlon 1.png", "notes.json"):
        (tmp_path / "maps" / unrelated_name).write_text("{}")
    summary = evaluate(tmp_path / "set", predictions=tmp_path / "maps").summary
    assert summary["dice"] == 0.5 and summary["mae"] == pytest.approx(0.04, abs=0.002)


def test_low_probability_map_is_not_read_as_mask(write_dataset, make_square):
    dataset, maps = write_dataset(
        {"a": (make_square(0), make_square(30, value=1)), "b": (make_square(20), make_square(20, value=200))}
    )
    summary = evaluate(dataset, predictions=maps).summary
    assert (summary["false_alarm_rate"], summary["dice"]) == (0, 1)


def test_label_selects_from_masks_and_predictions(write_dataset, make_square):
    truth = make_square(20, value=1) + make_square(20, 50, value=2)
    dataset, maps = write_dataset(
        {"a": (truth, make_square(20, 50, value=2)), "b": (truth, make_square(20, 50, value=1))}
    )
    assert evaluate(dataset, predictions=maps, labels=["2"]).table["dice"].tolist() == [1, 0]
    assert "--label" in evaluate(dataset, predictions=maps).summary["notes"][0]


def test_npy_is_read_and_logits_are_rejected(write_dataset, make_square):
    dataset, maps = write_dataset({"a": (make_square(20), make_square(0))})
    (maps / "a.png").unlink()
    np.save(maps / "a.npy", make_square(20)[None].astype(np.float16) / 255)
    assert evaluate(dataset, predictions=maps).summary["dice"] == 1
    np.save(maps / "a.npy", make_square(20) - 9.0)
    with pytest.raises(EndolensError, match=r"a\.npy.*sigmoid"):
        evaluate(dataset, predictions=maps)


def test_mismatched_size_is_resized_and_reported(write_dataset, make_square):
    dataset, maps = write_dataset({"a": (make_square(20), make_square(20).repeat(2, 0).repeat(3, 1))})
    summary = evaluate(dataset, predictions=maps).summary
    assert (summary["dice"], summary["resized_predictions"]) == (1, 1) and "resized" in summary["notes"][0]


def test_missing_predictions_are_listed(mixed_dataset):
    dataset, maps = mixed_dataset
    for name in ("small", "large"):
        (maps / f"{name}.png").unlink()
    with pytest.raises(EndolensError, match="2 of 6 frames: large, small"):
        evaluate(dataset, predictions=maps)
    shutil.rmtree(maps)
    maps.mkdir()
    with pytest.raises(EndolensError, match=r"no images.*6 of 6"):
        evaluate(dataset, predictions=maps)


def test_error_lists_every_invalid_frame(mixed_dataset, save_image):
    dataset, maps = mixed_dataset
    (maps / "a.png").write_bytes(b"not an image")
    save_image(dataset / "masks/small.png", np.zeros((50, 100), np.uint8))
    with pytest.raises(EndolensError, match=r"(?s)maps/a\.png.*images/small\.png.*100x100.*masks/small\.png.*100x50"):
        evaluate(dataset, predictions=maps)


def test_restored_and_input_images_are_both_scored(write_dataset, make_square, save_image):
    dataset, maps = write_dataset({"a": (make_square(20), make_square(20))}, predictions="run/masks")
    image = read_image(dataset / "images/a.png")
    save_image(dataset / "clean/a.png", image - 20)
    save_image(maps.parent / "restored/a.png", image - 18)
    summary = evaluate(dataset, predictions=maps.parent).summary
    assert (summary["input_psnr"], summary["psnr"]) == pytest.approx(20 * np.log10([255 / 20, 255 / 2]))
    assert summary["input_ssim"] < summary["ssim"] < 1


def test_memory_does_not_grow_with_frame_count(write_dataset, make_square, monkeypatch):
    monkeypatch.setattr("endolens.core.parallel.get_core_count", lambda: 1)
    big, peaks = make_square(20).repeat(3, 0).repeat(3, 1), []
    for frames in (8, 48):
        dataset, maps = write_dataset({str(number): (big, big) for number in range(frames)})
        tracemalloc.start()
        evaluate(dataset, predictions=maps)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 20 * big.nbytes  # keeping one mask of each frame would add 40


def test_intervals_agree_with_scipy():
    values, ones = np.random.default_rng(0).beta(5, 1, 80), np.ones(80)
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=1).confidence_interval
    assert compute_estimates({"x": (values, ones)})["intervals"]["x"] == pytest.approx(expected, abs=0.003)
    assert compute_estimates({"x": (values + 0.01, ones)}, {"x": (values, ones)})["intervals"]["x"] == pytest.approx(
        (0.01, 0.01)
    )
    assert compute_estimates({"x": (values[:1], ones[:1])}) == {"x": values[0], "intervals": {"x": None}}


def test_standard_set_is_identified_by_masks(real_data_directory, tmp_path):
    renamed = shutil.copytree(real_data_directory / "test/clinicdb", tmp_path / "kvasir", copy_function=shutil.copyfile)
    summary = evaluate(renamed, predictions=renamed / "masks").summary
    assert summary["standard_set"] == "CVC-ClinicDB"
    assert {row["model"]: row["scores"]["dice"] for row in summary["published"]}["PFNet"] == 0.9309
    shutil.copyfile(real_data_directory / "test/clinicdb/masks/100.png", renamed / "masks/106.png")
    assert evaluate(renamed, predictions=renamed / "masks").summary["published"] == []


def test_degraded_set_lists_only_degraded_published_scores(real_data_directory):
    dataset = real_data_directory / "degraded/aligned/clinicdb"
    summary = evaluate(dataset, predictions=dataset / "masks").summary
    assert [(row["model"], row["scores"]["dice"]) for row in summary["published"]] == [("EndoCaver", 0.782)]


def test_model_is_scored_on_result_mask(real_dataset, save_image):
    predictor, image = endolens.load(threshold=0.8, threads=1), read_image(real_dataset / "images/1.webp")
    save_image(real_dataset / "clean/1.png", image // 2)
    result, table = predictor(image), evaluate(real_dataset, model=predictor).table
    truth = open_dataset(real_dataset).samples[0].read_mask()
    assert table["dice"][0] == score(result.mask, truth)["dice"] != score(result.probability, truth)["dice"]
    assert table["mae"][0] == pytest.approx(np.abs(result.probability - truth).mean(), abs=1e-6)
    assert table["psnr"][0] == pytest.approx(psnr(result.restored, image // 2), abs=0.01)


def test_training_duplicate_adds_warning(real_dataset, predictor, monkeypatch):
    packed = hashes.pack_hashes([hashes.compute_frame_hash(read_image(real_dataset / "images/200.webp")[::2, ::2])])
    training = predictor.info.training.model_copy(update={"frame_hashes": packed})
    monkeypatch.setattr(predictor, "info", predictor.info.replace(training=training))
    evaluation = evaluate(real_dataset, model=predictor)
    assert evaluation.table["near_training"].tolist() == [0, 1]
    assert evaluation.summary["warnings"][0].startswith("1 of 2 frames")


@pytest.mark.extras
def test_sweep_psnr_decreases_with_severity(real_dataset, predictor):
    for path in real_dataset.glob("*/200.*"):
        path.unlink()
    degradations = run_sweep(open_dataset(real_dataset), predictor, select_classes(predictor))["degradations"]
    assert list(degradations) == ["blur", "fog", "glare"]
    for steps in degradations.values():
        assert steps[0]["input_psnr"] == 100 > steps[1]["input_psnr"] > steps[-1]["input_psnr"]
        assert steps[0]["dice"] == pytest.approx(evaluate(real_dataset, model=predictor).summary["dice"], abs=0.03)
