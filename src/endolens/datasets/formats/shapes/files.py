"""Building a dataset from annotation files that hold shapes, such as one file for each image."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.datasets.errors import report_unpaired
from endolens.datasets.formats.shapes.annotation import BoxGeometry, ShapeAnnotation
from endolens.datasets.labels import LabelSelection
from endolens.datasets.layouts import DirectoryLayout
from endolens.datasets.pairing import name_files, pair_files
from endolens.datasets.samples import Annotation, Dataset, EmptyAnnotation, Sample

_LABEL_DIRECTORY_PATTERN = re.compile(r"(.*/|)(?:labels|annotations)/", re.IGNORECASE)
_IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages")
_ROBOFLOW_COPY_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-f]{32}")
_SNIFFED_BYTES = 1 << 16


def read_file_start(path: Path) -> bytes:
    """Return the first bytes of `path` without the null bytes of UTF-16, or none if it is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_SNIFFED_BYTES).replace(b"\0", b"")
    return b""


def pair_shape_files(
    layout: DirectoryLayout,
    files: Sequence[Path],
    parse_file: Callable[[Path], ShapeAnnotation],
    selection: LabelSelection,
    *,
    unlabelled: bool,
    is_missing_negative: bool = False,
) -> Dataset:
    """Return the images of `layout`, each with the annotation file of the same name.

    Args:
        layout: The dataset's directory.
        files: The annotation files. They are beside the images or in a parallel labels/ or Annotations/ directory.
        parse_file: Reads one of `files`, and raises FileError.
        selection: The labels of the target.
        unlabelled: Whether an image without a file is an unlabelled sample.
        is_missing_negative: Whether, otherwise, the format defines such an image as a negative.
    """
    dataset = Dataset(layout.root.name, layout.root, [])
    images = name_files((path.relative_to(layout.root).as_posix(), path) for path in layout.image_files)
    named_files: dict[str, Path] = {}
    for file in files:
        name = Path(os.path.relpath(file, layout.root)).with_suffix("").as_posix()
        names = [_LABEL_DIRECTORY_PATTERN.sub(rf"\1{each}/", name, count=1) for each in _IMAGE_DIRECTORY_NAMES]
        named_files[next((each for each in names if each in images and each not in named_files), name)] = file
    pairing = pair_files(images, named_files)
    dataset.problems.extend(pairing.ambiguous)
    annotations: dict[Path, Annotation | None] = {}
    annotated_directories, missing, skipped = {images[name].parent for name in pairing.pairs}, [], []
    for name, image in images.items():
        if name in pairing.pairs:
            try:
                annotations[image] = parse_file(pairing.pairs[name])
            except FileError as error:
                dataset.problems.append(str(error))
        elif name not in pairing.left_only:  # ambiguous
            continue
        elif declaration := layout.find_declaration(image.parent):
            annotations[image] = EmptyAnnotation(declaration, selection)
        elif unlabelled:
            annotations[image] = None
        elif image.parent not in annotated_directories:
            skipped.append(name)
        else:
            missing.append(image)
            if is_missing_negative:
                annotations[image] = EmptyAnnotation(image.parent, selection)
    if not is_missing_negative:
        remedy = "Annotate them, or put frames that show no polyp in a directory named polyp-free"
        report_unpaired(dataset, "images without an annotation file", missing, remedy)
    elif missing:
        dataset.notes.append(f"{len(missing)} images have no label file, and count as negatives")
    if skipped:
        dataset.notes.append(f"skipped {len(skipped)} images in directories without labels: {format_list(skipped, 5)}")
    remedy = "Add the images under the same names, or remove these files"
    report_unpaired(dataset, "annotation files without an image", pairing.right_only.values(), remedy)
    add_shape_samples(dataset, annotations)
    return dataset


def add_shape_samples(
    dataset: Dataset, annotations: Mapping[Path, Annotation | None], groups: Mapping[Path, str] = {}
) -> None:
    """Append a sample for each image in `annotations` to `dataset`, with its category names and notes.

    `groups` names the video of each image that has one.
    """
    category_names, box_count = dict.fromkeys(dataset.category_names), 0
    without_area: list[str] = []
    for name, image in _name_images(annotations).items():
        if isinstance(annotation := annotations[image], ShapeAnnotation):
            category_names |= dict.fromkeys(shape.label for shape in annotation.shapes)
            geometries = [shape.geometry for shape in annotation.shapes if annotation.find_planes(shape)]
            box_count += sum(isinstance(geometry, BoxGeometry) for geometry in geometries)
            if geometries and not any(geometries):  # it shows the target, so it must not count as a negative
                without_area.append(name)
                continue
        original = _ROBOFLOW_COPY_PATTERN.fullmatch(image.stem)  # augmented copies of one image stay in one subset
        dataset.samples.append(Sample(name, image, annotation, group=groups.get(image, original and original[1])))
    dataset.category_names[:] = category_names
    if box_count:
        dataset.notes.append(format_box_note(box_count))
    if without_area:
        cause = "whose targets are only lines or points"
        dataset.notes.append(f"skipped {len(without_area)} images {cause}: {format_list(without_area, 5)}")
    if not (dataset.samples or dataset.problems):
        dataset.problems.append("; ".join([f"{dataset.directory}: no annotated image is usable", *dataset.notes]))


def format_box_note(box_count: int) -> str:
    """Return a dataset's note on its objects without an outline."""
    return f"{box_count} objects have a box and no outline; they are scored as detections"


def _name_images(images: Collection[Path]) -> dict[str, Path]:
    """Key `images` by their paths below their common directory, without images/ if the keys stay unique."""
    depth = len(Path(os.path.commonpath([image.parent for image in images] or [Path()])).parts)
    names = ["/".join(image.parts[depth:]) for image in images]
    short_names = [re.sub(r"(^|/)(images|JPEGImages)/", r"\1", name) for name in names]
    return name_files(zip(short_names if len(set(short_names)) == len(names) else names, images, strict=True))
