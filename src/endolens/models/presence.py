"""The presence head, which scores whether a region is real, separately from its outline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW_SIZE = 7
"""The width, in feature cells, of the neighbourhood that describes a region."""
LOGIT_SCALE = 4.0


class PresenceHead(nn.Module):
    """Computes presence logits on the feature grid. A region's confidence is the sigmoid of their mean over it.

    Each cell reads its own features, those of the mask within `WINDOW_SIZE`, and those of the whole window. Pooling
    by mask probability replaces pooling by connected region, so the head exports as plain convolutions. All classes
    use the same weights.
    """

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.BatchNorm2d(feature_width, affine=False), nn.Conv2d(feature_width, width, 1))
        self.classify = nn.Sequential(nn.Conv2d(3 * width + 2, width, 1), nn.ReLU(), nn.Conv2d(width, 1, 1))

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Map features (B, F, h, w) and mask logits (B, C, 4h, 4w) to float32 presence logits (B, C, h, w)."""
        projected = self.project(features)
        return torch.cat([self._score_class(projected, plane) for plane in logits.to(projected.dtype).split(1, 1)], 1)

    def _score_class(self, projected: Tensor, logits: Tensor) -> Tensor:
        probability = F.avg_pool2d(logits.sigmoid(), 4)
        coverage = _average_window(probability)
        region = _average_window(projected * probability) / (coverage + 1e-3)
        peak = F.max_pool2d(F.max_pool2d(logits, 4), 3, 1, 1)
        cells = torch.cat([projected, region, _average_window(projected), coverage, peak / LOGIT_SCALE], 1)
        return (self.classify(cells) + peak / 2).float()


def _average_window(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, WINDOW_SIZE, 1, WINDOW_SIZE // 2)
