"""A region as a reader sees it, and the encodings of its mask."""

import base64
import io
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np

from endolens.core.arrays import Box, FloatMap, Mask
from endolens.results.findings import Finding, to_logit, upsample_logits

Decision = Literal["confirmed", "rejected"]

LOGIT_SCALE, MAX_LOGIT = 16, 6
"""Logits are stored as int8. Clipping makes the background constant, so that it compresses."""


@dataclass(frozen=True)
class ReviewedRegion(Finding):
    """A model's finding or a drawn outline, with a reader's decision."""

    decision: Decision | None = None
    is_drawn: bool = False
    """Whether a reader saved this outline. Its `confidence` then has no meaning."""


def create_region(mask: Mask, offset: Sequence[int], field: Box, **fields: Any) -> ReviewedRegion | None:
    """Return the region of an (h, w) `mask` whose first pixel is at the (x, y) `offset`, or None if it is empty.

    `field` is the field of view, and `fields` are the other fields of `ReviewedRegion`.
    """
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
    if not width:
        return None
    region = np.ascontiguousarray(mask[y : y + height, x : x + width])
    box, area = Box.from_rect(x + offset[0], y + offset[1], width, height), int(np.count_nonzero(region))
    return ReviewedRegion(
        box, fields.pop("confidence", 1.0), area, round(area / field.area, 6), region=region, **fields
    )


def format_region(region: Finding) -> dict[str, Any]:
    """Return `region` as an entry of an `outlines` item."""
    fields = {"track": region.track, "class_index": region.class_index, "area_fraction": region.area_fraction}
    return fields | {"box": list(region.box), "mask": base64.b64encode(pack_mask(region.region)).decode()}


def paint_regions(regions: Iterable[Finding], box: Box) -> Mask:
    """Return the (h, w) union of `regions` over `box`, which must contain them."""
    mask = np.zeros(box.size[::-1], bool)
    for each in regions:
        mask[Box.from_rect(each.box.x0 - box.x0, each.box.y0 - box.y0, *each.box.size).slices] |= each.region
    return mask


def redraw_region(region: Finding, others: Sequence[Finding], logits: FloatMap, field: Box, threshold: float) -> Mask:
    """Return the mask over `field` of the components above `threshold` that overlap `region`.

    `logits` is the (h, w) plane of its class. A pixel that is nearer to one of `others` is left to that region.
    """
    _, labels = cv2.connectedComponents((upsample_logits(logits, field) > to_logit(threshold)).view(np.uint8))
    own_mask = paint_regions([region], field)
    is_selected = np.bincount(labels[own_mask], minlength=int(labels.max()) + 1) > 0
    is_selected[0] = False
    mask: Mask = is_selected[np.asarray(labels, np.int32)]
    if (mask & (other_mask := paint_regions(others, field))).any():
        distances = [cv2.distanceTransform((~each).view(np.uint8), cv2.DIST_L2, 3) for each in (own_mask, other_mask)]
        mask &= distances[0] < distances[1]
    return mask


def pack_mask(mask: Mask) -> bytes:
    """Return the compressed bits of `mask`, row by row."""
    return zlib.compress(np.packbits(mask).tobytes(), 1)


def unpack_mask(data: bytes, box: Box) -> Mask:
    """Return the mask that `pack_mask` encoded, with the size of `box`."""
    bits = np.unpackbits(np.frombuffer(zlib.decompress(data), np.uint8), count=box.area)
    return bits.view(bool).reshape(box.size[::-1])


def pack_logits(logits: FloatMap) -> bytes:
    """Return (C, h, w) `logits`, clipped to MAX_LOGIT, as a compressed NPY file of int8."""
    np.save(stream := io.BytesIO(), np.rint(logits.clip(-MAX_LOGIT, MAX_LOGIT) * LOGIT_SCALE).astype(np.int8))
    return zlib.compress(stream.getvalue(), 1)


def unpack_logits(data: bytes) -> FloatMap:
    """Return the float32 logits that `pack_logits` encoded."""
    return np.asarray(np.load(io.BytesIO(zlib.decompress(data))) / np.float32(LOGIT_SCALE), np.float32)


def encode_runs(mask: Mask) -> list[int]:
    """Return the run lengths of `mask`, row by row, starting with a run of False."""
    return list(np.diff(np.flatnonzero(np.diff(mask.ravel(), prepend=False)), prepend=0, append=mask.size).tolist())


def decode_runs(counts: Sequence[int], box: Box) -> Mask:
    """Return the mask that `encode_runs` encoded, with the size of `box`."""
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(box.size[::-1])
