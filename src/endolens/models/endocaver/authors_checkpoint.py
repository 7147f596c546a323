"""Converting a checkpoint of the authors' implementation (ReaganWu/EndoCaver) to a model file."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endolens.core.errors import FileError
from endolens.modelfile.info import ModelInfo, TrainingInfo
from endolens.models.checkpoint_conversion import StateDict, convert_endocaver_keys
from endolens.models.registry import build
from endolens.models.storage import describe, save_network

WRAPPER_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network")
"""Where training scripts put the state dict, in order of preference. The authors' script uses the first."""
WRAPPER_PREFIX = re.compile(r"^(?:(?:module|_orig_mod|model|net|network)\.)+")
"""Added by DataParallel, DDP, torch.compile and Lightning modules."""
GIT_LFS_HEADER = b"version https://git-lfs"

_NUMPY_SCALAR = np.float64().__reduce__()[0]
METADATA_TYPES: list[Any] = [
    argparse.Namespace,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),  # its name in NumPy 1
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]
"""Plain data that scripts store beside the weights, such as the best score. `weights_only` refuses all else."""


def convert_checkpoint(checkpoint_path: Path, output_path: Path) -> ModelInfo:
    """Write the model file. Its settings are the authors': no crop, and a mask of all probabilities above 0.5."""
    state_dict = _unwrap_state_dict(_read_checkpoint(checkpoint_path), checkpoint_path)
    network = build("endocaver")
    try:
        weights = convert_endocaver_keys(state_dict)
        network.load_state_dict(weights)
    except (LookupError, RuntimeError) as error:
        cause = f"it does not match the full EndoCaver network with MiT-B0 ({' '.join(str(error).split())[:300]})"
        raise FileError(checkpoint_path, cause) from error
    if invalid_keys := [key for key, tensor in weights.items() if not tensor.isfinite().all()]:
        raise FileError(checkpoint_path, f"{len(invalid_keys)} tensor(s) are not finite, such as {invalid_keys[0]}")
    training = TrainingInfo(
        data="not recorded in the checkpoint; the authors trained their release on Kvasir-SEG",
        method="Imported from a checkpoint of the EndoCaver authors' implementation",
        terms="as for the imported checkpoint",
        recipe={"data": {"size": network.input_size, "crop": False}},
    )
    info = describe("endocaver", network, network.input_size, min_confidence=0.0, training=training)
    save_network(output_path, network, info)
    return info


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise FileError(path, "no such file; give the authors' .pt checkpoint")
    with path.open("rb") as file:
        if file.read(len(GIT_LFS_HEADER)) == GIT_LFS_HEADER:
            raise FileError(path, "this is a Git LFS pointer, not the checkpoint; run `git lfs pull` in its repository")
    try:
        with torch.serialization.safe_globals(METADATA_TYPES):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if match := re.search(r"Unsupported global: GLOBAL (\S+)|unsupported GLOBAL (\S+)", str(error)):
            cause = f"it holds a {match[1] or match[2]} object, which is not loaded because that could run code"
            raise FileError(path, f"{cause}; save only model.state_dict()") from error
        raise FileError(path, "damaged, or not a PyTorch checkpoint; give the authors' .pt file") from error


def _unwrap_state_dict(checkpoint: Any, path: Path) -> StateDict:
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    entries = next((entries[key] for key in WRAPPER_KEYS if isinstance(entries.get(key), Mapping)), entries)
    weights = {WRAPPER_PREFIX.sub("", str(key)): value for key, value in entries.items() if isinstance(value, Tensor)}
    if not any(key.startswith("decoder_seg.") for key in weights):
        raise FileError(
            path,
            "not an EndoCaver checkpoint: it has no decoder_seg.* tensors, at the top level or under "
            f"{', '.join(WRAPPER_KEYS)}",
        )
    return weights
