"""The `large` network and its options."""

from typing import Annotated, Any

import timm
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, InputNormalization, resize_like
from endolens.models.encoders import DINOV2, FeaturePyramid, build_pyramid_encoder
from endolens.models.network import Network, NetworkOptions, NetworkOutputs, require_multiple
from endolens.models.presence import PresenceHead

PATCH_SIZE, DROP_PATH = 14, 0.1
MAX_ENCODER_SIZE = 100 * PATCH_SIZE


class LargeOptions(NetworkOptions):
    encoder: str = "facebook/dinov2-small"
    encoder_size: Annotated[int, Field(gt=0, le=MAX_ENCODER_SIZE, multiple_of=PATCH_SIZE)] = 448
    """Every input is resized to this size for DINOv2, so a teacher does not depend on its student's input size."""
    presence_width: Annotated[int, Field(ge=0, le=256)] = 0
    """The width of the `PresenceHead`; 0 omits it."""


class Large(Network):
    """DINOv2, or a pyramid encoder, with a convolutional head."""

    restores = False
    options_type = LargeOptions
    input_size = 448
    encoder: Any
    pyramid: FeaturePyramid | None

    def __init__(self, options: LargeOptions, class_count: int) -> None:
        super().__init__(options, class_count)
        if name := DINOV2.get(options.encoder):
            self.encoder = timm.create_model(name, img_size=options.encoder_size, drop_path_rate=DROP_PATH)
            self.pyramid, self.size_multiple, widths = None, 1, [self.encoder.embed_dim] * 4
        else:
            self.encoder, self.pyramid = build_pyramid_encoder(options.encoder, DROP_PATH)
            widths = list(self.pyramid.widths)
        self.normalise = InputNormalization(self.encoder)
        self.feature_width = widths[-1]
        self.fuse = nn.Sequential(ConvNormAct(sum(widths), 256, 1), ConvNormAct(256, 128, 3))
        self.up = nn.ModuleList([ConvNormAct(128, 64, 3), ConvNormAct(64, 32, 3)])
        self.logits = nn.Conv2d(32, class_count, 1)
        if options.presence_width:
            self.presence = PresenceHead(self.feature_width + 128, options.presence_width)

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        levels = self._compute_levels(image)
        x = fused = self.fuse(torch.cat(levels, 1))
        for up in self.up:
            x = up(F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False))
        logits = self.logits(x).float()
        presence = None if self.presence is None else self.presence(torch.cat([levels[-1], fused], 1), logits)
        return NetworkOutputs(logits, None, levels[-1], presence)

    def set_input_size(self, size: int) -> None:
        super().set_input_size(size)
        if self.pyramid is None:
            require_multiple("encoder_size", size, PATCH_SIZE, MAX_ENCODER_SIZE)
            self.options = self.options.model_copy(update={"encoder_size": size})
            self.encoder.set_input_size(img_size=(size, size))

    def _compute_levels(self, image: Tensor) -> list[Tensor]:
        """Return four maps of one size: DINOv2's after each quarter of its depth, or a pyramid's at stride 16."""
        if self.pyramid is not None:
            f4, f8, f16, f32 = self.pyramid.select_levels(self.encoder(self.normalise(image)))
            return [F.avg_pool2d(f4, 4), F.avg_pool2d(f8, 2), f16, resize_like(f32, f16)]
        resized = F.interpolate(image, size=self.options.encoder_size, mode="bilinear", align_corners=False)
        quarter = len(self.encoder.blocks) // 4
        block_indices = [quarter * count - 1 for count in (1, 2, 3, 4)]
        return self.encoder.forward_intermediates(
            self.normalise(resized), block_indices, norm=True, intermediates_only=True
        )
