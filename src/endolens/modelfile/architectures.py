"""The registry of architectures: the built-in ones and plug-ins. Listing them imports neither torch nor a plug-in.

A model file stores only an architecture's name. Code is imported only from this registry.
"""

import logging
import os
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from endolens.core.errors import EndolensError, UsageError, make_unknown_name_error

ENTRY_POINT_GROUP = "endolens.architectures"
BUNDLED_MODELS = {
    "fast": "choose it for speed",
    "lite": "the default; choose it for sensitivity in real time",
    "large": "choose it for accuracy; masks only, and not in real time on a CPU",
    "endocaver": "the EndoCaver paper's network, for studying that paper",
}
"""The purpose of each trained model that ships in the package."""


class NetworkCost(NamedTuple):
    """The size of a network, and its multiply-adds for one frame of `input_size` pixels square."""

    parameters: int
    gmac: float
    input_size: int


@dataclass(frozen=True)
class ArchitectureSpec:
    """One entry of the registry."""

    name: str
    factory: str | Callable[..., Any]
    """What builds the network, or its import path as `module:attribute`."""
    description: str
    preset: str = "default"
    """The preset's name or TOML path that training starts from."""
    default_cost: NetworkCost | None = None
    """Listed by `endolens models` for a built-in architecture with no bundled weights."""

    def load_factory(self) -> Callable[..., Any]:
        """Import and return the factory, or raise `EndolensError`."""
        try:
            return pkgutil.resolve_name(self.factory) if isinstance(self.factory, str) else self.factory
        except Exception as error:  # importing a plug-in runs its code, which can raise anything
            raise EndolensError(
                f"The architecture {self.name!r} failed to load from {self.factory} ({type(error).__name__}: {error}). "
                "Repair or reinstall its package."
            ) from error


BUILT_IN_ARCHITECTURES = {
    name: ArchitectureSpec(name, f"endolens.models.{name}.network:{class_name}", description, name, cost)
    for name, class_name, description, cost in (
        ("lite", "Lite", "a mobile network that segments and restores", None),
        ("endocaver", "EndoCaver", "the EndoCaver paper's network", None),
        (
            "pfnet",
            "PFNet",
            "a reconstruction of the PFNet paper's network; masks only",
            NetworkCost(25_603_535, 14.37, 352),
        ),
        ("large", "Large", "DINOv2 with a convolutional head; masks only", None),
    )
}
_RESERVED_NAMES = {*BUILT_IN_ARCHITECTURES, *BUNDLED_MODELS}
_registered_plugins: dict[str, ArchitectureSpec] = {}


def register_architecture(
    name: str, factory: Callable[..., Any], *, description: str = "", preset: str | os.PathLike[str] = "default"
) -> None:
    """Register a plug-in network in this process. It replaces an earlier plug-in of the same name.

    Args:
        name: The name for `--model` and for model files: letters, digits, `_` and `-`.
        factory: A function or class that returns a `torch.nn.Module`, which maps RGB in 0..1, (B, 3, H, W), to logits
            (B, class_count, h, w). It is given `class_count` and `pretrained` if it has those parameters. Its other
            parameters are the network's options.
        description: One line for `endolens models`.
        preset: The preset's name or TOML path that training starts from.
    """
    if name in _RESERVED_NAMES or not re.fullmatch(r"\w[\w-]*", name):
        raise UsageError(f"name must be letters, digits, _ and -, and not that of a built-in model, got {name!r}.")
    if not callable(factory):
        raise UsageError(f"factory must be a function or class that returns a torch.nn.Module, got {factory!r}.")
    _registered_plugins[name] = ArchitectureSpec(name, factory, description or "a plug-in", os.fspath(preset))


def list_architectures() -> dict[str, ArchitectureSpec]:
    """Return the built-in, installed and registered architectures by name."""
    architectures = dict(BUILT_IN_ARCHITECTURES)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        package = entry_point.dist.name if entry_point.dist else entry_point.value
        if (name := entry_point.name) in _RESERVED_NAMES or name in architectures:
            logging.getLogger(__name__).warning("Ignoring the architecture %r of %s: the name is taken.", name, package)
        else:
            architectures[name] = ArchitectureSpec(name, entry_point.value, f"a plug-in from the package {package}")
    return architectures | _registered_plugins


def get_architecture(name: str) -> ArchitectureSpec:
    """Return the architecture `name`, or raise `UsageError`."""
    architectures = BUILT_IN_ARCHITECTURES if name in BUILT_IN_ARCHITECTURES else list_architectures()
    if name not in architectures:
        error = make_unknown_name_error("model", name, architectures)
        raise UsageError(f"{error} If {name!r} is a plug-in, install its package or call register_architecture.")
    return architectures[name]
