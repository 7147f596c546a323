"""Lazy exports for a package's `__init__.py`, so that importing the package loads no numerical library."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def create_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each public name on first use.

    Args:
        package: The package's `__name__`.
        modules: For each public name, the module that defines it, relative to `package`.
    """

    def import_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return import_attribute
