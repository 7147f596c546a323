"""Model metadata, the registry of architectures, and the lookup of model files. Nothing here imports torch."""

from endolens.core.exports import create_lazy_getattr

_MODULES = {
    "ArchitectureSpec": "architectures",
    "ClassSpec": "info",
    "ModelInfo": "info",
    "TrainingInfo": "info",
    "get_architecture": "architectures",
    "list_architectures": "architectures",
    "locate_model": "locate",
    "read_model_info": "header",
}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
