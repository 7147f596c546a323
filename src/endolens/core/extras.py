"""Optional dependencies, and the error for a missing one."""

from importlib.util import find_spec

from endolens.core.errors import EndolensError

_MODULES = {"train": ("torch", "timm", "lightning"), "cluster": ("ray",)}


def has_extra(extra: str) -> bool:
    """Return whether the packages of `extra` ("train" or "cluster") are installed."""
    return all(find_spec(module) for module in _MODULES[extra])


def require_extra(extra: str, purpose: str) -> None:
    """Raise EndolensError, which names `purpose` and the install command, unless `extra` is installed."""
    if not has_extra(extra):
        raise EndolensError(f'{purpose} needs the [{extra}] extra. In the endolens directory: pip install ".[{extra}]"')
