"""Pretrained weights for a network's encoder, from the model hub or from disk."""

import re
from pathlib import Path

import timm
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer, get_pretrained_cfg, load_state_dict, load_state_dict_from_hf
from torch import nn

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.models.checkpoint_conversion import StateDict, to_timm_keys
from endolens.models.encoders import DINOV2, EXAMPLE_ENCODERS, MIT_B0, resolve_timm_name
from endolens.models.network import Network
from endolens.models.plugin import PluginNetwork

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Some older repositories have only the second."""
DOWNLOAD_ADVICE = (
    "You can:\n"
    "  - check the connection to the model hub (or set HF_ENDPOINT to a mirror) and try again;\n"
    f"  - copy the repository's {' or '.join(WEIGHT_FILES)} into a directory, and give that as --encoder-weights;\n"
    f"  - choose another encoder with --encoder, such as {EXAMPLE_ENCODERS};\n"
    "  - start from random weights with --from-scratch, which needs far more data and time."
)


def load_pretrained_encoder(network: Network, source: str | None = None) -> None:
    """Load every weight of the encoder from `source`, a local directory or file, or else from the model hub.

    A plug-in loads its own pretrained weights, if it has any, and takes no `source`.
    """
    if isinstance(network, PluginNetwork):
        if source is not None:
            raise UsageError(f"--encoder-weights does not apply to the plug-in {network.name!r}; it loads its own.")
        network.load_pretrained_weights()
        return
    name = network.options.encoder
    weights = _download_weights(name) if source is None else _read_weights(Path(source).expanduser())
    try:
        network.encoder.load_state_dict(_select_encoder_weights(to_timm_keys(weights), network.encoder, name))
    except (RuntimeError, LookupError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise FileError(source or name, f"these are not weights of the encoder {name!r} ({cause})") from error


def _download_weights(name: str) -> StateDict:
    config = get_pretrained_cfg(resolve_timm_name(name))
    repository = name if name in (MIT_B0, *DINOV2) else config and config.hf_hub_id
    if not repository:
        raise EndolensError(f"The model hub has no weights for the encoder {name!r}. {DOWNLOAD_ADVICE}")
    try:  # for pytorch_model.bin, timm tries model.safetensors first
        return load_state_dict_from_hf(repository, (config and config.hf_hub_filename) or WEIGHT_FILES[1])
    except Exception as error:  # the hub's client passes on its HTTP library's errors, which vary by version
        raise EndolensError(f"Could not download {repository} ({type(error).__name__}). {DOWNLOAD_ADVICE}") from error


def _read_weights(source: Path) -> StateDict:
    if not (path := next(filter(Path.is_file, (source, *(source / name for name in WEIGHT_FILES))), None)):
        cause = f"it contains no {' or '.join(WEIGHT_FILES)}" if source.is_dir() else "no such directory or file"
        raise FileError(source, f"{cause}; give the encoder's weights file, or its directory")
    try:
        return load_state_dict(str(path), weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise FileError(path, "damaged, or holds more than plain tensors; download it again, as safetensors") from error


def _select_encoder_weights(weights: StateDict, encoder: nn.Module, name: str) -> StateDict:
    """Return the encoder's whole state dict. timm's own loader would accept missing tensors in a feature extractor."""
    expected_keys = {_flatten_key(key): key for key in encoder.state_dict() if not key.endswith("num_batches_tracked")}
    if not weights:
        raise ValueError("the file has no tensors")
    if expected_keys.keys() - map(_flatten_key, weights):  # timm converts original releases, such as pvt_v2_b2.pth
        overlay = {"state_dict": weights}
        weights = timm.create_model(
            resolve_timm_name(name), pretrained=True, pretrained_cfg_overlay=overlay
        ).state_dict()
    for key in weights:  # the file of ResNet-34 has every key of ResNet-18, and further blocks
        previous_block_key = re.sub(r"(.*\.)(\d+)\.", lambda match: f"{match[1]}{int(match[2]) - 1}.", key)
        if _flatten_key(key) not in expected_keys and _flatten_key(previous_block_key) in expected_keys:
            raise ValueError(f"they belong to a deeper model, which has {key}")
    flat_weights = {_flatten_key(key): tensor for key, tensor in weights.items()}
    selected = {key: flat_weights[flat_key] for flat_key, key in expected_keys.items()}
    if isinstance(encoder, VisionTransformer):
        selected["pos_embed"] = resample_abs_pos_embed(selected["pos_embed"], list(encoder.patch_embed.grid_size))
    return encoder.state_dict() | selected


def _flatten_key(key: str) -> str:
    """timm's feature wrappers turn `stages.0` into `stages_0`, or add the prefix `model.` or `body.`."""
    return key.removeprefix("model.").removeprefix("body.").replace(".", "_")
