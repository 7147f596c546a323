import tomllib
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endolens.core.errors import UsageError
from endolens.degradation import recipes
from endolens.training.config.loading import PRESET_DIRECTORY, build_recipe, parse_setting, read_config, to_toml
from endolens.training.config.recipe import DataSettings, DegradationSettings, LossSettings, Recipe, parse_length
from endolens.training.data import augmentation as augment
from endolens.training.losses import terms as losses

KEYS = [
    (section, key)
    for section, field in Recipe.model_fields.items()
    for key in getattr(field.annotation, "model_fields", ())
]


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml")))
def test_preset_round_trips_through_toml(name):
    recipe = build_recipe([read_config(name), {"data": {"weights": {'a "b"/é😀': 2}}, "network": {"gam": False}}])
    assert build_recipe([tomllib.loads(to_toml(recipe))]) == recipe


def test_paper_presets_match_the_papers():
    endocaver, pfnet = (build_recipe([read_config(name)]) for name in ("endocaver", "pfnet"))
    assert (endocaver.data.input_sizes, endocaver.loss.mask, endocaver.loss.restoration) == ([224], "dice", "mse")
    assert not endocaver.data.crop and not pfnet.data.crop
    assert (endocaver.optimiser.weight_decay, endocaver.schedule.length) == (0, "3000 epochs")
    assert (pfnet.data.input_sizes, pfnet.data.augment, pfnet.optimiser.clip_value) == ([256, 352, 448], "none", 0.5)


def test_every_choice_exists_and_every_key_is_documented():
    assert set(get_args(get_type_hints(DataSettings)["augment"])) == set(augment.AUGMENTATIONS)
    assert set(get_args(get_type_hints(DegradationSettings)["recipe"])) == set(recipes.RECIPES)
    assert set(get_args(get_type_hints(LossSettings)["mask"])) == set(losses.MASK_LOSSES)
    page = (Path(__file__).parents[2] / "docs/reference/recipes.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"`{'.'.join(key)}`" not in page] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimiser.learning_rat=0.1", "Did you mean 'optimiser.learning_rate'"),
        ("optimizer.learning_rate=0.1", "Did you mean 'optimiser'"),
        ("batch_size=4", "Did you mean 'schedule.batch_size'"),
        ("loss.locos=rsing", "'off', 'rising'"),
        ("schedule.batch_size=4.5", "valid integer"),
        ("schedule.batch_size=true", "valid integer"),
        ("optimiser.learning_rate=0,1", "valid number"),
        ("optimiser.learning_rate=nan", "than or equal to"),
        ("data.scales=[]", "at least 1 item"),
        ("data=3", "data: .*valid dictionary"),
        ("schedule.length=soon", "10m"),
        ("seed", "section.key=value"),
    ],
)
def test_invalid_setting_error_names_the_fix(setting, message):
    with pytest.raises(UsageError, match=message):
        build_recipe([parse_setting(setting)])


@pytest.mark.parametrize(
    "text",
    ["seed = " + "[" * 5000 + "]" * 5000, "seed = " + "{a = " * 5000 + "1" + "}" * 5000, "network" + ".a" * 900 + "=1"],
    ids=["arrays", "inline-tables", "dotted-keys"],
)
def test_deeply_nested_toml_is_refused(text, tmp_path):
    (path := tmp_path / "deep.toml").write_text(text)
    with pytest.raises(UsageError, match=r"deep\.toml: .*nested"):
        read_config(path)
    with pytest.raises(UsageError, match="nested"):
        parse_setting(text)


def test_extends_takes_a_preset_or_a_relative_path(tmp_path):
    (tmp_path / "parent.toml").write_text('extends = "endocaver-released"\nseed = 1\ndata.size = 96')
    (tmp_path / "child.toml").write_text('extends = "parent.toml"\nseed = 2')
    recipe = build_recipe([read_config(tmp_path / "child.toml")])
    assert (recipe.seed, recipe.data.size, recipe.loss.mask, recipe.data.augment) == (2, 96, "bce-dice", "paper")


@pytest.mark.parametrize(
    ("parent", "message"),
    [('"a.toml"', "cycle"), ('"lit"', "Did you mean 'lite'"), ('"b.toml"', "no such"), ("3", "'3'")],
)
def test_invalid_extends_is_refused(tmp_path, parent, message):
    (tmp_path / "a.toml").write_text(f"extends = {parent}")
    with pytest.raises(UsageError, match=rf"a\.toml: .*{message}"):
        read_config(tmp_path / "a.toml")


def test_overlays_apply_only_under_their_condition():
    def get_length(*arguments):
        return read_config(*arguments)["schedule"]["length"]

    assert get_length("pfnet") == "100 epochs" and get_length("pfnet", ["init"]) == "50 epochs"
    assert get_length("pfnet", ["scratch_with_teacher"]) == "200 epochs"
    assert read_config("large", ["scratch_with_teacher"]) == read_config("large")


def test_removed_keys_are_dropped_with_a_warning_if_enabled(tmp_path, caplog):
    (tmp_path / "old.toml").write_text("[loss]\nempty_peak_weight = 0.1\ncopy_teacher = false\nmask_weight = 2")
    assert read_config(tmp_path / "old.toml") == {"loss": {"mask_weight": 2}}
    assert "empty_peak_weight" in caplog.text and "copy_teacher" not in caplog.text


def test_later_layers_win_key_by_key():
    recipe = build_recipe(
        [read_config("lite"), parse_setting("schedule.length=10m"), parse_setting("data.weights.a=2")]
    )
    assert (recipe.schedule.length, recipe.schedule.batch_size, recipe.data.weights) == ("10m", 64, {"a": 2})


def test_bom_and_crlf_are_accepted(tmp_path):
    path, text = tmp_path / "custom.toml", (PRESET_DIRECTORY / "lite.toml").read_text().replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_config(path) == read_config("lite")
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(UsageError, match=r"custom\.toml.*UTF-8"):
        read_config(path)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 Hours", 5400)])
def test_parse_length_converts_to_seconds(text, seconds):
    assert parse_length(text) == (seconds, "seconds")


@pytest.mark.parametrize("text", ["", "10", "0m", "-5m", "10ms", "1.5 steps", "ten minutes"])
def test_invalid_length_is_refused(text):
    with pytest.raises(UsageError):
        parse_length(text)


scalars = st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.dates()
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(st.text(max_size=3), scalars, max_size=2)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(KEYS), values)
def test_any_value_is_preserved_or_refused_by_key(key, value):
    section, name = key
    try:
        recipe = build_recipe([{section: {name: value}}])
    except UsageError as error:
        assert name in str(error)
        return
    assert getattr(getattr(recipe, section), name) == value
    assert build_recipe([tomllib.loads(to_toml(recipe))]) == recipe
