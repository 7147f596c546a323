"""COCO JSON, as annotation tools export it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.datasets.formats.coco_images import ImageFinder
from endolens.datasets.formats.coco_shapes import decode_segmentation, parse_polygons
from endolens.datasets.formats.masks import BoxLabel, Target
from endolens.datasets.formats.shapes.annotation import compute_bounding_box, parse_points, report_parse_errors
from endolens.datasets.formats.shapes.files import format_box_note, read_file_start
from endolens.datasets.labels import BACKGROUND_NAMES, LabelSelection, find_names
from endolens.datasets.pairing import name_files, split_words
from endolens.datasets.samples import Dataset, ImageHeader, Sample, Shape

CocoRecord = dict[str, Any]


@dataclass(frozen=True)
class CocoAnnotation:
    """One image's annotations in the COCO file at `path`."""

    path: Path
    file_name: str
    stated_shape: Shape | None
    selection: LabelSelection
    planes: list[list[CocoRecord]]
    """The outlined records of each plane of the mask."""
    box_planes: list[list[CocoRecord]]
    """The records of each plane that have only a box."""
    ignored: list[CocoRecord]
    categories: tuple[str, ...]
    matched: tuple[str, ...]
    is_label_studio: bool

    def read(self, header: ImageHeader) -> Target:
        height, width = header.shape
        shape, scale, note = self.stated_shape or header.shape, (1.0, 1.0), ""
        if shape not in (header.shape, (width, height)):
            sizes = f"{shape[1]}x{shape[0]}, but the image is {width}x{height}"
            raise FileError(self.path, f"{self.file_name} was annotated at {sizes}; use the images that were annotated")
        has_rle = any(isinstance(record.get("segmentation"), dict) for record in chain(*self.planes, self.ignored))
        # Label Studio draws on the upright image, in percentages, and exports those times the stored width and height.
        if header.is_transposed and shape != header.shape and self.is_label_studio and not has_rle:
            shape, scale = header.shape, (width / height, height / width)
            note = "Label Studio's polygons are rescaled from the stored size to the size after EXIF rotation"
        mask = self.selection.stack_planes([self._rasterise_records(records, shape, scale) for records in self.planes])
        boxes = [
            BoxLabel(index, self._parse_box(record, shape, scale))
            for index, records in enumerate(self.box_planes)
            for record in records
        ]
        target = Target(mask, self.categories, self.matched, note=note, boxes=tuple(boxes))
        if header.is_transposed and shape != header.shape:
            polygons = (each for record in chain(*self.planes) for each in parse_polygons(record["segmentation"]))
            if any((polygon / shape[::-1] > 1.02).any() for polygon in polygons):
                cause = f"is listed at its size before EXIF rotation, {height}x{width}, but its polygons exceed that"
                remedy = "swap its width and height if they were drawn on the upright image"
                raise FileError(self.path, f"{self.file_name} {cause}; {remedy}")
        return target.with_ignored(self._rasterise_records(self.ignored, shape, scale) if self.ignored else None)

    def _rasterise_records(self, records: list[CocoRecord], shape: Shape, scale: tuple[float, float]) -> Mask:
        mask = np.zeros(shape, bool, order="F")  # pycocotools' memory order
        for record in records:
            if not _has_outline(record):
                mask[self._parse_box(record, shape, scale).slices] = True
                continue
            try:
                mask |= decode_segmentation(record["segmentation"], shape, scale)
            except ValueError as error:
                raise FileError(self.path, f"annotation {record.get('id')} of {self.file_name}: {error}") from None
        return np.ascontiguousarray(mask)

    def _parse_box(self, record: CocoRecord, shape: Shape, scale: tuple[float, float]) -> Box:
        with report_parse_errors(self.path, f"annotation {record.get('id')} of {self.file_name}, which has no outline"):
            corner, size = parse_points(record["bbox"]) * scale
            return compute_bounding_box(np.array([corner, corner + size]), shape)


