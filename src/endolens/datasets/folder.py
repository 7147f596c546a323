"""Opening a dataset: detecting its annotation format, and validating its labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from endolens.core.errors import FileError
from endolens.core.names import format_list, get_unique_names
from endolens.datasets.degraded_set import MANIFEST_FILENAME, require_complete
from endolens.datasets.errors import DatasetError
from endolens.datasets.formats import coco, cvat, labelme, voc, yolo
from endolens.datasets.formats.directories import EXPECTED_LAYOUT, pair_samples
from endolens.datasets.formats.shapes.files import pair_shape_files
from endolens.datasets.labels import LabelSelection, create_selection, find_names, parse_value
from endolens.datasets.layouts import DirectoryLayout
from endolens.datasets.samples import Dataset, EmptyAnnotation, Sample
from endolens.datasets.subsets import check_single_split, find_list_files, get_list_root, select_listed_samples
from endolens.media.directories import IMAGE_SUFFIXES, walk_files
from endolens.media.sources import is_sidecar

__all__ = ["Dataset", "Sample", "open_dataset", "open_datasets"]

PathOpener = Callable[[Path, LabelSelection, bool], Dataset]
"""The signature of `open_path`."""


def open_dataset(
    path: Path,
    labels: Sequence[str] = (),
    *,
    classes: Sequence[str] = (),
    ignore_labels: Sequence[str] = (),
    unlabelled: bool = False,
) -> Dataset:
    """Return the dataset at `path`. See `open_datasets` for the arguments."""
    return open_datasets([path], labels, classes=classes, ignore_labels=ignore_labels, unlabelled=unlabelled)[0]


def open_datasets(
    paths: Sequence[Path],
    labels: Sequence[str] = (),
    *,
    classes: Sequence[str] = (),
    ignore_labels: Sequence[str] = (),
    unlabelled: bool = False,
    defer_problems: bool = False,
    opener: PathOpener | None = None,
) -> list[Dataset]:
    """Return a uniquely named dataset for each path. No image is decoded: `check_datasets` does that.

    Args:
        paths: Directories of images with masks or annotation files, or a COCO, CVAT, YOLO YAML or frame list file.
        labels: The mask values, colours, categories or masks_NAME/ directories to merge into one (H, W) mask. By
            default, all values or categories.
        classes: Instead of `labels`, NAME or NAME=LABEL for each plane of a (C, H, W) mask.
        ignore_labels: The labels that become `Target.ignored`.
        unlabelled: Whether frames may lack a mask.
        defer_problems: Leave the problems in `Dataset.problems`, for `check_datasets` to raise with its own.
        opener: Replaces `open_path`, for a format of a higher layer: the review workspace.

    Raises:
        DatasetError: With every pairing problem of every dataset, or for a label that none of them defines.
        UsageError: If the arguments conflict.
    """
    selection = create_selection(labels, ignore_labels, classes)
    datasets = []
    for path, name in zip(map(Path, paths), get_unique_names(paths), strict=True):
        try:
            dataset = (opener or open_path)(path, selection, unlabelled)
        except FileError as error:
            dataset = Dataset(name, path, [], problems=[str(error)])
        datasets.append(replace(dataset, name=name, selection=selection))
    if defer_problems:
        return datasets
    if problems := [problem for dataset in datasets for problem in dataset.problems]:
        raise DatasetError(problems)
    _check_label_names(datasets)
    return datasets


def _check_label_names(datasets: Sequence[Dataset]) -> None:
    """Raise DatasetError for a label that is neither a mask value nor a name that one of `datasets` defines."""
    if all(isinstance(sample.annotation, EmptyAnnotation | None) for each in datasets for sample in each.samples):
        return
    selection = datasets[0].selection
    names = list(dict.fromkeys(name for dataset in datasets for name in dataset.category_names))
    if unknown := [
        label for label in selection.labels if parse_value(label) is None and not find_names([label], names)
    ]:
        choices = f"choose from: {format_list(names, 100)}" if names else "give NAME=VALUE or NAME=COLOUR"
        raise DatasetError([f"{selection.option}: no class is called {format_list(unknown)}; {choices}"])


def open_path(path: Path, selection: LabelSelection, unlabelled: bool) -> Dataset:
    """Return the dataset at `path`, in whichever format it has. The default `opener` of `open_datasets`."""
    if not path.exists():
        raise FileError(path, "no such directory")
    require_complete(path)
    if path.is_dir():
        return _open_directory(path, selection, unlabelled)
    suffix = path.suffix.lower()
    if suffix in yolo.CONFIG_SUFFIXES:
        return _open_directory(yolo.find_root(path), selection, unlabelled, config=path)
    if suffix == ".txt":
        return select_listed_samples(_open_directory(get_list_root(path), selection, unlabelled, is_whole=False), path)
    if labelme.is_labelme(path) or voc.is_voc(path):
        raise FileError(path, "it annotates one image; give the directory that holds the images and annotations")
    if not (read_exports := {".json": coco.read_exports, ".xml": cvat.read_exports}.get(suffix)):
        raise FileError(path, EXPECTED_LAYOUT)
    return read_exports([path], path.parent, selection)


def _open_directory(
    path: Path, selection: LabelSelection, unlabelled: bool, config: Path | None = None, is_whole: bool = True
) -> Dataset:
    """`config` is a YOLO YAML file. With `is_whole`, a directory that holds training and test subsets is refused."""
    if not config and (path / "coco.json").is_file():  # it may have been corrected after `predict` wrote masks/
        dataset = coco.read_exports([path / "coco.json"], path, selection)
        if (path / "masks").is_dir():
            dataset.notes.append("read from coco.json; masks/ was skipped")
        return dataset

    files = list(walk_files(path))
    for manifest in (file for file in files if file.name == MANIFEST_FILENAME and file.parent != path):
        require_complete(manifest.parent)
    layout = DirectoryLayout(path, files, selection.labels)
    if not (config or layout.is_explicit) and (exports := list(filter(coco.is_coco, files))):
        check_single_split(path, [file.relative_to(path).with_suffix("").as_posix() for file in exports])
        return coco.read_exports(exports, path, selection)
    shapes = _open_shapes(layout, files, selection, unlabelled, config) if config or not layout.has_masks else None
    if shapes is not None:
        directories = {sample.image.parent for sample in shapes.samples}
        subpaths = {os.path.relpath(each.resolve(), path.resolve()) for each in directories}
        check_single_split(path, subpaths if is_whole else ())
        check_single_split(path, [str(file.relative_to(path)) for file in find_list_files(files) if is_whole])
        return shapes
    dataset = pair_samples(layout, selection, unlabelled)
    check_single_split(path, {sample.name.rpartition("/")[0] for sample in dataset.samples if is_whole})
    other_files = (file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES)
    if skipped := [file.relative_to(path) for file in other_files if not (file.is_file() and is_sidecar(file))]:
        dataset.notes.append(f"skipped {len(skipped)} files without an image suffix: {format_list(skipped, 5)}")
    return dataset


def _open_shapes(
    layout: DirectoryLayout, files: Sequence[Path], selection: LabelSelection, unlabelled: bool, config: Path | None
) -> Dataset | None:
    """Return the dataset in the first format that `files` have, or None. A YOLO `config` allows only that format."""
    if not config:
        if exports := list(filter(cvat.is_cvat, files)):
            return cvat.read_exports(exports, layout.root, selection)
        for is_format, parse_file in ((labelme.is_labelme, labelme.parse_file), (voc.is_voc, voc.parse_file)):
            if matches := list(filter(is_format, files)):
                parse = partial(parse_file, selection=selection)
                return pair_shape_files(layout, matches, parse, selection, unlabelled=unlabelled)
    if label_files := yolo.find_label_files(layout, files):
        return yolo.read_dataset(layout, label_files, selection, unlabelled, config)
    if config:
        raise FileError(config, f"{layout.root} has no images with YOLO label files; give the directory that has them")
    return None
