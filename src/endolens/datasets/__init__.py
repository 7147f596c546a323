"""Datasets of images and masks: discovery, annotation formats, validation, splits and near-duplicate detection."""

from endolens.core.exports import create_lazy_getattr

_MODULES = dict.fromkeys(("Dataset", "Sample", "open_dataset", "open_datasets"), "folder")
_MODULES |= {"DatasetError": "errors", "check_datasets": "checks", "split": "splits"}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
