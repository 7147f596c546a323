"""One masks_NAME/ directory of binary masks for each class. A frame with no file there does not have the class."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from endolens.core.arrays import Mask
from endolens.core.errors import FileError
from endolens.datasets.formats.masks import Target, read_mask_file
from endolens.datasets.labels import LabelSelection, find_names
from endolens.datasets.samples import ImageHeader


def parse_class_name(directory_name: str) -> str | None:
    """Return NAME if `directory_name` is masks_NAME."""
    match = re.fullmatch(r"masks?[_-](.+)", directory_name, re.IGNORECASE)
    return unquote(match[1]) if match else None


def format_directory_name(class_name: str) -> str:
    """Return masks_NAME for `class_name`, with the characters that a file system rejects percent-encoded."""
    escaped = re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda match: quote(match[0], safe=""), class_name)
    return "masks_" + re.sub(r"\.$", "%2E", escaped)


class ClassFilesAnnotation(NamedTuple):
    """A frame's mask `files` by class name, from the masks_NAME/ directories in `directory`."""

    directory: Path
    files: Mapping[str, Path]
    selection: LabelSelection

    @property
    def path(self) -> Path:
        return next((self.files[name] for name in find_names(self.selection.labels, self.files)), self.directory)

    def read(self, header: ImageHeader) -> Target:
        labels, ignore_labels = self.selection.labels, self.selection.ignore_labels
        names = find_names(labels, self.files) + find_names(ignore_labels, self.files)
        file_selection = LabelSelection(ignore_labels=ignore_labels)
        targets = {name: read_mask_file(self.files[name], file_selection) for name in names}
        shape = targets[names[0]].mask.shape if names else header.shape
        for name in names:
            if targets[name].mask.shape != shape:
                raise FileError(
                    self.files[name], f"its size differs from {self.files[names[0]]}; save both at one size"
                )

        def merge_masks(group: Sequence[str]) -> Mask:
            masks = [targets[name].mask for name in find_names(group, targets)]
            return np.any(masks, axis=0) if masks else np.zeros(shape, bool)

        ignored = merge_masks(ignore_labels)
        for target in targets.values():
            if target.ignored is not None:
                ignored |= target.ignored
        present = tuple(name for name in find_names(labels, targets) if targets[name].mask.any())
        mask = self.selection.stack_planes([merge_masks(group) for group in self.selection.plane_labels])
        return Target(mask, present, tuple(find_names(present, labels))).with_ignored(ignored)
