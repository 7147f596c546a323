"""A dataset of image files and mask files, paired by name."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from endolens.core.errors import FileError, UsageError
from endolens.core.names import format_list
from endolens.datasets.errors import report_unpaired
from endolens.datasets.formats.class_directories import ClassFilesAnnotation
from endolens.datasets.formats.masks import parse_embedded_names
from endolens.datasets.formats.voc import read_label_map
from endolens.datasets.labels import LabelSelection, MaskValue, find_names
from endolens.datasets.layouts import DirectoryLayout
from endolens.datasets.pairing import name_files, pair_files
from endolens.datasets.samples import Annotation, Dataset, EmptyAnnotation, MaskFileAnnotation, Sample
from endolens.media.images import open_image

EXPECTED_LAYOUT = "a dataset is a directory with images/ and masks/, or a COCO, YOLO, VOC, LabelMe or CVAT export"
_MISSING_MASK_REMEDY = "Add the masks, or put frames that show no polyp in a directory named polyp-free"
_ORPHAN_REMEDY = "Add the images or remove these files"


def pair_samples(layout: DirectoryLayout, selection: LabelSelection, unlabelled: bool) -> Dataset:
    """Return the dataset in `layout`, with unpaired files in its `problems`. `unlabelled` allows missing masks."""
    root = layout.root
    images, masks, clean = (name_files(layout.files[role]) for role in ("images", "masks", "clean"))
    if not images:
        raise FileError(root, f"no images here; {EXPECTED_LAYOUT}")
    if selection.labels or selection.ignore_labels:
        selection = replace(selection, label_map=read_label_map(root) or _read_embedded_names(masks.values()))
    if masks and not layout.class_files:
        _check_value_labels(root, selection)
    category_names = [*layout.class_files, *selection.label_map]
    dataset = Dataset(root.name, root, [], [], layout.problems, category_names, list(layout.class_files))

    with_masks = pair_files({name: path for name, path in images.items() if path not in layout.class_roots}, masks)
    with_clean = pair_files(images, clean)
    declarations = {parent: layout.find_declaration(parent) for parent in {path.parent for path in images.values()}}
    negatives = {name: by for name, path in with_masks.left_only.items() if (by := declarations[path.parent])}
    annotations = _pair_class_files(layout, images, selection, dataset) if layout.class_files else {}
    annotations |= {name: EmptyAnnotation(path, selection) for name, path in negatives.items()}
    annotations |= {name: MaskFileAnnotation(path, selection) for name, path in with_masks.pairs.items()}
    for name, path in images.items():
        dataset.samples.append(Sample(name, path, annotations.get(name), with_clean.pairs.get(name)))

    dataset.problems.extend(with_masks.ambiguous + with_clean.ambiguous)
    missing = [] if unlabelled else [path for name, path in with_masks.left_only.items() if name not in annotations]
    if masks or annotations:
        report_unpaired(dataset, "images without a mask", missing, _MISSING_MASK_REMEDY)
    elif missing:
        dataset.problems.append(f"{root}: no masks here for its {len(missing)} images. {_MISSING_MASK_REMEDY}.")
    report_unpaired(dataset, "masks without an image", with_masks.right_only.values(), _ORPHAN_REMEDY)
    report_unpaired(dataset, "clean frames without an image", with_clean.right_only.values(), _ORPHAN_REMEDY)

    for declaration, count in Counter(negatives.values()).items():
        dataset.notes.append(f"{count} frames are declared polyp-free by {declaration}")
    if layout.skipped:
        dataset.notes.append(f"skipped {format_list(layout.skipped, 5)}")
    if clean and (names := with_clean.left_only):
        dataset.notes.append(f"{len(names)} images have no clean frame: {format_list(names, 5)}")
    return dataset


def _read_embedded_names(mask_paths: Iterable[Path]) -> dict[str, MaskValue]:
    """Return the class names in the header of the first readable mask."""
    for path in mask_paths:
        with suppress(FileError), open_image(path) as image:  # `check_datasets` reports unreadable files
            return parse_embedded_names(image)
    return {}


def _check_value_labels(root: Path, selection: LabelSelection) -> None:
    """Raise UsageError if none of an option's labels can match a mask image."""
    for option, labels in ((selection.option, selection.labels), ("--ignore-label", selection.ignore_labels)):
        if labels and not selection.resolve_values(labels):
            prefix = f"{list(selection.classes)[-1]}=" if option == "--classes" else ""
            names = f", or one of: {format_list(selection.label_map, 100)}" if selection.label_map else ""
            expected = f"a value ({option} {prefix}255) or a colour ({prefix}red, {prefix}#ff0000){names}"
            raise UsageError(f"{root}: its masks are images, so {option} takes {expected}.")


def _pair_class_files(
    layout: DirectoryLayout, images: dict[str, Path], selection: LabelSelection, dataset: Dataset
) -> dict[str, Annotation]:
    """Return the annotations of the `images` that have masks_NAME/ directories. Appends to `dataset`'s messages."""
    if not find_names(selection.labels, layout.class_files):
        cause = f"no class is called {format_list(selection.labels)}" if selection.labels else "no class is selected"
        choices = format_list(layout.class_files, 100)
        dataset.problems.append(f"{layout.root}: {cause}; give --classes with its masks_NAME/ directories: {choices}")
        return {}
    images = {name: path for name, path in images.items() if path in layout.class_roots}
    files: dict[str, dict[str, Path]] = {name: {} for name in images}
    for class_name, class_files in layout.class_files.items():
        pairing = pair_files(images, name_files(class_files))
        dataset.problems.extend(pairing.ambiguous)
        report_unpaired(dataset, "masks without an image", pairing.right_only.values(), _ORPHAN_REMEDY)
        # A frame whose pairing is ambiguous is dropped, so that it does not count as free of the class.
        files = {name: files[name] for name in files if name in pairing.pairs or name in pairing.left_only}
        for name in pairing.pairs.keys() & files.keys():
            files[name][class_name] = pairing.pairs[name]
    if count := sum(not frame_files for frame_files in files.values()):
        dataset.notes.append(f"{count} images have no file in any masks_NAME/ directory, and count as negatives")
    return {name: ClassFilesAnnotation(layout.class_roots[images[name]], files[name], selection) for name in files}
