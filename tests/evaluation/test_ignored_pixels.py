"""Pixels with an ignore label count in no metric."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from endolens.core.arrays import Box
from endolens.core.errors import UsageError
from endolens.core.files import write_bytes
from endolens.datasets.folder import open_dataset
from endolens.datasets.formats.masks import encode_target
from endolens.evaluation import evaluate, psnr, ssim
from endolens.evaluation.protocols import PROTOCOLS, score_frame
from endolens.evaluation.video.evaluator import score_video
from endolens.evaluation.video.ground_truth import open_ground_truth
from endolens.media.buffers import RgbBuffer
from endolens.metrics.maps import ProbabilityMap
from endolens.results.findings import Finding


def make_case(seed):
    generator = np.random.default_rng(seed)
    field = cv2.GaussianBlur(generator.normal(size=(60, 80)), (0, 0), 4)
    probability = 1 / (1 + np.exp(-40 * field - generator.normal(size=field.shape)))
    return 0.1 + 0.8 * probability, field > 0.03


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_scores_do_not_depend_on_ignored_pixels(protocol, dtype):
    probability, truth = make_case(0)
    ignored = make_case(1)[1]
    scores = []
    for fill in (0, 1):
        values = np.where(ignored, fill, probability) * (255 if dtype == np.uint8 else 1)
        prediction = ProbabilityMap.from_array(values.astype(dtype))
        scores.append(
            score_frame(
                prediction, np.where(ignored, fill == 1, truth), protocol, prediction.is_above(0.6), ignored
            ).scores
        )
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)
    assert 0.3 < scores[0]["dice"] < 1


@pytest.mark.parametrize("protocol", ["standard", "pranet"])
def test_ignored_border_scores_equal_cropped_frame(protocol):
    probability, truth = make_case(2)
    truth[:, -5:] = truth[-5:] = False  # weighted F pads the frame's edge with zero error
    padding = ((0, 20), (0, 30))
    ignored = np.pad(np.zeros_like(truth), padding, constant_values=True)
    padded = ProbabilityMap.from_array(np.pad(probability, padding, constant_values=1))
    actual = score_frame(padded, np.pad(truth, padding), PROTOCOLS[protocol], None, ignored).scores
    assert actual == pytest.approx(
        score_frame(ProbabilityMap.from_array(probability), truth, PROTOCOLS[protocol]).scores
    )


def test_restoration_scores_exclude_ignored_pixels():
    image, clean = np.random.default_rng(0).integers(0, 255, (2, 90, 70, 3), np.uint8)
    ignored = np.zeros((90, 70), bool)
    ignored[:, 40:] = True
    for metric in (psnr, ssim):
        assert metric(image, clean, ignored) == pytest.approx(metric(image[:, :40].copy(), clean[:, :40].copy()))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_command_ignores_a_label(tmp_path, write_dataset, make_square, run_command):
    truth = make_square(20, value=1) + make_square(20, left=50)
    frames = {"a": (truth, make_square(20) + make_square(20, left=50)), "b": (make_square(20, left=50),) * 2}
    dataset, predictions = write_dataset(frames | {"all": (np.full_like(truth, 255), make_square(20))})
    run_command("evaluate", dataset, "--predictions", predictions, "--ignore-label", "255", "-o", tmp_path / "out")
    scores = json.loads((tmp_path / "out/summary.json").read_text())["datasets"]["set"]
    expected = {"dice": 1, "mae": 0, "false_alarm_rate": 0, "polyp_frames": 1, "empty_frames": 1}
    assert {name: scores[name] for name in expected} == expected
    assert evaluate(dataset, predictions=predictions, labels=["1"]).summary["dice"] == pytest.approx(2 / 3)
    assert evaluate(dataset, predictions=predictions, ignore_labels=["255"]).summary["pooled_dice"] == 1
    assert evaluate(dataset, predictions=dataset / "masks", labels=["1"], ignore_labels=["255"]).summary["dice"] == 1
    with pytest.raises(UsageError, match="both"):
        open_dataset(dataset, ["white"], ignore_labels=["255"])


@pytest.mark.parametrize(
    ("values", "ignore_labels"),
    [
        (np.uint8([0, 1, 255]), ["255"]),
        (np.uint8([0, 255, 128]), ["128"]),
        (np.uint16([0, 1, 65535]), ["65535"]),
        (np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]]), ["blue"]),
        ("voc", []),
    ],
)
def test_thin_ignored_border_is_not_read_as_antialiasing(tmp_path, save_image, values, ignore_labels):
    classes = np.pad(np.pad(np.ones((9, 9), np.uint8), 1, constant_values=2), 20)
    if isinstance(values, str):
        mask = Image.fromarray(np.uint8([0, 1, 255])[classes])
        mask.putpalette([0, 0, 0, 128, 0, 0, *[9, 9, 90] * 253, 224, 224, 192])
    else:
        mask = values[classes]
    save_image(tmp_path / "JPEGImages/a.jpg", np.zeros((*classes.shape, 3), np.uint8))
    save_image(tmp_path / "SegmentationClassPNG/a.png", mask)
    save_image(tmp_path / "SegmentationClassVisualization/a.jpg", classes)
    save_image(tmp_path / "SegmentationObjectPNG/a.png", classes)
    target = open_dataset(tmp_path, ignore_labels=ignore_labels).samples[0].read_target()
    assert np.array_equal(target.mask, classes == 1) and np.array_equal(target.ignored, classes == 2)
    assert len(target.values) == 1


@pytest.mark.extras
def test_degrade_keeps_ignored_pixels(tmp_path, save_image, make_square, run_command_in_process):
    mask, ignored = make_square(20) > 0, make_square(20, left=50) > 0
    save_image(tmp_path / "set/images/a.png", np.dstack([make_square(60)] * 3))
    write_bytes(tmp_path / "set/masks/a.png", encode_target(mask, ignored))
    run_command_in_process("degrade", tmp_path / "set", "-o", tmp_path / "out")
    target = open_dataset(tmp_path / "out").samples[0].read_target()
    assert np.array_equal(target.mask, mask) and np.array_equal(target.ignored, ignored)


def test_video_finding_on_ignored_pixels_is_not_false_alarm(tmp_path, save_image, make_square):
    (video := tmp_path / "a.mp4").touch()
    save_image(tmp_path / "a_masks/0.png", make_square(20, value=1) + make_square(60, left=30))
    boxes = Box(10, 10, 90, 30), Box(40, 50, 50, 60)  # the polyp with ignored pixels, and ignored pixels alone
    findings = [Finding(box, 1, box.area, 0.1, np.ones(box.size[::-1], bool)) for box in boxes]
    result = SimpleNamespace(
        buffer=RgbBuffer(make_square(0)), time_s=0, findings=findings, alarms=findings, motion=None
    )
    ignoring, counting = (
        score_video([result], open_ground_truth(video, None, ["1"], labels)).compute_entry()["with_persistence"]
        for labels in (["255"], [])
    )
    assert (ignoring["false_alarms"], counting["false_alarms"]) == (0, 1)
    assert ignoring["intervals"]["polyp_sensitivity"] == pytest.approx([0.2065, 1], abs=1e-4)


def test_jpeg_mask_has_ignored_pixels(tmp_path, save_image, make_square):
    save_image(tmp_path / "images/a.png", make_square(20))
    save_image(tmp_path / "masks/a.jpg", make_square(30) + make_square(30, left=55, value=128))
    target = open_dataset(tmp_path, ignore_labels=["128"]).samples[0].read_target()
    assert np.array_equal(target.mask, make_square(30) > 0) and np.array_equal(
        target.ignored, make_square(30, left=55) > 0
    )
