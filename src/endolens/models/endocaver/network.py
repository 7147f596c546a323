"""The `endocaver` network and its options."""

from pydantic import NonNegativeInt
from torch import Tensor, nn

from endolens.models.blocks import Attention, InputNormalization, unfuse_attention
from endolens.models.encoders import MIT_B0, build_pyramid_encoder
from endolens.models.endocaver.blocks import WIDTHS, build_conv_silu
from endolens.models.endocaver.decoders import (
    DEBLURRING_DEPTHS,
    SEGMENTATION_DEPTHS,
    DeblurringDecoder,
    SegmentationDecoder,
)
from endolens.models.endocaver.gam import GAM
from endolens.models.network import Network, NetworkOptions, NetworkOutputs


class EndoCaverOptions(NetworkOptions):
    encoder: str = MIT_B0
    gam: bool = True
    dsa_step1: bool = True
    """Attention over the enhanced encoder features."""
    dsa_step2: bool = True
    """Attention over the deblurring features."""
    dsa_final: bool = True
    """Attention over GAM's global map, so it needs `gam`."""
    deblurring: bool = True
    """False leaves the encoder and one decoder, without GAM or DSA."""
    fused_attention: bool = True
    """False computes attention as the authors' code does, with the same results. It is the benchmark's baseline."""
    sampled_keys: NonNegativeInt = 0
    """If not 0, each attention in GAM and the decoders trains on at most this many keys. Inference reads them all."""


class EndoCaver(Network):
    """An encoder, GAM, and a deblurring decoder that guides a segmentation decoder through DSA."""

    options_type = EndoCaverOptions
    input_size = 224
    feature_width = WIDTHS[2]

    def __init__(self, options: EndoCaverOptions, class_count: int) -> None:
        super().__init__(options, class_count)
        self.restores = options.deblurring
        self.encoder, self.pyramid = build_pyramid_encoder(options.encoder, drop_path=0.1)
        # The authors do not normalise the input of MiT-B0.
        self.normalise = nn.Identity() if options.encoder == MIT_B0 else InputNormalization(self.encoder)
        self.adapters = nn.ModuleList(
            nn.Identity() if encoder_width == width else build_conv_silu(encoder_width, width, 1)
            for encoder_width, width in zip(self.pyramid.widths, WIDTHS, strict=True)
        )
        self.gam = GAM() if options.gam and options.deblurring else None
        self.deblurring = DeblurringDecoder() if options.deblurring else None
        self.segmentation = SegmentationDecoder(
            SEGMENTATION_DEPTHS if options.deblurring else DEBLURRING_DEPTHS,  # as the published size implies
            class_count,
            step1=options.dsa_step1 and options.deblurring,
            step2=options.dsa_step2 and options.deblurring,
            final=options.dsa_final and self.gam is not None,
        )
        if not options.fused_attention:
            unfuse_attention(self)
        for module in self.modules():
            if isinstance(module, Attention):
                module.sampled_keys = options.sampled_keys

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        encoded = self.pyramid.select_levels(self.encoder(self.normalise(image)))
        levels = [adapt(x) for adapt, x in zip(self.adapters, encoded, strict=True)]
        enhanced, global_map = (levels, None) if self.gam is None else self.gam(levels)
        restored, deblurred = (None, []) if self.deblurring is None else self.deblurring(image, enhanced)
        logits, features = self.segmentation(levels, enhanced, deblurred, global_map)
        return NetworkOutputs(logits, restored, features)
