"""Reading the metadata of a safetensors model, without torch and without its weights."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from endolens.core.errors import FileError
from endolens.modelfile.info import ModelInfo


def read_model_info(path: Path) -> ModelInfo:
    """Return the metadata of the safetensors file `path`, or raise `FileError`."""
    try:
        with safe_open(path, framework="numpy") as file:
            return ModelInfo.from_metadata(file.metadata(), path)
    except SafetensorError as error:
        raise FileError(path, f"not a readable safetensors file ({error})") from error
