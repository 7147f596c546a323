"""Rules for the source tree that ruff and import-linter do not check."""

import ast
import importlib
from collections import defaultdict
from pathlib import Path

import pytest
from manual import ROOT

import endolens

SOURCE_DIRECTORY = Path(endolens.__file__).parent
PACKAGE_DIRECTORIES = sorted(path.parent for path in SOURCE_DIRECTORY.rglob("__init__.py"))
MAX_MODULE_COUNT = 13


def test_class_names_are_unique():
    paths_by_name = defaultdict(list)
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name.lstrip("_")].append(path.relative_to(SOURCE_DIRECTORY))
    assert "Predictor" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_packages_have_few_modules():
    counts = {path: len({*path.glob("*.py")} - {path / "__init__.py"}) for path in PACKAGE_DIRECTORIES}
    assert counts[SOURCE_DIRECTORY / "media"] > 0
    assert {path: count for path, count in counts.items() if count > MAX_MODULE_COUNT} == {}


@pytest.mark.extras
def test_public_names_can_be_imported():
    """A lazy export is a string, so no linter notices when its module or name changes."""
    missing_names = []
    for path in PACKAGE_DIRECTORIES:
        package = importlib.import_module(".".join(path.relative_to(SOURCE_DIRECTORY.parent).parts))
        names = getattr(package, "__all__", ())
        missing_names += [f"{package.__name__}.{name}" for name in names if not hasattr(package, name)]
    assert missing_names == []


@pytest.mark.extras
@pytest.mark.parametrize("directory", ["benchmarks", "recipes", "scripts"])
def test_scripts_import_names_that_exist(directory):
    """Most of these scripts need real data or a GPU, so no other test runs them."""
    nodes = [node for path in (ROOT / directory).rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("endolens")]
    assert imports
    for node in imports:
        exec(ast.unparse(node), {})
