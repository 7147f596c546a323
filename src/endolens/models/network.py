"""The base classes of networks and of their options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from endolens.core.errors import UsageError
from endolens.core.validation import FrozenModel
from endolens.modelfile.info import MAX_INPUT_SIZE
from endolens.models.blocks import resize_like


class NetworkOptions(FrozenModel):
    """The base class of an architecture's options. They come from recipes and model files, so types are strict."""

    model_config = ConfigDict(strict=True)


class NetworkOutputs(NamedTuple):
    """The outputs of `Network.forward`."""

    logits: Tensor
    """(B, C, H, W), float32, with a channel for each class. Classes can overlap, so each takes its own sigmoid."""
    restored: Tensor | None
    """(B, 3, H, W), float32, about 0 to 1 and not clipped. None from a network that only makes masks."""
    features: Tensor | None
    """(B, feature_width, h, w): the map that distillation compares. None if `feature_width` is 0."""
    presence: Tensor | None = None
    """(B, C, h, w), float32 logits from a `PresenceHead`. None from a network without one."""


class Network(nn.Module):
    """Takes RGB from 0 to 1, shaped (B, 3, H, W), and returns `NetworkOutputs`. It normalises its own input."""

    options_type: type[NetworkOptions] = NetworkOptions
    options: Any
    """The `NetworkOptions` that this network was built from."""
    encoder: nn.Module
    feature_width: int
    restores: bool
    input_size: int
    """The default width and height for training."""
    size_multiple = 32
    memory_format = torch.channels_last
    """The layout to convert its weights to."""

    def __init__(self, options: Any = None, class_count: int = 1) -> None:
        super().__init__()
        self.options, self.class_count = options, class_count
        self.presence: nn.Module | None = None

    @property
    def pretrained_source(self) -> str | None:
        """What training starts from by default, for messages. None for random weights."""
        return f"the encoder {self.options.encoder}"

    def build_variant(self, class_count: int) -> "Network":
        """Return a network with the same options, `class_count` classes and random weights."""
        return type(self)(self.options, class_count)

    def load_initial_weights(self, source: "Network", source_indices: Sequence[int | None] | None = None) -> None:
        """Copy the weights of `source`, which may have other classes. Its presence head is dropped if this has none.

        Args:
            source: A network with the same architecture and options.
            source_indices: For each class, the index of the class of `source` that it starts from, or None for the
                mean of all of them. By default, the same index if the class counts are equal, and otherwise None.

        Raises:
            RuntimeError: If any other tensor is missing, unexpected or of another shape.
        """
        state = source.state_dict()
        if self.presence is None:
            state = {key: tensor for key, tensor in state.items() if not key.startswith("presence.")}
        same_indices = list(range(source.class_count))
        if source_indices is None:
            source_indices = same_indices if source.class_count == self.class_count else [None] * self.class_count
        if list(source_indices) != same_indices:
            for key, axis in self._find_class_axes().items():
                if key in state:  # load_state_dict reports a missing one
                    state[key] = _select_classes(state[key], axis, source.class_count, source_indices)
        self.load_state_dict(state)

    def _find_class_axes(self) -> dict[str, int]:
        """Return the key and the axis of each tensor whose shape depends on `class_count`."""
        with torch.random.fork_rng(devices=[]):
            variant_state = self.build_variant(self.class_count + 1).state_dict()
        return {
            key: axis
            for key, tensor in self.state_dict().items()
            for axis in range(tensor.ndim)
            if tensor.shape[axis] != variant_state[key].shape[axis]
        }

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        """Compute the outputs for `image` (B, 3, H, W). The logits may have any height and width."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> NetworkOutputs:
        self.check_input_size(*image.shape[2:])
        outputs = self.compute_outputs(image)
        if outputs.logits.shape[2:] == image.shape[2:]:
            return outputs
        return outputs._replace(logits=resize_like(outputs.logits, image))

    def compute_mask(self, image: Tensor) -> NetworkOutputs:
        """`compute_outputs` without `restored`. A subclass overrides this to skip the restoration layers."""
        return self.compute_outputs(image)._replace(restored=None)

    def compute_named_outputs(self, image: Tensor, restore: bool = True) -> dict[str, Tensor]:
        """Return `logits` at their own size and, if the network has them, `restored` (0 to 1) and `presence`."""
        self.check_input_size(*image.shape[2:])
        logits, restored, _, presence = self.compute_outputs(image) if restore else self.compute_mask(image)
        restored = None if restored is None else restored.clamp(0, 1)
        outputs = {"logits": logits, "restored": restored, "presence": presence}
        return {name: output for name, output in outputs.items() if output is not None}

    def set_input_size(self, size: int) -> None:
        """Prepare for inputs of `size` pixels square. Only a network that resizes its input has to override this."""
        self.check_input_size(size)

    def check_input_size(self, *sizes: int) -> None:
        """Raise `UsageError`, with the nearest valid size, if this network cannot take one of `sizes`."""
        for size in sizes:
            require_multiple("The input size", size, self.size_multiple, MAX_INPUT_SIZE)


def _select_classes(tensor: Tensor, axis: int, class_count: int, indices: Sequence[int | None]) -> Tensor:
    """Return the slices of `tensor` along `axis` for the classes `indices`. None selects their mean."""
    slices = tensor.unflatten(axis, (class_count, -1))
    return torch.cat([slices.mean(axis) if index is None else slices.select(axis, index) for index in indices], axis)


def require_multiple(name: str, value: int, step: int, maximum: int) -> None:
    """Raise `UsageError` unless `value` is a positive multiple of `step`, up to `maximum`."""
    nearest = min(max(step, (value + step // 2) // step * step), maximum)
    if value != nearest:
        rule = f"a multiple of {step}" if step > 1 else "at least 1"
        raise UsageError(
            f"{name} must be {rule} and at most {maximum}, not {value}. The nearest valid one is {nearest}."
        )
