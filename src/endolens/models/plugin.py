"""The adapter that makes a `Network` of a plug-in's plain `nn.Module`. See docs/how-to/plug-in-networks.md."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, create_model
from torch import Tensor, nn

from endolens.core.errors import EndolensError, UsageError
from endolens.core.validation import FrozenModel
from endolens.models.network import Network, NetworkOutputs

SUPPLIED_ARGUMENTS = ("class_count", "pretrained")
"""The parameters of a factory that endolens sets. They are not options, so a model file cannot set them."""


class PluginOptions(FrozenModel):
    """The base class of a plug-in's options, whose annotations can be any type."""

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=False)


def create_options_type(name: str, factory: Callable[..., Any]) -> type[PluginOptions]:
    """Return a pydantic model with a field for each option of `factory`, the plug-in `name`."""
    with _name_plugin_errors(name, "has an unusable signature"):
        fields: dict[str, Any] = {
            parameter.name: (
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for parameter in filter(_is_option, inspect.signature(factory, eval_str=True).parameters.values())
        }
        return create_model("Options", __base__=PluginOptions, **fields)


def _is_option(parameter: inspect.Parameter) -> bool:
    """Return False for a supplied or variadic parameter, or one whose default, such as `nn.ReLU`, is not plain data."""
    if parameter.name in SUPPLIED_ARGUMENTS or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    return parameter.default is parameter.empty or isinstance(
        parameter.default, str | int | float | list | tuple | None
    )


class PluginNetwork(Network):
    """Wraps a module that maps RGB in 0..1, (B, 3, H, W), to logits (B, class_count, h, w)."""

    restores = False
    feature_width = 0
    input_size = 352
    memory_format = torch.contiguous_format  # a plug-in's `Tensor.view` can fail on channels_last

    def __init__(self, name: str, factory: Callable[..., Any], options: PluginOptions, class_count: int) -> None:
        super().__init__(options, class_count)
        self.name, self.factory = name, factory
        self.parameter_names = set(inspect.signature(factory).parameters)
        if class_count > 1 and "class_count" not in self.parameter_names:
            raise UsageError(f"The plug-in {name!r} needs a parameter class_count to output {class_count} classes.")
        with _name_plugin_errors(name, "has an option that a model file cannot store as JSON"):
            options.model_dump(mode="json")
        self.module = self._build_module(pretrained=False)
        self.size_multiple = getattr(self.module, "size_multiple", self.size_multiple)

    @property
    def encoder(self) -> nn.Module:  # type: ignore[override]
        """The module's child `encoder`, or a module with no parameters."""
        return dict(self.module.named_children()).get("encoder", nn.Identity())

    @property
    def pretrained_source(self) -> str | None:
        """What `load_pretrained_weights` loads, or None if the factory has no parameter `pretrained`."""
        return f"the pretrained weights of {self.name}" if "pretrained" in self.parameter_names else None

    def load_pretrained_weights(self) -> None:
        """Copy the weights of the module that the factory returns for `pretrained=True`, if it has that parameter."""
        if self.pretrained_source:
            self.module.load_state_dict(self._build_module(pretrained=True).state_dict())

    def build_variant(self, class_count: int) -> Network:
        return PluginNetwork(self.name, self.factory, self.options, class_count)

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        with _name_plugin_errors(self.name, "failed in its forward pass"):
            logits = self.module(image.contiguous())
        if not isinstance(logits, Tensor) or logits.ndim != 4 or logits.shape[1] != self.class_count:
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            expected = f"(B, {self.class_count}, h, w)"
            raise EndolensError(f"The plug-in {self.name!r} must return logits of shape {expected}, got {actual}.")
        return NetworkOutputs(logits.float(), None, None)

    def _build_module(self, *, pretrained: bool) -> nn.Module:
        supplied = dict(zip(SUPPLIED_ARGUMENTS, (self.class_count, pretrained), strict=True))
        arguments = {key: value for key, value in supplied.items() if key in self.parameter_names} | dict(self.options)
        advice = " with pretrained=True, which --from-scratch avoids" if pretrained else ""
        with _name_plugin_errors(self.name, f"failed to build its network{advice}"):
            if not isinstance(module := self.factory(**arguments), nn.Module):
                raise TypeError(f"the factory returned {type(module).__name__}, not a torch.nn.Module")
        return module


@contextmanager
def _name_plugin_errors(name: str, failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a plug-in's code can raise anything
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(frame for frame in frames[::-1] if not Path(frame.filename).is_relative_to(torch.__path__[0]))
        cause = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        raise EndolensError(f"The plug-in {name!r} {failure} ({cause}).") from error
