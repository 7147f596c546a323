"""Outline polyps and clear fog, blur and glare in endoscopic images and video. For research only."""

import os
from typing import TYPE_CHECKING

from endolens.core.errors import EndolensError
from endolens.core.exports import create_lazy_getattr

# ONNX Runtime reports usage over the network unless this is set before its import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from endolens.inference.predictor import Predictor, load
    from endolens.modelfile.architectures import register_architecture
    from endolens.results.findings import Finding
    from endolens.results.result import Result
    from endolens.workflows.train import train

__version__ = "0.1.0"
__all__ = ["EndolensError", "Finding", "Predictor", "Result", "load", "register_architecture", "train"]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "Finding": "results.findings",
        "Predictor": "inference.predictor",
        "Result": "results.result",
        "load": "inference.predictor",
        "register_architecture": "modelfile.architectures",
        "train": "workflows.train",
    },
)
