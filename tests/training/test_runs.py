"""Whole runs in this process, on small synthetic frames."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from clips import read_csv
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import endolens
from endolens.core.errors import EndolensError, UsageError
from endolens.core.output_directory import BACKUP_DIRECTORY
from endolens.datasets.folder import open_dataset
from endolens.datasets.hashes import unpack_hashes
from endolens.media.images import read_image
from endolens.modelfile.header import read_model_info
from endolens.modelfile.locate import locate_model
from endolens.models.registry import build
from endolens.models.storage import describe, load_network, save_network
from endolens.training import trainer
from endolens.training.checkpoint import load_checkpoint, save_checkpoint
from endolens.training.losses import terms as losses
from endolens.training.reporting.provenance import get_public_terms


def read_losses(run):
    return load_checkpoint(run / "checkpoint.pt").state.losses


@pytest.fixture(scope="module")
def trained(train_briefly, write_disc_dataset, discs, tmp_path_factory):
    """A finished run, and a function that repeats its call with changes."""
    directory = tmp_path_factory.mktemp("trained")
    held_out = write_disc_dataset(directory / "elsewhere", 8, seed=1, empty_every=4)

    def train(dataset=discs, **changes):
        options = {"steps": 60, "init": "lite", "validation": held_out} | changes
        return train_briefly(dataset, directory / "run", "validation.checks=4", **options)

    train()
    return SimpleNamespace(output=directory / "run", validation=held_out, train=train)


def test_validation_dice_matches_prediction(trained):
    predictor, scores = endolens.load(trained.output, device="cpu"), []
    for sample in open_dataset(trained.validation).samples:
        predicted, truth = predictor(sample.image).mask, sample.read_mask()
        if truth.any():
            scores.append(2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()))
    assert np.mean(scores) > 0.7
    assert predictor.info.training.validation["dice"] == pytest.approx(np.mean(scores), abs=0.02)


def test_model_file_records_provenance(trained):
    info = read_model_info(trained.output / "model.safetensors")
    assert (info.target, info.input_size, info.training.validation["frames"]) == ("discs", 64, 8)
    assert info.training.data.startswith("discs (15); through its starting weights: ")
    parent_method = read_model_info(locate_model("lite", for_torch=True)).training.method
    assert info.training.method == f"{parent_method}; then fine-tuned; 60 steps of 4 frames at 64 pixels"
    assert "research" in info.training.terms and len(unpack_hashes(info.training.frame_hashes)) >= 15
    assert str(trained.output.parents[1]) not in json.dumps(info.to_metadata())
    assert info.training.validation["score"] == max(
        float(row["score"]) for row in read_csv(trained.output / "history.csv")
    )


def test_inherited_datasets_are_listed_once(train_briefly, trained, discs, tmp_path):
    info = train_briefly(discs, tmp_path, "validation.share=0", init=str(trained.output), teacher=str(trained.output))
    assert info.training.data == read_model_info(trained.output / "model.safetensors").training.data


def test_run_directory_has_figures_and_events(trained):
    assert read_image(trained.output / "samples.jpg").shape == (3 * 256, 6 * 256, 3)
    assert read_image(trained.output / "curves.png").std() > 5
    events = EventAccumulator(str(trained.output / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/dice")] == [15, 30, 45, 60]
    assert len(events.Scalars("loss/mask")) == 60


def test_best_validation_weights_are_saved(train_briefly, discs, tmp_path, monkeypatch):
    scores, weights = iter([0.2, 0.9, 0.5]), []

    def validate_network(network, **_):
        weights.append(network.mask.logits.weight.clone())
        return {"score": next(scores)}

    monkeypatch.setattr("endolens.training.trainer.validate_network", validate_network)
    assert train_briefly(discs, tmp_path, "validation.checks=3", steps=3).training.validation["step"] == 2
    saved = load_file(tmp_path / "model.safetensors")["mask.logits.weight"]
    assert [torch.equal(saved, each) for each in weights] == [False, True, False]


def test_resume_requires_the_same_job(trained, write_disc_dataset, tmp_path):
    before = (trained.output / "model.safetensors").read_bytes()
    with pytest.raises(UsageError, match="--resume"):
        trained.train()
    with pytest.raises(UsageError, match="seed was 0, not 1"):
        trained.train(resume=True, seed=1)
    with pytest.raises(UsageError, match=r"data\.weights was \{\}, not \{'discs': 2"):
        trained.train(resume=True, config={"data": {"weights": {"discs": 2}}})
    with pytest.raises(UsageError, match="dataset_fingerprint was"):
        trained.train(write_disc_dataset(tmp_path / "discs", 15, seed=5), resume=True)
    with pytest.raises(UsageError, match="would write to"):
        trained.train(init=trained.output, overwrite=True)
    trained.train(resume=True)
    assert (trained.output / "model.safetensors").read_bytes() == before


def test_resume_keeps_its_recipe_when_the_presets_and_bundled_weights_change(
    train_briefly, discs, tmp_path, monkeypatch
):
    expected = train_briefly(discs, tmp_path, init="lite").training.recipe
    network, info = load_network("fast")  # another shape and another training method
    monkeypatch.setattr("endolens.training.setup.load_network", lambda _: (network, info))
    monkeypatch.setattr("endolens.training.setup.read_config", lambda *_: {"loss": {"mask": "dice"}})
    assert train_briefly(discs, tmp_path, init="lite", resume=True).training.recipe == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_graph_losses_match_eager_losses(train_briefly, discs, tmp_path):
    def train_with_graphs(graphs):
        settings = f"machine.graphs={graphs}", "data.scales=[1.0, 1.5]", "optimiser.encoder_rate=0"
        train_briefly(discs, tmp_path / graphs, *settings, steps=30, init="lite", device="cuda")
        return [row["mask"] for row in read_losses(tmp_path / graphs)]

    graphed = train_with_graphs("true")
    assert graphed == pytest.approx(train_with_graphs("false"), rel=0.1) and graphed[-1] < graphed[0]


@pytest.mark.parametrize(
    ("state", "message"), [({"format_version": 99}, "version 99"), ({"format_version": 1, "x": print}, "damaged")]
)
def test_newer_or_unsafe_checkpoint_is_refused(state, message, tmp_path):
    torch.save(state | {"record": {}}, tmp_path / "checkpoint.pt")
    with pytest.raises(EndolensError, match=message):
        load_checkpoint(tmp_path / "checkpoint.pt")


def test_distilling_into_another_network_with_unlabelled_frames(
    train_briefly, trained, write_disc_dataset, discs, tmp_path
):
    unlabelled = write_disc_dataset(tmp_path / "unlabelled", 6, seed=2, masks=False)
    options = {"model": "endocaver", "teacher": str(trained.output), "unlabelled": [unlabelled]}
    info = train_briefly(discs, tmp_path / "run", "loss.peak_weight=0.1", "data.weights.unlabelled=2", **options)
    assert "unlabelled (6); through its teacher: discs (15)" in info.training.data
    assert info.training.recipe["loss"]["mask"] == "structure" and "degraded_dice" in info.training.validation
    assert set(unpack_hashes(info.training.frame_hashes)) > set(
        unpack_hashes(read_model_info(trained.output / "model.safetensors").training.frame_hashes)
    )
    terms = read_losses(tmp_path / "run")[0]
    assert terms["teacher_mask"] > 0 and terms["teacher_features"] > 0 and "peaks" in terms


def test_grouped_split_keeps_each_patient_in_one_split(train_briefly, discs, tmp_path):
    train_briefly(discs, tmp_path, r"validation.group=patient\d+", "validation.share=0.4", target="disc")
    splits = {(row["frame"].split("_")[0], row["side"]) for row in read_csv(tmp_path / "split.csv")}
    assert sorted(split for _, split in splits) == ["train"] * 3 + ["validation"] * 2
    assert read_model_info(tmp_path / "model.safetensors").target == "disc"


def test_with_no_validation_the_last_weights_are_kept(train_briefly, discs, tmp_path):
    info = train_briefly(discs, tmp_path, "validation.share=0", "machine.cache=stream")
    assert (info.training.validation, info.threshold) == ({}, 0.5) and (tmp_path / "samples.jpg").exists()


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(train_briefly, discs, tmp_path, monkeypatch):
    factors = iter([1, 1, 1, torch.nan])
    monkeypatch.setitem(
        losses.MASK_LOSSES, "structure", lambda *maps: losses.compute_structure_loss(*maps) * next(factors)
    )
    with pytest.raises(EndolensError, match="step 4: the loss is no longer finite"):
        train_briefly(discs, tmp_path, "machine.checkpoint_seconds=0", steps=6)
    checkpoint = load_checkpoint(tmp_path / "checkpoint.pt")
    assert checkpoint.state.step == 3
    assert all(tensor.isfinite().all() for tensor in checkpoint.learner["objective"].values())
    assert "unfinished at 50%" in read_model_info(tmp_path / "model.safetensors").training.method


def test_an_encoder_rate_of_zero_freezes_it(train_briefly, discs, tmp_path):
    train_briefly(discs, tmp_path, "optimiser.encoder_rate=0", init="lite")
    before, after = load_file(locate_model("lite", for_torch=True)), load_file(tmp_path / "model.safetensors")
    changed = {name.split(".")[0] for name in after if not torch.equal(after[name], before[name].to(after[name]))}
    assert "mask" in changed and "encoder" not in changed


def test_bfloat16_losses_match_float32(train_briefly, discs, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr("endolens.training.validation.create_autocast", lambda *_: torch.autocast("cpu"))  # as on a GPU
    first_losses = []
    for precision in ("auto", "float32"):
        settings = "loss.peak_weight=0.1", f"machine.precision={precision}"
        train_briefly(discs, tmp_path / precision, *settings, init="lite", teacher="lite")
        checkpoint = load_checkpoint(tmp_path / precision / "checkpoint.pt")
        assert checkpoint.learner["scaler"]["scale"] == 1024  # no step was skipped
        assert all(0 <= value < 100 for value in checkpoint.state.losses[-1].values())
        first_losses.append(checkpoint.state.losses[0])
    assert first_losses[0] != first_losses[1]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=0.2, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (("optimiser.method=muon", "network.width=32"), {"encoder": "test_efficientnet"}),
        (("loss.cache_teacher=true", "loss.teacher_size=64"), {"teacher": "lite"}),
    ],
    ids=["muon", "cached-teacher"],
)
def test_resume_is_exact(train_briefly, discs, tmp_path, monkeypatch, settings, options):
    def train_weights(name, **changes):
        train_briefly(discs, tmp_path / name, *settings, "machine.checkpoint_seconds=0", steps=3, **options, **changes)
        return load_file(tmp_path / name / "model.safetensors")

    def save_then_interrupt(path, checkpoint):
        save_checkpoint(path, checkpoint)
        if checkpoint.state.step == 2:
            raise KeyboardInterrupt

    expected = train_weights("uninterrupted")
    monkeypatch.setattr(trainer, "save_checkpoint", save_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_weights("interrupted")
    torch.testing.assert_close(train_weights("interrupted", resume=True), expected, rtol=0, atol=0)


def test_time_budget_continues_after_resume(train_briefly, discs, tmp_path, monkeypatch):
    """On a mock clock, each step takes one second."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)

    def save_then_tick(path, checkpoint):
        save_checkpoint(path, checkpoint)
        clock.seconds += 1
        if clock.seconds == 4:
            raise KeyboardInterrupt

    for module in ("trainer", "loop"):
        monkeypatch.setattr(f"endolens.training.{module}.time", clock)
    monkeypatch.setattr(trainer, "save_checkpoint", save_then_tick)
    arguments = discs, tmp_path, "machine.checkpoint_seconds=0", "network.width=32"
    options = {"steps": None, "time": "10s", "encoder": "test_efficientnet"}
    with pytest.raises(KeyboardInterrupt):
        train_briefly(*arguments, **options)
    interrupted = load_checkpoint(tmp_path / "checkpoint.pt").state
    assert (interrupted.seconds, interrupted.progress) == (3, 3 / 8)  # 2 seconds are reserved for writing the results
    clock.seconds += 1000
    train_briefly(*arguments, **options, resume=True)
    finished = load_checkpoint(tmp_path / "checkpoint.pt").state
    assert (finished.seconds, finished.progress) == (8, 1) and finished.losses[:4] == interrupted.losses


