"""Resolving a model argument (a name, a run directory or a file) to a model file."""

import os
from pathlib import Path

from endolens.core.errors import EndolensError, FileError, make_unknown_name_error
from endolens.modelfile.architectures import BUNDLED_MODELS, list_architectures

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
INT8_GRAPHS = {"fast": BUNDLED_DIRECTORY / "fast.int8.onnx"}
"""The graphs with some 8-bit arithmetic that these bundled models use on a CPU."""
RUN_MODEL_FILENAME = "model.safetensors"
MODEL_SUFFIXES = (".onnx", ".safetensors")


def list_model_names() -> list[str]:
    """Return the names of the bundled models, then of the architectures with no bundled weights."""
    return list(BUNDLED_MODELS | list_architectures())


def locate_model(model: str | os.PathLike[str], *, for_torch: bool = False) -> Path:
    """Return the file of `model`. A bundled name gives its ONNX graph or, with `for_torch`, its safetensors file."""
    if model in BUNDLED_MODELS:
        return BUNDLED_DIRECTORY / f"{model}{'.safetensors' if for_torch else '.onnx'}"
    path = Path(model)
    if path.is_dir():
        path /= RUN_MODEL_FILENAME
    if not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise FileError(path, "no such model file or run directory")
        if model in list_architectures():
            raise EndolensError(
                f"No weights ship for {model!r}. Train it with `endolens train DATASET -o RUN --model {model}`, "
                "then give RUN as the model."
            )
        raise make_unknown_name_error("model", str(model), list_model_names())
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise FileError(path, "a model file ends in .onnx or .safetensors; pickled checkpoints are never loaded")
    if for_torch and is_onnx(path):
        raise FileError(path, "this needs the model's .safetensors file, not its ONNX export")
    return path


def is_onnx(path: Path) -> bool:
    """Return whether `path` has the suffix .onnx, in any case."""
    return path.suffix.lower() == ".onnx"
