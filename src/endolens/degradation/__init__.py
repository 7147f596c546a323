"""Synthetic blur, fog and glare. `draw` samples parameters on the CPU, and `apply.apply` runs them on any device."""

from endolens.core.exports import create_lazy_getattr

_MODULES = {"Degradation": "parameters", "degrade_pixels": "arrays", "draw": "recipes"}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
