"""YOLO text files of boxes or polygons, in the layouts of Ultralytics, Roboflow, CVAT and LabelImg."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endolens.core.errors import FileError
from endolens.core.names import get_absolute_path
from endolens.datasets.formats.shapes.annotation import (
    BoxGeometry,
    Geometry,
    LabelledShape,
    PolygonGeometry,
    ShapeAnnotation,
    parse_points,
    report_parse_errors,
)
from endolens.datasets.formats.shapes.files import pair_shape_files, read_file_start
from endolens.datasets.labels import LabelSelection
from endolens.datasets.layouts import DirectoryLayout
from endolens.datasets.samples import Dataset
from endolens.media.directories import walk_files

CONFIG_SUFFIXES = (".yaml", ".yml")
_NAME_FILE_PATTERNS = ("classes.txt", "*.names", "*.labels", "labels/classes.txt")
_ROW_PATTERN = re.compile(rb"\W*\d+(\.0*)?([ \t,;]+[-+.\de]+){4}")
"""It also matches rows with commas or semicolons, so that the parser reports them by file and line."""
_MAX_CONFIG_DEPTH = 2
"""data.yaml is two directories above images/train/ or train/images/."""


class YoloConfig(NamedTuple):
    """What data.yaml or classes.txt defines."""

    names: dict[int, str]
    has_keypoints: bool = False


def find_label_files(layout: DirectoryLayout, files: Sequence[Path]) -> list[Path]:
    """Return the YOLO label files of the images in `layout`, or none if it is not a YOLO dataset.

    They are among `files` or, if the root is in an images/ directory, in the parallel labels/ directory.
    """
    parts = get_absolute_path(layout.root).parts
    if "images" in parts:
        index = len(parts) - 1 - parts[::-1].index("images")
        if (directory := Path(*parts[:index], "labels", *parts[index + 1 :])).is_dir():
            files = [*files, *walk_files(directory)]
    stems = {image.stem for image in layout.image_files}
    candidates = [file for file in files if file.suffix.lower() == ".txt"]
    with_rows = {file for file in candidates if _ROW_PATTERN.match(read_file_start(file))}
    named = {file for file in candidates if file.stem in stems}
    if not (with_rows and named) and not any("labels" in file.parts[-3:] for file in named):
        return []
    return [file for file in candidates if file in named or file in with_rows]


def read_dataset(
    layout: DirectoryLayout, files: Sequence[Path], selection: LabelSelection, unlabelled: bool, config: Path | None
) -> Dataset:
    """Return the dataset of the label `files`. Class names come from the YAML file `config`, or the nearest one."""
    definition = (_read_config(config) if config else None) or _find_config(layout.root, files[0])
    parse_file = partial(_parse_file, config=definition, selection=selection)
    dataset = pair_shape_files(layout, files, parse_file, selection, unlabelled=unlabelled, is_missing_negative=True)
    dataset.category_names[:] = definition.names.values() or dataset.category_names
    return dataset


def find_root(config: Path) -> Path:
    """Return the directory that the YAML file `config` describes. Its `path` is often one on another machine."""
    with report_parse_errors(config, "a YOLO dataset file"):
        directory = config.parent / str(_load_yaml(config).get("path") or ".")
    return directory if directory.is_dir() else config.parent


def _load_yaml(path: Path) -> dict:
    import yaml

    try:  # BaseLoader keeps names such as "no" and "01" as text
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FileError(path, f"not valid YAML ({' '.join(str(error).split())})") from None
    return document if isinstance(document, dict) else {}


def _read_config(path: Path) -> YoloConfig | None:
    with report_parse_errors(path, "the class names"):
        if path.suffix.lower() not in CONFIG_SUFFIXES:
            return YoloConfig(dict(enumerate(map(str.strip, path.read_text("utf-8-sig").strip().splitlines()))))
        document = _load_yaml(path)
        if not isinstance(names := document.get("names"), list | dict):
            return None
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return YoloConfig({int(index): name.strip() for index, name in items}, "kpt_shape" in document)


def _find_config(root: Path, label_file: Path) -> YoloConfig:
    directories = [get_absolute_path(root), *get_absolute_path(root).parents[:_MAX_CONFIG_DEPTH], label_file.parent]
    for directory in directories:
        for pattern in ("data.yaml", *(f"[!.]*{suffix}" for suffix in CONFIG_SUFFIXES), *_NAME_FILE_PATTERNS):
            for path in sorted(directory.glob(pattern)):
                is_candidate = path.suffix not in CONFIG_SUFFIXES or b"names" in read_file_start(path)
                if is_candidate and (config := _read_config(path)):
                    return config
    return YoloConfig({})


def _parse_file(path: Path, config: YoloConfig, selection: LabelSelection) -> ShapeAnnotation:
    with report_parse_errors(path, "it as UTF-8 text"):
        lines = path.read_text("utf-8-sig").splitlines()
    shapes = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with report_parse_errors(path, f"line {number} as a YOLO label"):
            if re.search("[,;]", line):
                raise ValueError(f"expected decimal points and spaces between the numbers, got {line!r:.60}")
            class_index, *values = map(float, line.split())
            if class_index % 1 or class_index < 0 or (config.names and class_index not in config.names):
                known = f" in {sorted(config.names)}" if config.names else ""
                raise ValueError(f"expected a class index{known}, got {class_index:g}")
            geometry = _parse_geometry(values[:4] if config.has_keypoints else values)
        alias = str(int(class_index))
        name = config.names.get(int(class_index), alias)
        shapes.append(LabelledShape(name, geometry, None if alias in config.names.values() else alias))
    return ShapeAnnotation(path, shapes, selection, is_normalized=True)


def _parse_geometry(values: list[float]) -> Geometry:
    if len(values) == 5 and values[4].is_integer():  # CVAT appends a track id; a fraction would be a confidence
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected a box (4 numbers) or a polygon (x, y pairs) after the class, got {len(values)}")
    points = parse_points(values)
    if np.abs(points - 0.5).max() > 0.75:
        raise ValueError(f"coordinates must be fractions of the image's size, got {np.abs(points).max():g}")
    return PolygonGeometry(points) if len(points) > 2 else BoxGeometry(points[0] + points[1] * [[-0.5], [0.5]])
