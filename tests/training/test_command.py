"""`endolens train` in processes of its own."""

import csv
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from endolens.datasets.folder import open_dataset
from endolens.media.resizing import resize_image
from endolens.modelfile.header import read_model_info
from endolens.training.checkpoint import load_checkpoint
from endolens.training.run_directory import RunDirectory

SMALL_RUN = "--from-scratch", "--size", 64, "--batch-size", 4, "--device", "cpu", "--set", "validation.checks=3"


@pytest.fixture(autouse=True)
def limit_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run_until_killed(directory, *arguments, after_step):
    """SIGKILL a run that saves after every step, so that the kill often lands inside a save."""
    command_line = [sys.executable, "-m", "endolens", *map(str, arguments), "--set", "machine.checkpoint_seconds=0"]
    with subprocess.Popen(command_line, stderr=subprocess.DEVNULL) as process:
        try:
            while not (
                directory.checkpoint.exists() and load_checkpoint(directory.checkpoint).state.step >= after_step
            ):
                assert process.poll() is None
                time.sleep(0.2)
        finally:
            process.kill()
    state = load_checkpoint(directory.checkpoint).state
    assert state.progress < 1
    return state


def test_killed_run_resumes_exactly(run_command_in_process, capsys, discs, tmp_path):
    torch.set_num_threads(1)  # as in the process that is killed
    arguments, killed = ("train", discs, *SMALL_RUN, "--steps", 24, "-o"), RunDirectory(tmp_path / "killed")
    run_command_in_process(*arguments, tmp_path / "uninterrupted")
    state = run_until_killed(killed, *arguments, killed.path, after_step=9)
    run_command_in_process(*arguments, killed.path, "--resume")
    assert f"Resuming after step {state.step}" in capsys.readouterr().err
    uninterrupted = RunDirectory(tmp_path / "uninterrupted")
    assert killed.model.read_bytes() == uninterrupted.model.read_bytes()
    assert load_checkpoint(killed.checkpoint).state.losses == load_checkpoint(uninterrupted.checkpoint).state.losses
    assert not list(killed.path.glob(".partial*"))


def test_ddp_doubles_the_batch_and_writes_once(run_command, discs, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")  # a job of one task starts its own processes
    process = run_command("train", discs, *SMALL_RUN, "--devices", 2, "--time", "2s", "-o", tmp_path, timeout=300)
    assert process.stdout.count("Wrote") == 1 and "8 a step" in process.stderr
    assert read_model_info(tmp_path / "model.safetensors").training.method.endswith("steps of 8 frames at 64 pixels")
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())


@pytest.mark.parametrize("limit_bytes", [1500, 100_000], ids=["event-file", "checkpoint"])
def test_write_failure_is_reported_and_resumable(run_command, run_command_in_process, discs, tmp_path, limit_bytes):
    """A file size limit makes writes fail as a full disk does."""
    resource = pytest.importorskip("resource")
    arguments = "train", discs, *SMALL_RUN, "--steps", 12, "-o", tmp_path
    process = run_command(
        *arguments, expected_status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, [limit_bytes] * 2)
    )
    assert f"Cannot write to {tmp_path}" in process.stderr and not list(tmp_path.glob(".partial*"))
    run_command_in_process(*arguments, "--resume")
    assert load_checkpoint(RunDirectory(tmp_path).checkpoint).state.step == 12


@pytest.mark.slow
def test_two_processes_average_their_gradients(run_command, discs, tmp_path):
    """The first process of two draws the same first batch as a lone one, so only the second can change its step."""
    weights = []
    for name, devices in (("alone", 1), ("again", 1), ("pair", 2)):
        run_command("train", discs, *SMALL_RUN, "--devices", devices, "--steps", 1, "-o", tmp_path / name, timeout=300)
        weights.append(load_file(tmp_path / name / "model.safetensors")["encoder.conv_stem.weight"])
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--time", "10"), "10m"), (("--time", "1m", "--steps", 5), "only one"), (("--config", "lit"), "'lite'")],
)
def test_usage_error_exits_with_2(run_command, tmp_path, options, message):
    assert message in run_command("train", tmp_path, "-o", tmp_path / "run", *options, expected_status=2).stderr


def compute_best_constant_dice(dataset, run):
    """The best mean Dice of one constant mask on the validation frames, which a trained network must exceed."""
    with (run / "split.csv").open() as file:
        names = {row["frame"] for row in csv.DictReader(file) if row["side"] == "validation"}
    samples = [sample for sample in open_dataset(dataset).samples if sample.name in names]
    masks = np.stack([resize_image(sample.read_mask() * np.uint8(255), 64, 64) > 127 for sample in samples])
    constant_masks = (masks.mean(0) > level for level in np.arange(0.05, 0.6, 0.05))
    return max(
        (2 * (masks & constant).sum((1, 2)) / (masks.sum((1, 2)) + constant.sum())).mean()
        for constant in constant_masks
    )


SMALL_ENCODER = "--encoder test_efficientnet --set optimiser.encoder_rate=1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("lite", f"{SMALL_ENCODER} --set network.width=32"),
        ("large", f"{SMALL_ENCODER} --set optimiser.layer_decay=1"),
        ("endocaver", f"{SMALL_ENCODER} --set validation.degraded=false"),
        ("pfnet", f"{SMALL_ENCODER} --set data.scales=[1]"),
    ],
    ids=["lite", "large", "endocaver", "pfnet"],
)
def test_each_network_learns(run_command_in_process, write_disc_dataset, tmp_path, model, options):
    dataset, run = write_disc_dataset(tmp_path / "discs", 40), tmp_path / "run"
    common_options = "--steps 80 --validation-share 0.3 --set optimiser.learning_rate=3e-3"
    run_command_in_process(
        "train", dataset, "-o", run, "--model", model, *SMALL_RUN, *f"{common_options} {options}".split()
    )
    dice = read_model_info(run / "model.safetensors").training.validation["dice"]
    assert dice > compute_best_constant_dice(dataset, run) + 0.15
