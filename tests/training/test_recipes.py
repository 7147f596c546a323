"""The files in recipes/, and their commands in docs/how-to/reproducing.md."""

import subprocess
from pathlib import Path

import pytest
from manual import ROOT, read_shell_lines

from endolens.modelfile.header import read_model_info
from endolens.modelfile.locate import locate_model
from endolens.training import Trainer
from endolens.training.checkpoint import load_checkpoint
from endolens.training.config.loading import build_recipe, drop_removed_keys, read_config

RECIPE_PATHS = sorted(
    path.relative_to(ROOT) for pattern in ("*.toml", "cpu/*.toml") for path in (ROOT / "recipes").glob(pattern)
)


def get_arguments(recipe_path):
    """The arguments of the one command that uses the recipe, as bash expands them."""
    (line,) = (
        line for line in read_shell_lines(ROOT / "docs/how-to/reproducing.md") if f"{recipe_path} " in f"{line} "
    )
    return subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], text=True).split()[1:]


@pytest.mark.parametrize("path", RECIPE_PATHS, ids=str)
def test_each_recipe_is_complete_and_has_a_valid_command(path, run_command_in_process, monkeypatch):
    jobs = []
    monkeypatch.setattr(Trainer, "fit", lambda trainer: jobs.append(trainer.job))
    monkeypatch.chdir(ROOT)
    run_command_in_process(*get_arguments(path))
    (job,) = jobs
    recipe = build_recipe(job.overrides)
    assert set(recipe.data.weights) <= {dataset.name for dataset in (*job.datasets, *job.unlabelled)}
    assert job.teacher or not recipe.loss.cache_teacher
    architecture = job.model or next((name for name in ("endocaver", "large") if name in job.init), "lite")
    conditions = ["init"] * bool(job.init) + ["scratch_with_teacher"] * bool(job.from_scratch and job.teacher)
    preset = read_config(architecture, conditions) | {"network": {}}
    assert build_recipe([preset, *job.overrides]) == recipe, "the recipe depends on a preset"


def test_the_endocaver_recipe_matches_the_bundled_model():
    stored = drop_removed_keys(read_model_info(locate_model("endocaver", for_torch=True)).training.recipe)
    layers = stored, read_config(ROOT / "recipes/cpu/endocaver-224.toml")
    expected, actual = (build_recipe([layer | {"network": {}}]) for layer in layers)
    assert actual == expected


def test_the_endocaver_recipe_trains(write_disc_dataset, run_command_in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipes").symlink_to(ROOT / "recipes")
    arguments = get_arguments("recipes/endocaver.toml")
    for seed, name in enumerate(argument for argument in arguments if argument.startswith("data/")):
        write_disc_dataset(Path(name), 2, seed=seed, masks=not name.endswith("-polyps"))
    small = "--teacher", "lite", "--set", "loss.teacher_size=64", "--size", 64, "--batch-size", 4, "--steps", 1
    run_command_in_process(*arguments, *small)
    checkpoint = load_checkpoint(Path("runs/endocaver/checkpoint.pt"))
    assert checkpoint.learner["objective"]["adapter.weight"].shape[0] == 64 and checkpoint.learner["muon"]
    terms = checkpoint.state.losses[-1]
    assert all(terms[name] > 0 for name in ("mask", "teacher_mask", "teacher_features", "restoration", "peaks"))
