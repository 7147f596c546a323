"""The three stages that follow lite's encoder. A number in a name is the stride of a feature map."""

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from endolens.models.blocks import ConvNormAct, resize_like, to_feature_map, to_tokens

ATTENTION_HEAD_WIDTH = 32
COARSE_WIDTH, FINE_WIDTH, MASK_WIDTH = 64, 48, 64


class Residual(nn.Module):
    """A depthwise 5x5 convolution and a pointwise MLP, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(width)
        nn.init.constant_(norm.weight, 0.1)  # start close to the identity
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 5, padding=2, groups=width, bias=False),
            ConvNormAct(width, 2 * width, 1),
            nn.Conv2d(2 * width, width, 1, bias=False),
            norm,
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def build_residual_blocks(width: int, block_count: int) -> nn.Sequential:
    """Return `block_count` `Residual` blocks of `width` channels."""
    return nn.Sequential(*(Residual(width) for _ in range(block_count)))


class GlobalContext(nn.Module):
    """Attention over the whole image at stride 32, where it is cheap, merged into stride 16."""

    def __init__(self, width16: int, width32: int, width: int, block_count: int) -> None:
        super().__init__()
        self.from32, self.from16 = ConvNormAct(width32, width, 1), ConvNormAct(width16, width, 1)
        self.position = nn.Conv2d(width, width, 3, padding=1, groups=width)
        head_count = width // ATTENTION_HEAD_WIDTH
        self.attention = nn.Sequential(*(Block(width, head_count, mlp_ratio=2) for _ in range(block_count)))
        self.refine = build_residual_blocks(width, 2)

    def forward(self, f16: Tensor, f32: Tensor) -> Tensor:
        top = self.from32(f32)
        top = top + self.position(top)
        top = to_feature_map(self.attention(to_tokens(top)), top)
        return self.refine(self.from16(f16) + resize_like(top, f16))


class RestorationDecoder(nn.Module):
    """Computes restoration features at strides 4 and 8. `fine` refines the first for `compute_detail`."""

    def __init__(self, width4: int, width8: int, context_width: int, detail_blocks: int) -> None:
        super().__init__()
        self.from_context = ConvNormAct(context_width, COARSE_WIDTH, 1)
        self.from8 = ConvNormAct(width8, COARSE_WIDTH, 1)
        self.coarse = build_residual_blocks(COARSE_WIDTH, 2)
        self.from_coarse = ConvNormAct(COARSE_WIDTH, FINE_WIDTH, 1)
        self.from4 = ConvNormAct(width4, FINE_WIDTH, 1)
        self.from_pixels = nn.Conv2d(3, FINE_WIDTH, 4, stride=4)
        self.fine = build_residual_blocks(FINE_WIDTH, detail_blocks)
        self.tone, self.detail = nn.Conv2d(COARSE_WIDTH, 6, 1), nn.Conv2d(FINE_WIDTH, 3 * 4 * 4, 1)
        for parameter in (*self.tone.parameters(), *self.detail.parameters()):
            nn.init.zeros_(parameter)  # an untrained network returns its input unchanged

    def forward(self, normalised: Tensor, f4: Tensor, f8: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        coarse = self.coarse(self.from8(f8) + resize_like(self.from_context(context), f8))
        return self.from_pixels(normalised) + self.from4(f4) + resize_like(self.from_coarse(coarse), f4), coarse

    def compute_detail(self, fine: Tensor) -> Tensor:
        """Return the detail to add, (B, 3 * 4 * 4, H/4, W/4), before its pixel shuffle."""
        return 0.25 * self.detail(fine).float()


def apply_tone(image: Tensor, tone: Tensor) -> Tensor:
    """Apply the smooth gain and offset in `tone` (B, 6, h, w), which undo fog and glare."""
    gain, offset = tone.chunk(2, 1)
    return image * _resize_by_matmul(1 + gain, image) + _resize_by_matmul(offset, image)


def _resize_by_matmul(x: Tensor, reference: Tensor) -> Tensor:
    """`resize_like` as two matrix products, which ONNX Runtime does several times as fast on so few channels."""
    vertical, horizontal = (
        F.interpolate(torch.eye(x.shape[axis], device=x.device)[None], reference.shape[axis], mode="linear")[0]
        for axis in (2, 3)
    )
    with torch.autocast(x.device.type, enabled=False):
        return vertical.T @ x @ horizontal


class MaskDecoder(nn.Module):
    """Computes logits at stride 4 from the features of the encoder and of the restoration decoder."""

    def __init__(self, width4: int, width8: int, context_width: int, class_count: int) -> None:
        super().__init__()
        self.from_context = ConvNormAct(context_width, MASK_WIDTH, 1)
        self.from8 = ConvNormAct(width8 + COARSE_WIDTH, MASK_WIDTH, 1)
        self.coarse = Residual(MASK_WIDTH)
        self.from_coarse = ConvNormAct(MASK_WIDTH, 24, 1)
        self.from4 = ConvNormAct(width4 + FINE_WIDTH, 24, 1)
        self.fine = Residual(24)
        self.logits = nn.Conv2d(24, class_count, 1)

    def forward(self, f4: Tensor, f8: Tensor, context: Tensor, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the decoder's own features at stride 8."""
        x8 = self.coarse(self.from8(torch.cat([f8, coarse], 1)) + resize_like(self.from_context(context), f8))
        x4 = self.fine(self.from4(torch.cat([f4, fine], 1)) + resize_like(self.from_coarse(x8), f4))
        return self.logits(x4).float(), x8