def test_a_users_own_file_is_never_replaced(train_briefly, discs, tmp_path):
    (tmp_path / "split.csv").write_text("user data")
    for options in ({}, {"resume": True}, {"overwrite": True}):
        with pytest.raises(UsageError, match=r"split\.csv was not written by"):
            train_briefly(discs, tmp_path, **options)
    assert (tmp_path / "split.csv").read_text() == "user data"


def test_overwrite_replaces_a_run_but_not_an_edited_file(train_briefly, discs, tmp_path):
    train_briefly(discs, tmp_path)
    train_briefly(discs, tmp_path, "seed=1", overwrite=True)
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1 and not (tmp_path / BACKUP_DIRECTORY).exists()
    model_bytes = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "history.csv").write_text("my notes")
    with pytest.raises(UsageError, match=r"history\.csv was modified"):
        train_briefly(discs, tmp_path, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() == model_bytes


def test_a_second_run_on_one_directory_is_refused(train_briefly, discs, tmp_path, monkeypatch):
    def start_second_run(*_, **__):
        with pytest.raises(UsageError, match="in use by another"):
            train_briefly(discs, tmp_path, overwrite=True)
        return {"score": 0.25}

    monkeypatch.setattr("endolens.training.trainer.validate_network", start_second_run)
    assert train_briefly(discs, tmp_path).training.validation["score"] == 0.25


def test_init_encoder_copies_the_encoder_and_inherits_its_data(train_briefly, trained, discs, tmp_path):
    options = {"model": "pfnet", "init_encoder": str(trained.output), "from_scratch": False}
    info = train_briefly(discs, tmp_path, "optimiser.encoder_rate=0", "data.scales=[1]", **options)
    source, result = (load_file(directory / "model.safetensors") for directory in (trained.output, tmp_path))
    assert torch.equal(source["encoder.conv_stem.weight"], result["encoder.conv_stem.weight"])
    assert "through its starting weights: discs (15)" in info.training.data


def test_init_drops_the_presence_head(train_briefly, discs, tmp_path):
    network = build("lite", {"presence_width": 8})
    save_network(path := tmp_path / "with-head.safetensors", network, describe("lite", network, 64, min_confidence=0.3))
    info = train_briefly(discs, tmp_path / "run", "optimiser.encoder_rate=0", init=str(path))
    weights = load_file(tmp_path / "run" / "model.safetensors")
    assert not any(name.startswith("presence.") for name in weights)
    assert torch.equal(weights["encoder.conv_stem.weight"], network.encoder.conv_stem.weight)
    assert (info.options["presence_width"], info.min_confidence) == (0, 0.9)


def test_public_dataset_terms_are_recognised(real_data_directory, discs):
    assert "CC BY-NC" in get_public_terms(open_dataset(real_data_directory / "other" / "barretts"))[0]
    assert get_public_terms(open_dataset(discs)) == []


def test_all_dataset_errors_are_reported_before_writing(train_briefly, discs, tmp_path):
    damaged = shutil.copytree(discs, tmp_path / "damaged")
    (damaged / "images" / "patient0_1.png").write_bytes(b"not an image")
    (damaged / "masks" / "patient4_14.png").write_bytes(b"")
    (damaged / "masks" / "patient2_7.png").unlink()
    with pytest.raises(EndolensError, match=r"(?s)(?=.*patient0_1)(?=.*patient4_14)(?=.*patient2_7)"):
        train_briefly(damaged, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ((), {"init": "lite", "from_scratch": True}, "only one of"),
        ((), {"init": "lite", "model": "pfnet"}, "--teacher instead"),
        (("network.width=96",), {"init": "lite"}, "do not fit"),
        ((), {"model": "light"}, "Did you mean 'lite'"),
        ((), {"unlabelled": ["frames"]}, "need a --teacher"),
        ((), {"batch_sise": 4}, "Did you mean 'batch_size'"),
        ((), {"time": "1m"}, "only one of --time"),
        (("loss.cache_teacher=true",), {}, "needs a --teacher"),
        (("network.encoder=resnet18",), {"init_encoder": "lite", "from_scratch": False}, "do not fit"),
        (("network.presence_width=8",), {}, "presence_width must be 0"),
        ((), {"model": "fast"}, "Use --init fast"),
        (("data.size=100",), {}, "nearest valid one is 96"),
        (("data.weights.disks=2",), {}, "Did you mean 'discs'"),
        (("network.widht=96",), {}, "Did you mean 'width'"),
    ],
)
def test_invalid_options_raise_usage_error(train_briefly, discs, tmp_path, settings, options, message):
    with pytest.raises(UsageError, match=message):
        train_briefly(discs, tmp_path, *settings, **options)


@pytest.mark.slow
def test_a_compiled_run_gives_a_usable_model(train_briefly, discs, tmp_path):
    train_briefly(discs, tmp_path, "machine.compile=always", steps=60, init="lite", teacher="lite")
    assert endolens.load(tmp_path, device="cpu").info.training.validation["dice"] > 0.3
