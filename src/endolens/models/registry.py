"""Building a network from its name in the registry, `endolens.modelfile.architectures`."""

from collections.abc import Mapping
from typing import Any

from endolens.core.errors import UsageError
from endolens.core.validation import validate_model
from endolens.modelfile.architectures import get_architecture
from endolens.modelfile.info import MAX_CLASS_COUNT
from endolens.models.network import Network
from endolens.models.plugin import PluginNetwork, create_options_type


def build(architecture: str, options: Mapping[str, Any] | None = None, class_count: int = 1) -> Network:
    """Return a network with random weights. Nothing is downloaded.

    Args:
        architecture: The name of a built-in architecture or of a plug-in.
        options: The options that differ from the architecture's defaults.
        class_count: The number of channels in the logits.
    """
    if not 1 <= class_count <= MAX_CLASS_COUNT:
        raise UsageError(f"class_count must be from 1 to {MAX_CLASS_COUNT}, got {class_count}.")
    factory, options = get_architecture(architecture).load_factory(), dict(options or {})
    if isinstance(factory, type) and issubclass(factory, Network):
        return factory(validate_model(factory.options_type, options), class_count)
    options_type = create_options_type(architecture, factory)
    return PluginNetwork(architecture, factory, validate_model(options_type, options), class_count)
