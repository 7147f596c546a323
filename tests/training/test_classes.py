"""Training on several overlapping classes, with built-in and plug-in networks."""

import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
import torch
from clips import read_csv
from safetensors.torch import load_file
from torch import nn

import endolens
from endolens.core.errors import UsageError
from endolens.datasets.folder import open_dataset
from endolens.media.images import read_image, write_image
from endolens.modelfile import architectures
from endolens.models.network import Network, NetworkOutputs
from endolens.results.overlay import get_class_color
from endolens.training.checkpoint import load_checkpoint
from endolens.training.config.loading import build_recipe
from endolens.training.data.batches import BatchLoader
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.teacher_cache import TeacherCache
from endolens.training.data.tensor_cache import CacheLocation
from endolens.training.losses.objective import Teacher
from endolens.training.validation import validate_network

SPOT = r'<b>$\x$, "é"/1'
"""A class name with markup, invalid TeX, a comma, quotes, a non-ASCII letter and a path separator."""
CLASSES = ["disc", f"{SPOT}=spot"]


@pytest.fixture(scope="module")
def spotted_discs(tmp_path_factory):
    """Green discs. Two of every three contain a blue spot, which belongs to both classes."""
    directory, rng = tmp_path_factory.mktemp("classes") / "spotted", np.random.default_rng(0)
    for index in range(24):
        image = cv2.resize(rng.integers(0, 40, (6, 6, 3), np.uint8), (64, 64)) + np.uint8([160, 50, 40])
        centre = rng.integers(24, 40, 2).tolist()
        for name, radius, channel in (("disc", 21, 1), ("spot", 11, 2))[: 2 if index % 3 else 1]:
            mask = cv2.circle(np.zeros((64, 64), np.uint8), centre, radius, 1, cv2.FILLED) > 0
            image[mask, channel] += 160
            write_image(directory / f"masks_{name}/{index}.png", mask)
        write_image(directory / f"images/{index}.png", image)
    return directory


class SmallPlugin(nn.Module):
    """It has no `encoder`, and its `view` fails on a channels-last tensor."""

    def __init__(self, class_count, width=16):
        super().__init__()
        self.hidden = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Conv2d(width, class_count, 1)

    def forward(self, image):
        hidden = self.hidden(image)
        return self.head(hidden.view(len(image), -1).view(hidden.shape))


class ColorThresholds(Network):
    """Segments the discs by green and the spots by blue. Frames with no spot get a false one of logit `false_peak`."""

    feature_width = 0

    def __init__(self, false_peak=-9.0):
        super().__init__(class_count=2)
        self.false_peak = false_peak

    def compute_outputs(self, image):
        logits = torch.where(image[:, 1:] > 0.55, 9.0, -9.0)
        logits[logits[:, 1].amax((1, 2)) < 0, 1, :8, :8] = self.false_peak
        return NetworkOutputs(logits, None, None)


@pytest.fixture(scope="module", autouse=True)
def register_plugin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(architectures, "_registered_plugins", {})
        endolens.register_architecture("small", SmallPlugin)
        yield


@pytest.fixture(scope="module")
def frames(spotted_discs, tmp_path_factory):
    location = CacheLocation(torch.device("cpu"), np.inf, tmp_path_factory.mktemp("cache"))
    return FrameCache(open_dataset(spotted_discs, classes=CLASSES).samples, 64, location, 2)


@pytest.fixture(scope="module")
def run(train_briefly, spotted_discs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    settings = "optimiser.learning_rate=0.05", "data.augment=paper"
    options = {"model": "small", "classes": CLASSES, "from_scratch": False, "steps": 150, "redact": False}
    train_briefly(spotted_discs, directory, *settings, validation_share=0.3, **options)
    return directory


def test_a_plugin_learns_overlapping_classes_and_predicts_as_validated(run, spotted_discs):
    predictor, scores = endolens.load(run, device="cpu"), ([], [])
    names = {row["frame"] for row in read_csv(run / "split.csv") if row["side"] == "validation"}
    for sample in open_dataset(spotted_discs, classes=CLASSES).samples:
        for values, predicted, truth in zip(scores, predictor(sample.image).mask, sample.read_mask(), strict=True):
            if sample.name in names and truth.any():
                values.append(2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()))
    info = predictor.info
    assert info.class_names == ("disc", SPOT) and info.training.method.startswith("From random weights")
    expected = [info.training.validation[f"dice/{name}"] for name in info.class_names]
    assert list(map(np.mean, scores)) == pytest.approx(expected, abs=0.01) and min(expected) > 0.9
    assert info.training.validation["dice"] == pytest.approx(np.mean(expected), abs=1e-4)


def test_history_and_samples_show_each_class(run):
    assert {"dice", "dice/disc", f"dice/{SPOT}", f"threshold/{SPOT}"} <= read_csv(run / "history.csv")[-1].keys()
    samples = read_image(run / "samples.jpg").astype(int)
    for row in (samples[:256], samples[256:512], samples[512:]):  # truth, prediction, legend
        for index in range(2):
            assert (np.abs(row - get_class_color(index)).max(2) < 90).sum() > 20


def test_each_class_gets_its_own_operating_point(frames):
    metrics = validate_network(ColorThresholds(false_peak=2.5), frames, build_recipe([]), ["disc", "spot"])
    assert (metrics["min_confidence/disc"], metrics["min_confidence/spot"]) == (0.9, 0.95)
    assert (metrics["dice"], metrics["false_alarm_rate/spot"]) == pytest.approx((1, 0), abs=1e-3)
    assert "false_alarm_rate/disc" not in metrics


