"""Pascal VOC's XML files, one for each image, and the class names of its masks."""

import re
from pathlib import Path
from xml.etree import ElementTree

from endolens.datasets.formats.shapes.annotation import (
    BoxGeometry,
    LabelledShape,
    PolygonGeometry,
    ShapeAnnotation,
    parse_points,
    parse_size,
    report_parse_errors,
)
from endolens.datasets.formats.shapes.files import read_file_start
from endolens.datasets.labels import LabelSelection, MaskValue, parse_value


def is_voc(path: Path) -> bool:
    """Return whether `path` is a Pascal VOC file, judged by its first bytes."""
    return path.suffix.lower() == ".xml" and bool(re.search(rb"<annotation[\s>/]", read_file_start(path)))


def parse_file(path: Path, selection: LabelSelection) -> ShapeAnnotation:
    """Return the objects in the Pascal VOC file at `path`. Raises FileError."""
    with report_parse_errors(path, "it as Pascal VOC XML"):
        document = ElementTree.fromstring(path.read_bytes())
        shapes = [_parse_object(element) for element in document.iterfind("object")]
        size = parse_size(document.findtext("size/height"), document.findtext("size/width"))
    return ShapeAnnotation(path, shapes, selection, size)


def _parse_object(element: ElementTree.Element) -> LabelledShape:
    fields = {child.tag: (child.text or "").strip() for child in (*element, *element.iterfind("bndbox/*"))}
    is_difficult = fields.get("difficult") == "1"  # the VOC protocol counts these neither as hits nor as misses
    # Roboflow adds an outline as x1, y1, x2, ...
    if outline := [child.text for child in element.iterfind("polygon/*") if re.fullmatch(r"[xy]\d+", child.tag)]:
        return LabelledShape(fields["name"], PolygonGeometry(parse_points(outline)), is_ignored=is_difficult)
    corners = parse_points([fields[key] for key in ("xmin", "ymin", "xmax", "ymax")])
    corners.sort(axis=0)
    corners[0] -= 1  # VOC counts pixels from 1, and includes the last one
    return LabelledShape(fields["name"], BoxGeometry(corners), is_ignored=is_difficult)


def read_label_map(directory: Path) -> dict[str, MaskValue]:
    """Return each name's colour from `directory`'s labelmap.txt (CVAT), or its index from class_names.txt (LabelMe)."""
    label_map: dict[str, MaskValue] = {}
    for index, line in enumerate(_read_lines(directory / "class_names.txt")):
        label_map[line] = index
    for line in _read_lines(directory / "labelmap.txt"):
        name, *fields = line.rsplit(":", 3)  # name:r,g,b:parts:actions
        if fields and (colour := parse_value(fields[0])) is not None:
            label_map[name] = colour
    return label_map


def _read_lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", errors="replace").strip().splitlines() if path.is_file() else []
