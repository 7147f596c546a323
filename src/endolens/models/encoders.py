"""The encoders that all networks share. Building one reads no file and downloads nothing."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.models import MobileNetV3Features, split_model_name_tag
from torch import Tensor, nn

from endolens.core.errors import UsageError

STRIDES = (4, 8, 16, 32)
MIT_B0 = "nvidia/mit-b0"
DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
EXAMPLE_ENCODERS = "mobilenetv3_large_100.ra_in1k, efficientnet_b0.ra_in1k or resnet18.a1_in1k"
PROBE_SIZE = (64, 96)


@dataclass(frozen=True)
class FeaturePyramid:
    """Which of an encoder's outputs are its maps at strides 4, 8, 16 and 32, and their channel counts."""

    indices: tuple[int, ...]
    widths: tuple[int, ...]
    channels_last: bool

    def select_levels(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the four maps, finest first, each shaped (B, C, h, w)."""
        return [outputs[i].permute(0, 3, 1, 2) if self.channels_last else outputs[i] for i in self.indices]


def resolve_timm_name(name: str) -> str:
    """Return the name in timm's registry. Names come from model files, so hub and directory names are rejected."""
    registered = DINOV2.get(name) or ("pvt_v2_b0" if name == MIT_B0 else name.removeprefix("timm/"))
    architecture, tag = split_model_name_tag(registered)
    if not timm.is_model(architecture) or (tag and registered not in timm.list_pretrained(f"{architecture}.*")):
        known = [MIT_B0, *DINOV2, *timm.list_models(), *timm.list_pretrained()]
        hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(registered, known, n=1))
        raise UsageError(f"Unknown encoder {name!r}.{hint} Give a timm model's name, such as {EXAMPLE_ENCODERS}.")
    return registered


def build_pyramid_encoder(name: str, drop_path: float) -> tuple[nn.Module, FeaturePyramid]:
    """Return the timm encoder `name`, with random weights and stochastic depth `drop_path`, and its pyramid."""
    registered = resolve_timm_name(name)
    try:
        encoder = _create_encoder(registered, drop_path, **_get_timm_arguments(name, registered))
        return encoder, _measure_pyramid(encoder)
    except Exception as error:  # each timm family raises its own exception type
        raise UsageError(
            f"The encoder {name!r} cannot be used here: it must give feature maps at strides 4, 8, 16 and 32, at any "
            f"input size ({str(error)[:120]}). Try {EXAMPLE_ENCODERS}."
        ) from error


def _get_timm_arguments(name: str, registered: str) -> dict[str, Any]:
    if name == MIT_B0:  # MiT-B0 is PVTv2-B0 with narrower MLPs, and with LayerNorm's default epsilon
        return {"mlp_ratios": (4, 4, 4, 4), "norm_layer": nn.LayerNorm}
    return {"strict_img_size": False} if registered.startswith("swin") else {}


def _create_encoder(registered: str, drop_path: float, **arguments: Any) -> nn.Module:
    try:
        encoder = timm.create_model(registered, features_only=True, drop_path_rate=drop_path, **arguments)
    except TypeError:  # older families have no stochastic depth
        encoder = timm.create_model(registered, features_only=True, **arguments)
    if isinstance(encoder, MobileNetV3Features) and type(next(encoder.blocks[-1].children())).__name__ == "ConvBnAct":
        encoder.blocks[-1] = nn.Identity()  # this stage only widens for the classifier
    return encoder


def _measure_pyramid(encoder: nn.Module) -> FeaturePyramid:
    """Run a forward pass, since timm's `feature_info` does not say whether a model accepts other input sizes."""
    with torch.no_grad():
        outputs = encoder.eval()(torch.zeros(1, 3, *PROBE_SIZE))
    encoder.train()
    channels_last = getattr(encoder, "output_fmt", None) == "NHWC"
    maps = FeaturePyramid(tuple(range(len(outputs))), (), channels_last).select_levels(outputs)
    by_size = {tuple(level.shape[2:]): index for index, level in enumerate(maps)}
    sizes = [tuple(length // stride for length in PROBE_SIZE) for stride in STRIDES]
    if not all(size in by_size for size in sizes):
        raise ValueError(f"its strides are {', '.join(f'{PROBE_SIZE[0] / size[0]:.3g}' for size in by_size)}")
    indices = tuple(by_size[size] for size in sizes)
    return FeaturePyramid(indices, tuple(maps[index].shape[1] for index in indices), channels_last)
