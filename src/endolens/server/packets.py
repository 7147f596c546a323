"""The wire format of the live page: a 4-byte length, a JSON header of that length, and the parts that it lists."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from endolens.core.arrays import Box
from endolens.media.buffers import ImageBuffer, RgbBuffer
from endolens.media.images import encode_image
from endolens.media.resizing import fit_size
from endolens.modelfile.info import ClassSpec
from endolens.results.findings import Finding, find_class_regions
from endolens.results.result import Result

MAX_IMAGE_SIZE, JPEG_QUALITY = 960, 82
"""Of the displayed image. Outlines are always at full size."""


def encode_packet(header: dict[str, Any], parts: dict[str, bytes] | None = None) -> bytes:
    """Return one packet. The header gains `parts`, the length of each part by name."""
    parts = parts or {}
    text = json.dumps(header | {"parts": {name: len(part) for name, part in parts.items()}}).encode()
    return b"".join([len(text).to_bytes(4, "little"), text, *parts.values()])


def find_alarms(result: Result, classes: Sequence[ClassSpec]) -> list[Finding]:
    """Return the regions of `result` at the thresholds of `classes` that overlap an alarm, with that alarm's track."""
    alarms = []
    for finding in find_class_regions(result.logits, result.field, classes, result.presence):
        overlaps = {
            alarm.track: alarm.box.compute_intersection_area(finding.box)
            for alarm in result.alarms
            if alarm.class_index == finding.class_index
        }
        if any(overlaps.values()):
            alarms.append(dataclasses.replace(finding, track=max(overlaps, key=overlaps.__getitem__)))
    return alarms


def encode_frame(
    result: Result, alarms: Sequence[Finding], pixel_aspect: float, *, restored: bool
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the header of one frame, with the outlines of `alarms`, and its parts, which are JPEG images."""
    width, height = result.buffer.width, result.buffer.height
    size = fit_size(width, height, MAX_IMAGE_SIZE)
    frame_box = Box.from_size(width, height)
    preview = RgbBuffer(result.buffer.crop_and_resize(frame_box, *size))

    def encode_jpeg(buffer: ImageBuffer) -> bytes:
        return encode_image(result.redact_crop(buffer.rgb, frame_box), ".jpg", JPEG_QUALITY)

    parts = {"original": encode_jpeg(preview)}
    if restored and result.restoration_residual is not None:
        x0, y0, x1, y1 = (coordinate * length for coordinate, length in zip(result.field, size * 2, strict=True))
        scaled_box = Box(x0 // width, y0 // height, -(-x1 // width), -(-y1 // height))
        parts["restored"] = encode_jpeg(preview.add_residual(scaled_box, result.restoration_residual))
    header = {
        "type": "frame",
        "frame": result.frame,
        "width": width,
        "height": height,
        "pixel_aspect": pixel_aspect,
        "regions": [_describe_region(alarm) for alarm in alarms],
        "problem": result.problem,
    }
    return header, parts


def _describe_region(finding: Finding) -> dict[str, Any]:
    fields = {name: getattr(finding, name) for name in ("track", "class_index", "confidence", "area_fraction", "box")}
    return fields | {"outlines": [outline.tolist() for outline in finding.outlines]}
