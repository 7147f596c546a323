"""LabelMe's JSON files, one for each image."""

import base64
import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from endolens.core.arrays import Mask
from endolens.datasets.formats.shapes.annotation import (
    BitmapGeometry,
    BoxGeometry,
    Geometry,
    LabelledShape,
    PolygonGeometry,
    ShapeAnnotation,
    make_ellipse_points,
    parse_points,
    parse_size,
    report_parse_errors,
)
from endolens.datasets.formats.shapes.files import read_file_start
from endolens.datasets.labels import LabelSelection

_IGNORED_LABEL = "__ignore__"


def is_labelme(path: Path) -> bool:
    """Return whether `path` is a LabelMe file, judged by its first bytes."""
    start = read_file_start(path) if path.suffix.lower() == ".json" else b""
    return any(key in start for key in (b'"shape_type"', b'"imagePath"', b'"imageData"'))


def parse_file(path: Path, selection: LabelSelection) -> ShapeAnnotation:
    """Return the shapes in the LabelMe file at `path`. Raises FileError."""
    with report_parse_errors(path, "it as LabelMe JSON"):
        document = json.loads(path.read_bytes())
        shapes = [
            LabelledShape(shape["label"].strip(), _parse_geometry(shape), is_ignored=shape["label"] == _IGNORED_LABEL)
            for shape in document["shapes"]
        ]
        size = parse_size(document.get("imageHeight"), document.get("imageWidth"))
    return ShapeAnnotation(path, shapes, selection, size)


def _parse_geometry(shape: dict[str, Any]) -> Geometry | None:
    points = parse_points(shape["points"])
    match kind := shape.get("shape_type") or "polygon":
        case "polygon" if len(points) > 2:
            return PolygonGeometry(points)
        case "rectangle" | "oriented_rectangle" | "rotation":
            return BoxGeometry(points)
        case "circle":
            center, edge = points
            return PolygonGeometry(make_ellipse_points(center, np.hypot(*(edge - center))))
        case "mask":
            return BitmapGeometry(int(points[0, 0]), int(points[0, 1]), partial(_decode_bitmap, shape["mask"]))
        case "polygon" | "line" | "linestrip" | "point" | "points":
            return None
    raise ValueError(f"unknown shape_type {kind!r}")


def _decode_bitmap(text: str) -> Mask:
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            return np.asarray(image.convert("L")) > 0
    except (OSError, Image.DecompressionBombError):
        raise ValueError("its mask is not a valid PNG image") from None
