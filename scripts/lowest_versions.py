"""Print a pip constraints file that pins each of the base install's dependencies to its declared lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"]:
    if requirement.count(">=") != 1:
        raise SystemExit(f"pyproject.toml: the dependency {requirement!r} needs one lower bound, written with >=")
    print(requirement.replace(">=", "=="))
