"""Drawing findings on the original pixels. Outlines only, so that the tissue stays visible."""

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from endolens.core.arrays import Box, Pixels
from endolens.media.buffers import Color, ImageBuffer
from endolens.results.findings import Finding

CLASS_COLORS = ((0, 255, 220), (255, 235, 0), (70, 130, 255), (80, 255, 30), (215, 110, 255), (175, 220, 255))
"""Colours that contrast with mucosa, the strongest first."""
BORDER_COLOR = (0, 30, 30)
"""Keeps an outline visible on glare."""
LABEL_OPACITY = 0.6
LEGEND_MARGIN_FRACTION, MAX_LEGEND_WIDTH_FRACTION = 0.05, 0.42
"""A legend within these fractions of the bounding box is also inside a circular field of view."""
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def get_class_color(index: int) -> Color:
    """Return the RGB colour of the class at `index`, counted from 0."""
    if index < len(CLASS_COLORS):
        return CLASS_COLORS[index]
    red, green, blue = colorsys.hsv_to_rgb(0.15 + 0.7 * (index * _GOLDEN_RATIO % 1), 0.45 + 0.2 * (index % 3), 235)
    return round(red), round(green), round(blue)


def draw_findings(
    buffer: ImageBuffer, findings: Sequence[Finding], field: Box, legend_box: Box | None, *, in_place: bool = False
) -> ImageBuffer:
    """Return `buffer` with an outline and a label for each finding, in its class's colour.

    Args:
        buffer: The frame.
        findings: What to outline.
        field: The field of view, which sets the line width and contains the labels.
        legend_box: The box at whose bottom centre the classes of `findings` are listed. None draws no legend.
        in_place: Whether `buffer` may be modified.
    """
    if not findings:
        return buffer
    scale = max(1.0, max(field.size) / 450)
    tolerance = max(0.7, 0.4 * scale)  # well within the line width; each vertex is costly to draw
    outlines = [[cv2.approxPolyDP(outline, tolerance, True) for outline in finding.outlines] for finding in findings]
    labels = [_make_finding_label(finding, field, scale) for finding in findings]
    if legend_box:
        _separate_labels(labels)
        labels += _make_legend_labels(findings, legend_box, scale)

    def draw_plane(plane: Pixels, convert_color: Callable[[Color], tuple[float, ...]], shift: int) -> None:
        class_colors = [get_class_color(finding.class_index) for finding in findings]
        for colors, line_width in (([BORDER_COLOR] * len(findings), 2.3), (class_colors, 1.3)):
            thickness = max(1, round(line_width * scale / 2**shift))
            for polygons, color in zip(outlines, colors, strict=True):
                cv2.polylines(plane, polygons, True, convert_color(color), thickness, cv2.LINE_AA, shift)
        for label in labels:
            label.draw_on_plane(plane, convert_color, shift)

    return buffer.draw_overlay(draw_plane, in_place=in_place)


@dataclass
class _Label:
    """White text on a translucent background, after an optional square of `swatch_color`."""

    text: str
    scale: float
    bounds: Box
    swatch_color: Color | None = None
    x: int = 0
    y: int = 0

    @property
    def padding(self) -> int:
        return round(3 * self.scale)

    def measure_size(self) -> tuple[int, int]:
        width, height = cv2.getTextSize(self.text, _FONT, 0.42 * self.scale, round(self.scale))[0]
        swatch_width = height + self.padding if self.swatch_color else 0
        return swatch_width + width + 2 * self.padding, height + 2 * self.padding

    def draw_on_plane(self, plane: Pixels, convert_color: Callable[[Color], tuple[float, ...]], shift: int) -> None:
        (width, height), padding = self.measure_size(), self.padding
        edges = self.x, self.y, min(self.x + width, self.bounds.x1), min(self.y + height, self.bounds.y1)
        pixels = plane[Box(*(edge >> shift for edge in edges)).slices]
        pixels[:] = (1 - LABEL_OPACITY) * pixels + np.multiply(LABEL_OPACITY, convert_color(BORDER_COLOR))
        if self.swatch_color:
            swatch = slice(padding >> shift, (height - padding + shift) >> shift)
            pixels[swatch, swatch] = np.clip(convert_color(self.swatch_color), 0, 255)
        if not shift:  # text is too fine for subsampled chroma planes
            origin, white = (height if self.swatch_color else padding, height - padding), convert_color((255, 255, 255))
            cv2.putText(pixels, self.text, origin, _FONT, 0.42 * self.scale, white, round(self.scale), cv2.LINE_AA)


def _make_finding_label(finding: Finding, field: Box, scale: float) -> _Label:
    """Return the track number and the confidence, above the finding and inside `field`."""
    label = _Label(f"{f'#{finding.track} ' if finding.track else ''}{min(finding.confidence, 0.99):.0%}", scale, field)
    width, height = label.measure_size()
    label.x = max(field.x0, min(finding.box.x0, field.x1 - width))
    label.y = max(field.y0, finding.box.y0 - height - label.padding)
    return label


def _separate_labels(labels: Sequence[_Label]) -> None:
    """Move each label below any earlier one that it overlaps. Findings of different classes can have the same box."""
    boxes: list[Box] = []
    for label in labels:
        width, height = label.measure_size()
        for box in sorted(boxes, key=lambda box: box.y0):
            is_overlapping = box.compute_intersection_area(Box.from_rect(label.x, label.y, width, height))
            if is_overlapping and box.y1 + height <= label.bounds.y1:
                label.y = box.y1
        boxes.append(Box.from_rect(label.x, label.y, width, height))


def _make_legend_labels(findings: Sequence[Finding], box: Box, scale: float) -> list[_Label]:
    """Return a row for each class of `findings` that fits in `box`, with the class's value in the mask and its name."""
    labels, (box_width, box_height) = [], box.size
    for index, name in sorted({(finding.class_index, finding.class_name) for finding in findings}, reverse=True):
        printable_name = "".join(character if character.isprintable() else " " for character in name)
        label = _Label(f"{index + 1} {printable_name}", scale, box, get_class_color(index))
        while printable_name and label.measure_size()[0] > MAX_LEGEND_WIDTH_FRACTION * box_width:
            printable_name = printable_name[:-1]
            label.text = f"{index + 1} {printable_name}..."
        labels.append(label)
    x = max(box.x0, box.x0 + (box_width - max(label.measure_size()[0] for label in labels)) // 2)
    y = box.y1 - round(LEGEND_MARGIN_FRACTION * box_height)
    for label in labels:
        y -= label.measure_size()[1]
        label.x, label.y = x, y
    return [label for label in labels if label.y >= box.y0]
