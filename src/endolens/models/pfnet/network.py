"""The `pfnet` network and its options."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, InputNormalization, resize_like
from endolens.models.encoders import build_pyramid_encoder
from endolens.models.network import Network, NetworkOptions, NetworkOutputs, require_multiple
from endolens.models.pfnet.aiem import AIEM
from endolens.models.pfnet.blam import BLAM, SummedGuide
from endolens.models.pfnet.ffm import FFM, SummedFusion
from endolens.models.pfnet.nfam import NFAM, PlainNFAM

FusionWeight = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class PFNetOptions(NetworkOptions):
    encoder: str = "pvt_v2_b2.in1k"
    width: Annotated[int, Field(gt=0, le=1024, multiple_of=8)] = 96
    # Table 10
    nfam: bool = True
    blam: bool = True
    aiem: bool = True
    ffm: bool = True
    # Table 11
    nfam_attention: bool = True
    aiem_attention: bool = True
    ffm_attention: bool = True
    # Table 12: the weights of the guide, the higher level and the lower level
    fusion_weights: Annotated[tuple[FusionWeight, FusionWeight, FusionWeight], Field(strict=False)] = (1.0, 1.0, 1.0)
    fusion: Literal["concatenate", "sum"] = "concatenate"
    # Table 13
    heads: int = 4

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        require_multiple("heads", self.heads, 1, self.width)
        return self


class PFNet(Network):
    """An encoder, NFAM and AIEM on each level, and FFM from the deepest level up, guided by BLAM."""

    restores = False
    options_type = PFNetOptions
    input_size = 352

    def __init__(self, options: PFNetOptions, class_count: int) -> None:
        super().__init__(options, class_count)
        self.feature_width = width = options.width
        self.encoder, self.pyramid = build_pyramid_encoder(options.encoder, drop_path=0.1)
        self.normalise = InputNormalization(self.encoder)
        self.reduce = nn.ModuleList(ConvNormAct(encoder_width, width, 1) for encoder_width in self.pyramid.widths)
        self.nfam = nn.ModuleList(_build_nfam(options) for _ in range(4))
        self.blam = BLAM(width) if options.blam else SummedGuide(width)
        self.aiem = nn.ModuleList(
            AIEM(width, gate=options.aiem, attention=options.aiem and options.aiem_attention) for _ in range(4)
        )
        self.ffm = nn.ModuleList(_build_ffm(options) for _ in range(3))
        self.head = nn.Conv2d(width, class_count, 1)

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        encoded = self.pyramid.select_levels(self.encoder(self.normalise(image)))
        levels = [nfam(reduce(x)) for reduce, nfam, x in zip(self.reduce, self.nfam, encoded, strict=True)]
        guide = self.blam(levels[0], levels[3])
        embedded = [resize_like(aiem(x, guide), guide) for aiem, x in zip(self.aiem, levels, strict=True)]
        deep = self.ffm[2](embedded[3], embedded[2], guide)
        fused = self.ffm[0](self.ffm[1](deep, embedded[1], guide), embedded[0], guide)
        return NetworkOutputs(self.head(fused).float(), None, deep)


def _build_nfam(options: PFNetOptions) -> nn.Module:
    if not options.nfam:
        return nn.Identity()
    return NFAM(options.width, options.heads) if options.nfam_attention else PlainNFAM(options.width)


def _build_ffm(options: PFNetOptions) -> nn.Module:
    if not options.ffm:
        return SummedFusion(options.width)
    return FFM(options.width, options.fusion_weights, summed=options.fusion == "sum", attention=options.ffm_attention)