def test_predicting_nothing_scores_zero_however_rare_the_class(frames):
    network = ColorThresholds()
    network.register_forward_hook(lambda _, __, outputs: outputs._replace(logits=outputs.logits - 20))
    assert validate_network(network, frames, build_recipe([]), ["disc", "spot"])["score"] == 0
    metrics = validate_network(ColorThresholds(false_peak=9.0), frames, build_recipe([]), ["disc", "spot"])
    assert metrics["score/spot"] == pytest.approx(16 / (16 + 8 / 2), abs=1e-3)


def test_operating_points_reach_the_model_file(train_briefly, spotted_discs, tmp_path, monkeypatch):
    metrics = {"score": 1, "threshold/a": 0.3, "min_confidence/a": 0.7, "threshold/b": 0.6, "min_confidence/b": 0.99}
    monkeypatch.setattr("endolens.training.trainer.validate_network", lambda *_, **__: metrics)
    train_briefly(spotted_discs, tmp_path, model="small", classes="a=disc,b=spot")
    classes = endolens.load(tmp_path, device="cpu").classes
    assert [(spec.threshold, spec.min_confidence) for spec in classes] == [(0.3, 0.7), (0.6, 0.99)]


def test_augmented_masks_and_cached_teacher_logits_keep_their_class(frames):
    cache = TeacherCache(Teacher(ColorThresholds(), 64, [1, 0]), frames, 0, torch.float32)
    recipe = build_recipe([{"data": {"size": 64, "augment": "scopes"}}])
    with closing(BatchLoader(frames, np.ones(24), recipe, 24, teacher_cache=cache).iterate_from(0)) as batches:
        batch = next(batches)
    truth, predicted = batch.mask > 0.5, batch.cached_logits.flip(1) > 0
    assert batch.cached_features is None and truth[:, 1].any() and truth[:, 0][truth[:, 1]].all()
    assert ((truth & predicted).sum((0, 2, 3)) / (truth | predicted).sum((0, 2, 3)) > 0.85).all()


@pytest.mark.parametrize("model", ["lite", "large", "endocaver", "pfnet"])
def test_each_network_gains_classes_from_a_one_class_init(train_briefly, spotted_discs, tmp_path, model):
    settings = "data.scales=[1]", "validation.checks=1", "validation.degraded=false"
    one_class = {"model": model, "encoder": "test_efficientnet", "classes": "disc", "steps": 1}
    train_briefly(spotted_discs, tmp_path / "one", *settings, **one_class)
    info = train_briefly(spotted_discs, tmp_path / "two", *settings, init=tmp_path / "one", classes=CLASSES)
    assert info.class_names == ("disc", SPOT) and f"dice/{SPOT}" in info.training.validation
    first, second = endolens.load(tmp_path / "two", device="cpu")(spotted_discs / "images/1.png").logits
    assert not np.array_equal(first, second)


def test_init_matches_classes_by_name(train_briefly, run, spotted_discs, tmp_path):
    classes = [CLASSES[1], "new=disc", "Disc=disc"]
    train_briefly(spotted_discs, tmp_path, "optimiser.learning_rate=0", init=run, classes=classes)
    (disc, spot), actual = (load_file(each / "model.safetensors")["module.head.weight"] for each in (run, tmp_path))
    torch.testing.assert_close(actual, torch.stack([spot, (disc + spot) / 2, disc]))


@pytest.mark.parametrize("cache_teacher", [False, True])
def test_a_plugin_teaches_masks_for_a_subset_of_its_classes(train_briefly, run, spotted_discs, tmp_path, cache_teacher):
    options = {"encoder": "test_efficientnet", "teacher": run, "config": {"loss": {"cache_teacher": cache_teacher}}}
    assert train_briefly(spotted_discs, tmp_path, classes=CLASSES[1:], **options).target == SPOT
    terms = load_checkpoint(tmp_path / "checkpoint.pt").state.losses[0]
    assert terms["teacher_mask"] > 0 and "teacher_features" not in terms


def test_a_plugin_learns_from_a_built_in_teacher(train_briefly, discs, tmp_path):
    train_briefly(discs, tmp_path, "loss.teacher_size=64", model="small", teacher="lite")
    assert list(load_checkpoint(tmp_path / "checkpoint.pt").state.losses[0]) == ["step", "teacher_mask", "mask"]


def test_the_command_reports_each_class_and_one_that_validation_lacks(
    run_command_in_process, spotted_discs, tmp_path, capsys
):
    held_out = shutil.copytree(spotted_discs, tmp_path / "held-out")
    for path in (held_out / "masks_spot").iterdir():
        write_image(path, np.zeros((64, 64), bool))
    arguments = "train", spotted_discs, "--validation", held_out, "--model", "small", "--size", 64, "--steps", 2
    run_command_in_process(*arguments, "--classes", "disc,spot", "-o", tmp_path / "run")
    output = capsys.readouterr()
    assert "no validation frame has a mask of the class 'spot'" in output.err
    assert "(disc 0." in output.out and "\n  spot: threshold 0.5, minimum confidence" in output.out
    with pytest.raises(UsageError, match=r"classes was \['disc', 'spot'\]"):
        run_command_in_process(*arguments, "--classes", "spot,disc", "-o", tmp_path / "run", "--resume")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "disc"}, "Leave out --label"),
        ({"target": "lesion"}, "and --target"),
        ({"teacher": "lite"}, r"has the classes \['polyp'\]"),
        ({"classes": "disc,disc"}, "twice"),
        ({"classes": [f"class{index}=disc" for index in range(256)]}, "at most 255"),
        ({"init_encoder": "lite", "from_scratch": False}, "encoder"),
    ],
)
def test_invalid_options_raise_usage_error(train_briefly, spotted_discs, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(spotted_discs, tmp_path, **{"model": "small", "classes": CLASSES} | options)
