"""Writing predictions as COCO JSON, to correct in an annotation tool and train on."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from endolens.core.arrays import Mask
from endolens.core.files import write_atomically

_MAX_CONTOURS = 64

Points = NDArray[np.float64]
CocoRecord = dict[str, Any]
AddImage = Callable[[Path, tuple[int, int], Iterable[CocoRecord]], None]


def create_region_annotation(
    region: Mask,
    offset: tuple[int, int],
    size: tuple[int, int],
    score: float | None = None,
    class_index: int = 0,
    tolerance: float = 0,
) -> CocoRecord:
    """Return a COCO annotation that decodes to exactly the pixels of `region`.

    It holds polygons, since some tools import nothing else, or RLE if it has more than `_MAX_CONTOURS` contours.

    Args:
        region: An (h, w) mask, which may be a crop of the image.
        offset: The (x, y) position of the crop.
        size: The image's (width, height).
        score: The region's confidence.
        class_index: The index of its class among the `class_names` of `open_coco_writer`.
        tolerance: If above 0, the polygons are simplified to within this many pixels, and are no longer exact.
    """
    region = np.ascontiguousarray(region)
    x, y, width, height = cv2.boundingRect(region.view(np.uint8))
    region, left, top = region[y : y + height, x : x + width], int(offset[0]) + x, int(offset[1]) + y
    polygons = _trace_polygons(region, left, top, tolerance)
    record = {
        "category_id": class_index + 1,
        "segmentation": polygons or _encode_rle(region, left, top, size),
        "area": int(np.count_nonzero(region)),
        "bbox": [left, top, width, height],
        "iscrowd": 0 if polygons else 1,  # COCO's convention for RLE
    }
    return record if score is None else record | {"score": round(float(score), 4)}


def _trace_polygons(region: Mask, left: int, top: int, tolerance: float) -> list[list[float]] | None:
    if not region.size:
        return None
    doubled = cv2.resize(region.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    if len(contours) > _MAX_CONTOURS:
        return None
    parents = hierarchy[0, :, 3]
    rings = {index: _trace_ring(contours[index], tolerance) for index in np.flatnonzero(parents < 0).tolist()}
    for index in np.flatnonzero(parents >= 0).tolist():
        rings[parents[index]] = _join_hole(rings[parents[index]], _trace_ring(contours[index], tolerance))
    return [np.add(ring, (left, top)).ravel().tolist() for ring in rings.values()]


def _trace_ring(contour: NDArray[Any], tolerance: float) -> Points:
    """Return the vertices of a path through the midpoints of the pixels' outer edges, from a contour at 2x scale."""
    points = contour[:, 0]
    following = np.roll(points, -1, axis=0)
    is_edge = (points // 2 == following // 2).all(axis=1)
    midpoints = (points + following + 1)[is_edge] / 4
    path = np.where((points == following)[is_edge], midpoints.round(), midpoints)
    steps = path - np.roll(path, 1, axis=0)
    vertices = path[(steps != np.roll(steps, -1, axis=0)).any(axis=1)]
    if tolerance and len(simplified := cv2.approxPolyDP(vertices.astype(np.float32), tolerance, True)) > 3:
        return np.asarray(simplified[:, 0], np.float64)
    return vertices


def _join_hole(outer: Points, hole: Points) -> Points:
    """COCO polygons have no holes, so connect `hole` to `outer` by a line of zero width."""
    nearest = np.abs(outer - hole[0]).sum(axis=1).argmin()
    return np.concatenate([outer[: nearest + 1], hole, hole[:1], outer[nearest:]])


def _encode_rle(region: Mask, left: int, top: int, size: tuple[int, int]) -> CocoRecord:
    mask = np.zeros(size[::-1], np.uint8, order="F")
    mask[top : top + region.shape[0], left : left + region.shape[1]] = region
    rle = coco_mask.encode(mask)
    return rle | {"counts": rle["counts"].decode()}


@contextmanager
def open_coco_writer(
    path: Path, *class_names: str, description: str = "Model-labelled by endolens"
) -> Iterator[AddImage]:
    """Yield `add_image(image_path, (width, height), annotations)`, for use from one thread.

    Each of `class_names` becomes a category. Image paths are stored relative to `path`.
    Memory use is constant, and the file is written atomically.
    """
    image_ids, annotation_ids = count(1), count(1)
    with (
        write_atomically(path) as partial,
        partial.open("w", encoding="ascii") as file,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as spool,
    ):
        directory = path.parent.resolve()

        def add_image(image: Path, size: tuple[int, int], annotations: Iterable[CocoRecord]) -> None:
            image_id = next(image_ids)
            name = _get_relative_name(image.parent.resolve() / image.name, directory)
            file.write(
                _format_entry({"id": image_id, "file_name": name, "width": int(size[0]), "height": int(size[1])})
            )
            for annotation in annotations:
                spool.write(
                    _format_entry({"id": next(annotation_ids), "image_id": image_id, "category_id": 1} | annotation)
                )

        categories = json.dumps(
            [{"id": index, "name": name, "supercategory": ""} for index, name in enumerate(class_names, 1)]
        )
        file.write(f'{{"info": {json.dumps({"description": description})}, "licenses": [],\n')
        file.write(f'"categories": {categories},\n"images": [')
        yield add_image
        file.write('\n],\n"annotations": [')
        spool.seek(0)
        shutil.copyfileobj(spool, file)
        file.write("\n]}\n")


def _format_entry(record: CocoRecord) -> str:
    return ("\n" if record["id"] == 1 else ",\n") + json.dumps(record, separators=(",", ":"))


def _get_relative_name(image: Path, directory: Path) -> str:
    same_drive = image.anchor == directory.anchor
    return (Path(os.path.relpath(image, directory)) if same_drive else image).as_posix()
