"""The networks, one package each, over shared encoders and blocks. They need the [train] extra."""

from endolens.core.exports import create_lazy_getattr

__all__ = ["Network", "build", "describe", "load_network", "save_network"]
__getattr__ = create_lazy_getattr(
    __name__,
    {"Network": "network", "build": "registry"}
    | dict.fromkeys(("describe", "load_network", "save_network"), "storage"),
)
