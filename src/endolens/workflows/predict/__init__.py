"""`endolens predict`: a batch of stills and videos, processed into one output directory."""

from endolens.core.exports import create_lazy_getattr

__all__ = ["BatchSettings", "run_batch"]
__getattr__ = create_lazy_getattr(__name__, {"BatchSettings": "settings", "run_batch": "run"})
