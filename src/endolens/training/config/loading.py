"""From TOML presets, users' files and single settings to a validated `Recipe`."""

import json
import logging
import tomllib
from collections.abc import Collection, Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from endolens.core.errors import UsageError, make_unknown_name_error
from endolens.core.validation import FrozenModel, validate_model
from endolens.training.config.recipe import Recipe

Config = dict[str, Any]
"""Part of a recipe, as nested dictionaries."""
PRESET_DIRECTORY = Path(__file__).parent / "presets"
MAX_NESTING_DEPTH = 8
REMOVED_LOSS_KEYS = ("empty_peak_weight", "copy_teacher")
"""Recipes that version 0.1 wrote name these."""


class _Overlays(FrozenModel):
    """The `[overlays]` table: the preset to merge on top under each condition."""

    init: str | None = None
    scratch_with_teacher: str | None = None


def read_config(source: str | Path, conditions: Collection[str] = (), _children: tuple[Path, ...] = ()) -> Config:
    """Return the validated settings of a TOML file, merged over those of the parent that its `extends` names.

    Args:
        source: A preset's name, or a path. A path in `extends` is relative to the file that names it.
        conditions: The keys of the file's `[overlays]` table that hold. The presets that they name are merged on top.
    """
    presets = {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("*.toml"))}
    path = presets[str(source)] if source in presets else (_children[-1].parent if _children else Path()) / source
    if not path.is_file():
        if path.suffix or len(Path(source).parts) > 1:
            raise UsageError(f"{path}: no such configuration file")
        raise make_unknown_name_error("preset", str(source), presets)
    if any(map(path.samefile, _children)):
        raise UsageError(f"`extends` forms a cycle through {path}.")
    try:
        config = _parse_toml(path.read_text(encoding="utf-8-sig"))
        parents = [read_config(str(config.pop("extends")), (), (*_children, path))] if "extends" in config else []
        overlays = validate_model(_Overlays, config.pop("overlays", {})).model_dump(exclude_none=True)
        build_recipe([config])
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: TOML must be UTF-8 text; save it with that encoding") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
    return reduce(
        _merge_configs, [*parents, config, *(read_config(overlays[key]) for key in overlays if key in conditions)]
    )


def parse_setting(text: str) -> Config:
    """Parse `section.key=value`. A string value needs no quotes."""
    key, equals, value = text.partition("=")
    for literal in (value, json.dumps(value.strip(), ensure_ascii=False)) if equals else ():
        try:
            return _parse_toml(f"{key} = {literal}")
        except tomllib.TOMLDecodeError:
            continue
    raise UsageError(f"{text!r} is not a setting. Write it as section.key=value, such as schedule.batch_size=8.")


def build_recipe(layers: Iterable[Config]) -> Recipe:
    """Merge and validate `layers`. Later layers win, key by key."""
    return validate_model(Recipe, reduce(_merge_configs, layers, Config()))


def drop_removed_keys(config: Config) -> Config:
    """Delete `REMOVED_LOSS_KEYS` from `config`, with a warning for each that is enabled, and return `config`."""
    for key in REMOVED_LOSS_KEYS:
        if isinstance(config.get("loss"), dict) and config["loss"].pop(key, None):
            logging.getLogger(__name__).warning("Warning: loss.%s was removed, and has no effect.", key)
    return config


def to_toml(recipe: Recipe) -> str:
    """Return every setting of `recipe` as text that `read_config` reads back."""

    def format_value(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{format_value(key)} = {format_value(item)}" for key, item in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    def format_table(table: Config) -> str:
        return "".join(f"{key} = {format_value(value)}\n" for key, value in table.items() if value is not None)

    sections = recipe.model_dump(exclude={"seed"}).items()
    return f"seed = {recipe.seed}\n" + "".join(f"\n[{name}]\n{format_table(table)}" for name, table in sections)


def _parse_toml(text: str) -> Config:
    """The depth limit keeps merging, validation and error messages within Python's recursion limit."""
    message = f"Tables and arrays are nested more than {MAX_NESTING_DEPTH} levels deep. A recipe needs three at most."
    try:
        config = tomllib.loads(text)
    except RecursionError:
        raise UsageError(message) from None
    values: list[Any] = [config]
    for _ in range(MAX_NESTING_DEPTH + 1):
        children = (list(value.values()) if isinstance(value, dict) else value for value in values)
        values = [value for child in children if isinstance(child, list) for value in child]
    if values:
        raise UsageError(message)
    return drop_removed_keys(config)


def _merge_configs(old: Config, new: Config) -> Config:
    return old | {
        key: _merge_configs(old[key], value) if isinstance(value, dict) and isinstance(old.get(key), dict) else value
        for key, value in new.items()
    }
