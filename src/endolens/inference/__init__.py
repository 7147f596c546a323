"""The predictor, its runtimes, the scene classifier and the stages that process a video's frames in order."""

from endolens.core.exports import create_lazy_getattr

_MODULES = {"Predictor": "predictor", "classify_scene": "scenes", "load": "predictor", "outline_box": "box_prompt"}
_MODULES |= {"propagate_outline": "video.propagation"}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
