"""The `lite` network and its options."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, StrictInt
from torch import Tensor

from endolens.models.blocks import InputNormalization, resize_like
from endolens.models.encoders import build_pyramid_encoder
from endolens.models.lite.decoders import (
    ATTENTION_HEAD_WIDTH,
    COARSE_WIDTH,
    MASK_WIDTH,
    GlobalContext,
    MaskDecoder,
    RestorationDecoder,
    apply_tone,
)
from endolens.models.lite.expansions import set_hidden_widths
from endolens.models.lite.tone import ToneBranch, compute_pixel_statistics
from endolens.models.network import Network, NetworkOptions, NetworkOutputs
from endolens.models.presence import PresenceHead


class LiteOptions(NetworkOptions):
    encoder: str = "mobilenetv3_large_100.ra_in1k"
    width: Annotated[int, Field(gt=0, le=1024, multiple_of=ATTENTION_HEAD_WIDTH)] = 160
    mask_waits: bool = True
    """Whether the mask reads the fine restoration features after their blocks, or before. The weights fit both."""
    attention_blocks: Annotated[int, Field(ge=1, le=12)] = 3
    detail_blocks: Annotated[int, Field(ge=1, le=12)] = 3
    hidden_widths: Annotated[tuple[StrictInt, ...], Field(strict=False)] = ()
    """The channel count of each `Expansion` after pruning. Empty for an unpruned network."""
    tone_blocks: Annotated[int, Field(ge=0, le=12)] = 0
    """The depth of the `ToneBranch`; 0 omits it."""
    presence_width: Annotated[int, Field(ge=0, le=256)] = 0
    """The width of the `PresenceHead`; 0 omits it."""


class Lite(Network):
    """A mobile encoder, global attention, and a restoration decoder whose features guide the mask decoder."""

    restores = True
    options_type = LiteOptions
    input_size = 352

    def __init__(self, options: LiteOptions, class_count: int) -> None:
        super().__init__(options, class_count)
        self.feature_width = options.width
        self.encoder, self.pyramid = build_pyramid_encoder(options.encoder, drop_path=0.05)
        self.normalise = InputNormalization(self.encoder)
        width4, width8, width16, width32 = self.pyramid.widths
        self.context = GlobalContext(width16, width32, options.width, options.attention_blocks)
        self.restoration = RestorationDecoder(width4, width8, options.width, options.detail_blocks)
        self.mask = MaskDecoder(width4, width8, options.width, class_count)
        if options.hidden_widths:
            set_hidden_widths(self, options.hidden_widths)
        # Built after `set_hidden_widths`, whose list does not cover these modules.
        self.tone = ToneBranch(options.width, options.tone_blocks) if options.tone_blocks else None
        if options.presence_width:
            feature_width = options.width + width16 + width32 + MASK_WIDTH + COARSE_WIDTH
            self.presence = PresenceHead(feature_width, options.presence_width)

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        outputs, fine, coarse = self._compute_shared(image)
        if not self.options.mask_waits:
            fine = self.restoration.fine(fine)
        tone, detail = self.restoration.tone(coarse).float(), self.restoration.compute_detail(fine)
        if self.tone is not None:
            tone, gate = self.tone(tone, compute_pixel_statistics(image), coarse, outputs.features)
            detail = detail * resize_like(gate, detail)
        return outputs._replace(restored=apply_tone(image, tone) + F.pixel_shuffle(detail, 4))

    def compute_mask(self, image: Tensor) -> NetworkOutputs:
        return self._compute_shared(image)[0]

    def _compute_shared(self, image: Tensor) -> tuple[NetworkOutputs, Tensor, Tensor]:
        """Return the outputs without `restored`, and the restoration features at strides 4 and 8."""
        normalised = self.normalise(image)
        f4, f8, f16, f32 = self.pyramid.select_levels(self.encoder(normalised))
        context = self.context(f16, f32)
        fine, coarse = self.restoration(normalised, f4, f8, context)
        if self.options.mask_waits:
            fine = self.restoration.fine(fine)
        logits, decoded = self.mask(f4, f8, context, fine, coarse)
        presence = None
        if self.presence is not None:
            features = [context, f16, resize_like(f32, f16), F.avg_pool2d(decoded, 2), F.avg_pool2d(coarse, 2)]
            presence = self.presence(torch.cat(features, 1), logits)
        return NetworkOutputs(logits, None, context, presence), fine, coarse