def is_coco(path: Path) -> bool:
    """Whether `path` is a COCO export and not a sidecar file, judged by its name or its first bytes."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    if "coco" in split_words(path.stem) or path.stem.startswith("instances_"):
        return True
    start = read_file_start(path)
    return (b'"images"' in start and b'"file_name"' in start) or (b'"annotations"' in start and b'"image_id"' in start)


def read_exports(files: Sequence[Path], root: Path, selection: LabelSelection) -> Dataset:
    """Return the frames of the COCO `files` under `root` as one dataset, with any errors in its `problems`."""
    annotations: dict[Path, CocoAnnotation] = {}
    dataset = Dataset(root.name, root, [])
    for file in files:
        try:
            frames = _read_export(file, selection, dataset)
        except FileError as error:
            dataset.problems.append(str(error))
            continue
        finder = ImageFinder(file, root)
        missing, repeated = [], []
        for frame in frames:
            if not (image := finder.find_image(frame.file_name)):
                missing.append(frame.file_name)
            elif annotations.setdefault(image, frame) is not frame:
                repeated.append(frame.file_name)
        for kind, names, remedy in (
            ("images not found, or found twice", missing, "Put them beside it or in images/"),
            ("images listed more than once", repeated, "Give one JSON file that lists each once"),
        ):
            if names:
                dataset.problems.append(f"{file}: {kind} ({len(names)}): {format_list(names, 100)}. {remedy}.")
        if negative_count := sum(not frame.categories for frame in frames):
            fraction = f"{negative_count} of {len(frames)}"
            dataset.notes.append(f"{fraction} images in {file.name} have no annotation, and count as negatives")
    common_depth = len(Path(os.path.commonpath([image.parent for image in annotations] or [root])).parts)
    images = name_files(("/".join(image.parts[common_depth:]), image) for image in annotations)
    dataset.samples.extend(Sample(name, image, annotations[image]) for name, image in images.items())
    return dataset


def _read_export(file: Path, selection: LabelSelection, dataset: Dataset) -> list[CocoAnnotation]:
    """Return the annotation of each image in `file`. Appends to the `problems` and `category_names` of `dataset`."""
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileError(file, f"not valid JSON ({error}); export it again") from None
    images, records, categories = (_get_records(document, key, file) for key in ("images", "annotations", "categories"))
    if not images:
        raise FileError(file, "it lists no images")
    names = {_normalize_id(record.get("id")): str(record.get("name", record.get("id"))) for record in categories}
    dataset.category_names.extend(name for name in names.values() if name not in dataset.category_names)
    plane_ids = [_find_category_ids(labels, names) for labels in selection.plane_labels]
    if selection.labels and records and not any(plane_ids):
        cause = f"no category is called {format_list(selection.labels)}"
        raise FileError(file, f"{cause}; choose from: {format_list(names.values())}")
    label_ids = {label: _find_category_ids([label], names) for label in selection.labels}
    background_ids = _find_category_ids(BACKGROUND_NAMES, names)
    ignored_ids = _find_category_ids(selection.ignore_labels, names)
    info = document.get("info")
    is_label_studio = file.name == "result.json" or (type(info) is dict and info.get("contributor") == "Label Studio")

    by_image: dict[str, list[CocoRecord]] = {_normalize_id(image.get("id")): [] for image in images}
    if len(by_image) < len(images):
        raise FileError(file, "two images have the same id, so their annotations are ambiguous")
    orphans: list[CocoRecord] = []
    for record in filterfalse(_is_placeholder, records):
        record["category_id"] = _normalize_id(record.get("category_id"))
        by_image.get(_normalize_id(record.get("image_id")), orphans).append(record)

    frames = []
    for image, image_records in zip(images, by_image.values(), strict=True):
        if not isinstance(file_name := image.get("file_name"), str):
            raise FileError(file, f"image {image.get('id')} has no file_name")
        present_ids = {record["category_id"] for record in image_records} - ignored_ids
        group_ids = [*(plane_ids if selection.labels else [present_ids - background_ids]), ignored_ids]
        *groups, ignored = ([record for record in image_records if record["category_id"] in ids] for ids in group_ids)
        planes = [list(filter(_has_outline, group)) for group in groups]
        boxes = [list(filterfalse(_has_outline, group)) for group in groups]
        present = tuple(sorted(names.get(category_id, category_id) for category_id in present_ids - background_ids))
        matched = tuple(label for label, ids in label_ids.items() if ids & present_ids)
        shape = _get_stated_shape(image)
        frames.append(
            CocoAnnotation(file, file_name, shape, selection, planes, boxes, ignored, present, matched, is_label_studio)
        )
    if orphan_ids := [record.get("id") for record in orphans]:
        dataset.problems.append(f"{file}: annotations of images that it does not list: {format_list(orphan_ids)}")
    if box_count := sum(len(records) for frame in frames for records in frame.box_planes):
        dataset.notes.append(format_box_note(box_count))
    return frames


def _has_outline(record: CocoRecord) -> bool:
    return record.get("segmentation") not in (None, [], [[]], {}, "")


def _is_placeholder(record: CocoRecord) -> bool:
    """Tools such as COCO Annotator export an annotation that was created but never drawn: no outline and no extent."""
    box = record.get("bbox")
    has_empty_box = 0 in box[2:] or not box if isinstance(box, list) else record.get("area") == 0
    return has_empty_box and not record.get("area") and not _has_outline(record)


def _get_records(document: Any, key: str, file: Path) -> list[CocoRecord]:
    records = document.get(key, [] if key == "categories" else None) if isinstance(document, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise FileError(file, f'not a COCO export: it has no list of "{key}"')
    return records


def _normalize_id(value: Any) -> str:
    """Tools write 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def _get_stated_shape(image: CocoRecord) -> Shape | None:
    height, width = _normalize_id(image.get("height")), _normalize_id(image.get("width"))
    is_valid = all(length.isdecimal() and len(length) < 10 and int(length) for length in (height, width))
    return (int(height), int(width)) if is_valid else None


def _find_category_ids(labels: Sequence[str], names: dict[str, str]) -> set[str]:
    """Return the ids of the categories that `labels` match by name or, failing that, by id."""
    ids: set[str] = set()
    for label in labels:
        by_name = {key for key, name in names.items() if find_names([label], [name])}
        ids |= by_name or {label} & names.keys()
    return ids
