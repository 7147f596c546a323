"""Pixels of unknown truth, from the mask file to the loss and to validation."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from endolens.datasets.folder import open_dataset
from endolens.modelfile.header import read_model_info
from endolens.models.network import Network, NetworkOutputs
from endolens.training.config.loading import build_recipe
from endolens.training.config.recipe import LossSettings
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.tensor_cache import CacheLocation
from endolens.training.losses import terms as losses
from endolens.training.losses.objective import Objective, Teacher, TrainingBatch
from endolens.training.validation import validate_network

UNKNOWN_VALUE = 2


class FixedLogits(Network):
    feature_width = 1

    def __init__(self, logits):
        super().__init__()
        self.logits = torch.nn.Parameter(logits)

    def compute_outputs(self, image):
        return NetworkOutputs(self.logits.repeat(len(image), 1, 1, 1), None, torch.ones(len(image), 1, 2, 2))


def compute_gradient(loss, teacher_logit=None):
    """Of the logits, on a frame with a target at the top left and unknown truth in the right half."""
    image, (mask, unknown) = torch.zeros(1, 3, 64, 64), torch.zeros(2, 1, 1, 64, 64)
    mask[..., :16, :16], unknown[..., 32:] = 1, 1
    network, teacher = FixedLogits(unknown - 0.5), None
    if teacher_logit is not None:
        teacher = Teacher(FixedLogits(torch.full_like(mask, teacher_logit)), 64)
    terms = Objective(network, loss, teacher)(
        TrainingBatch(image, image, mask, unknown), teacher and teacher(image), None
    )
    sum(terms.values()).backward()
    return network.logits.grad[0, 0]


@pytest.mark.parametrize("name", losses.MASK_LOSSES)
def test_unknown_pixels_get_no_gradient(name):
    gradient = compute_gradient(LossSettings(mask=name, peak_weight=1))
    assert (gradient[:, 32:] == 0).all()
    assert (gradient[:16, :16] < 0).all() and (gradient[16:, :32] > 0).all()


@pytest.mark.parametrize("teacher_logit", [-5.0, 5.0])
def test_only_unknown_pixels_take_the_teachers_label(teacher_logit):
    gradient = compute_gradient(LossSettings(teacher_mask_weight=0), teacher_logit)
    assert (gradient[:, 32:] * teacher_logit < 0).all()
    assert (gradient[:16, :16] < 0).all() and (gradient[16:, :32] > 0).all()


@pytest.fixture(scope="module")
def partly_labelled(discs, tmp_path_factory):
    """The discs have the value 1, and everything around them is unknown."""
    directory = shutil.copytree(discs, tmp_path_factory.mktemp("partly") / "discs")
    for path in (directory / "masks").iterdir():
        is_disc = np.asarray(Image.open(path).convert("L")) > 0
        Image.fromarray(np.where(is_disc, 1, UNKNOWN_VALUE).astype(np.uint8)).save(path)
    return directory


def test_validation_does_not_count_ignored_pixels(partly_labelled, tmp_path):
    def score_full_mask(**options):
        samples = open_dataset(partly_labelled, ["1"], **options).samples
        frames = FrameCache(samples, 64, CacheLocation(torch.device("cpu"), np.inf, tmp_path))
        return validate_network(FixedLogits(torch.full((1, 1, 64, 64), 9.0)), frames, build_recipe([]))["dice"]

    assert score_full_mask() < 0.4
    assert score_full_mask(ignore_labels=[str(UNKNOWN_VALUE)]) == pytest.approx(1, abs=0.01)


def test_train_leaves_out_the_ignore_label(run_command_in_process, partly_labelled, tmp_path):
    """All that is known is target, so the model marks everything, which would score under 0.4 against background."""
    options = "--from-scratch", "--size", 64, "--batch-size", 4, "--steps", 20, "--set", "optimiser.learning_rate=0.02"
    run_command_in_process(
        "train", partly_labelled, "-o", tmp_path, *options, "--label", 1, "--ignore-label", UNKNOWN_VALUE
    )
    assert read_model_info(tmp_path / "model.safetensors").training.validation["dice"] > 0.95


def test_box_is_foreground_at_its_centre_and_unknown_up_to_its_margin(tmp_path):
    Image.new("RGB", (100, 100), (200, 110, 90)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.5 0.5\n1 0.3 0.3 0.01 0.01")
    samples = open_dataset(tmp_path, classes=["0", "1"]).samples
    frames = FrameCache(samples, 100, CacheLocation(torch.device("cpu"), np.inf, tmp_path), 2, crop=False)
    first, second, unknown = frames.get_batch(np.array([0])).labels[0].numpy() > 0
    assert first.sum() == pytest.approx(np.pi * 13.5**2, rel=0.03) and first[50, 50]
    assert second.sum() == 1  # inside the first box's unknown area
    assert np.array_equal((first | second | unknown).nonzero()[0][[0, -1]], [21, 78])
    assert not (unknown & (first | second)).any()
