"""Version 1 of each stored format opens and gives the results that it gave when it was written."""

import json
import tomllib

import numpy as np
import pytest
from clips import read_csv

import endolens
from endolens.media.images import read_image

TRAINING_OPTIONS = (
    *("--from-scratch", "--encoder", "test_efficientnet", "--size", 64, "--batch-size", 4, "--steps", 44),
    *("--validation-share", 0.25, "--device", "cpu", "--set", "network.width=32"),
    *("--set", "network.attention_blocks=1", "--set", "network.detail_blocks=1", "--set", "validation.checks=2"),
    *("--set", "machine.checkpoint_seconds=0", "--set", "machine.precision=float32"),
    *("--set", "optimiser.learning_rate=0.01"),
)


@pytest.mark.parametrize(
    "name", ["model.onnx", pytest.param("interrupted-run/model.safetensors", marks=pytest.mark.extras)]
)
def test_model_file_gives_the_stored_outputs(stored, name):
    predictor, expected = endolens.load(name, device="cpu"), np.load("expected.npz")
    info, file_format = predictor.info, name.rpartition(".")[2]
    assert (info.architecture, info.target, info.input_size, info.training.data) == ("lite", "discs", 64, "discs (6)")
    outputs = predictor.runtime.run(expected["view"], restore=True, alone=True)
    np.testing.assert_allclose(outputs.logits[0], expected[f"{file_format}_logits"], atol=0.01)
    np.testing.assert_allclose(outputs.restoration_residual, expected[f"{file_format}_change"], atol=0.1)
    mask, truth = predictor("discs/images/patient0_0.png").mask, read_image(stored / "discs/masks/patient0_0.png")
    assert (mask == truth.any(axis=2)).mean() > 0.95 and mask.any()


@pytest.mark.extras
def test_checkpoint_resumes(stored, run_command_in_process, capsys):
    run_command_in_process("train", "discs", "-o", "interrupted-run", *TRAINING_OPTIONS, "--resume")
    assert "Resuming after step 41" in capsys.readouterr().err
    history = read_csv(stored / "interrupted-run/history.csv")
    assert [int(row["step"]) for row in history] == [22, 44]
    assert [float(row["dice"]) for row in history] == pytest.approx([0.829, 0.869], abs=0.03)


@pytest.mark.extras
def test_recipe_starts_a_run_with_the_same_settings(stored, run_command_in_process):
    recipe_path = stored / "interrupted-run/recipe.toml"
    run_command_in_process("train", "discs", "-o", "new", "--from-scratch", "--config", recipe_path, "--steps", 1)
    expected, actual = (tomllib.loads(path.read_text()) for path in (recipe_path, stored / "new/recipe.toml"))
    expected["schedule"]["length"] = "1 steps"
    for removed_option in ("empty_peak_weight", "copy_teacher"):  # these load, and are dropped
        del expected["loss"][removed_option]
    assert actual.pop("seed") == expected.pop("seed")
    for section, settings in expected.items():
        assert settings.items() <= actual[section].items()


def test_summaries_compare(stored, run_command_in_process):
    run_command_in_process("compare", "evaluation", "evaluation-strict", "-o", "new")
    expected, actual = ((stored / name / "table.md").read_text() for name in ("comparison", "new"))
    for dice in ("0.894", "0.913"):
        assert dice in expected and dice in actual


@pytest.mark.extras
def test_degradation_replays(stored, run_command_in_process):
    run_command_in_process("degrade", "discs", "-o", "new", "--replay", "degraded")
    frames = json.loads((stored / "degraded/degradation.json").read_text())["frames"]
    assert len(frames) == 8
    for name in frames:
        expected, actual = (read_image(stored / root / f"images/{name}.png") for root in ("degraded", "new"))
        assert np.abs(actual.astype(int) - expected).mean() < 0.5, name
