"""A version 1 checkpoint with Muon's state, parent models and a removed option."""

import pytest

pytestmark = pytest.mark.extras

TRAINING_OPTIONS = (
    *("--init", "interrupted-run", "--teacher", "interrupted-run", "--batch-size", 4, "--steps", 8, "--device", "cpu"),
    *("--validation-share", 0.25, "--set", "optimiser.method=muon", "--set", "optimiser.encoder_rate=0"),
    *("--set", "loss.empty_peak_weight=0.001", "--set", "validation.checks=1", "--set", "machine.precision=float32"),
)
RELEASED_MASK_LOSSES = [0.53255, 0.52766, 0.94435, 0.59891]
"""Steps 5 to 8, when the release that wrote the checkpoint finished the run."""


def test_muon_checkpoint_resumes_with_its_momentum(stored, run_command_in_process, capsys):
    from endolens.training.checkpoint import load_checkpoint

    run_command_in_process("train", "discs", "-o", "muon-run", *TRAINING_OPTIONS, "--resume")
    messages = capsys.readouterr().err
    assert "Resuming after step 4" in messages and "loss.empty_peak_weight was removed" in messages
    losses = load_checkpoint(stored / "muon-run/checkpoint.pt").state.losses
    assert [row["mask"] for row in losses[4:]] == pytest.approx(RELEASED_MASK_LOSSES, abs=3e-4)


def test_changed_teacher_is_refused(stored, run_command_in_process):
    run_command_in_process("train", "discs", "-o", "other", "--init", "interrupted-run", "--steps", 1)
    with pytest.raises(ValueError, match=r"teacher\.method was"):
        run_command_in_process("train", "discs", "-o", "muon-run", *TRAINING_OPTIONS, "--teacher", "other", "--resume")
