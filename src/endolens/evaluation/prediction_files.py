"""Reading another tool's predictions: probability maps or masks, in any of their usual encodings."""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Mask
from endolens.core.errors import FileError, UsageError
from endolens.core.names import format_list
from endolens.datasets.formats.masks import parse_embedded_names, read_target
from endolens.datasets.labels import find_names
from endolens.evaluation.classes import ScoredClasses
from endolens.media.images import apply_exif_orientation, check_image_size, open_image, seek_only_frame, to_rgb
from endolens.metrics.maps import ProbabilityMap

MAX_CLASS_INDEX = 7
_GRAY_RANGE = MAX_CLASS_INDEX + 1, 254


class PredictionReader:
    """A file of 0 and 1 is a mask among masks, but a low-probability map among maps: all of `files` decide which.

    Each file holds all of `classes` or, if that is None, one class.
    """

    def __init__(self, files: Sequence[Path], classes: ScoredClasses | None, ignore_labels: Sequence[str]) -> None:
        self._files, self._classes, self._ignore_labels = files, classes, ignore_labels
        self._labels = classes.labels[0] if classes else ()
        self._lock, self._scan_cached = threading.Lock(), cache(self._scan_files)
        self._notes, self._mask_values = set[str](), set[str]()

    def read_maps(self, path: Path) -> list[ProbabilityMap]:
        """Return the prediction of each class in `path`, at the file's own size. Raises FileError."""
        planes = self._read_class_masks(path, self._classes) if self._classes and self._classes.items else []
        try:
            return [ProbabilityMap.from_array(values) for values in planes or [self._read_single_map(path)]]
        except UsageError as error:
            raise FileError(path, str(error)) from error

    def list_notes(self) -> list[str]:
        """Return the assumptions that reading made, once every file is read."""
        notes = sorted(self._notes)
        if len(self._mask_values) > 1 and not self._labels:
            values = format_list(sorted(self._mask_values))
            notes.append(f"The predictions hold {values}, merged into one class. To select, give --classes NAME=VALUE.")
        return notes

    def _read_class_masks(self, path: Path, classes: ScoredClasses) -> list[Mask]:
        """Select `classes` by the file's own class names, or else by their labels, or else by their order.

        Returns nothing for a single class in a file without names, which may be a probability map.
        """
        if stored_names := _read_class_names(path):
            matches = [find_names([name], stored_names) for name in classes.names]
            if not all(matches):
                cause = f"its classes are {format_list(stored_names)}, not {format_list(classes.names)}"
                raise FileError(path, f"{cause}; give those names, as in --classes {stored_names[0]}=LABEL")
            if len(stored_names) > 1:
                self._notes.add("A mask of class indices has one class per pixel, so overlapping predictions are cut.")
            class_map = _read_class_map(path, len(stored_names), ())
            return [class_map == stored_names.index(match[0]) + 1 for match in matches]
        if len(classes.names) == 1:
            return []
        if all(classes.labels) and path.suffix.lower() != ".npy":
            return list(read_target(path, (), self._ignore_labels, classes.items).mask)
        legend = format_list(f"{index} as {name}" for index, name in enumerate(classes.names, 1))
        self._notes.add(f"The predictions were read as class indices: {legend}.")
        class_map = _read_class_map(path, len(classes.names), self._ignore_labels)
        return [class_map == index + 1 for index in range(len(classes.names))]

    def _read_single_map(self, path: Path) -> NDArray[Any]:
        values = _read_plane(path)
        if values is None:
            target = read_target(path, self._labels, self._ignore_labels)
            self._mask_values.update(target.values)
            return target.mask
        with self._lock:  # the threads share one scan of the files
            return self._decode_integers(values, path) if values.dtype.kind in "iu" else values

    def _decode_integers(self, values: NDArray[Any], path: Path) -> NDArray[Any]:
        maximum = int(values.max())
        if values.min() < 0 or maximum > 65535:
            raise FileError(path, "a prediction's integers must lie in 0..255 or 0..65535")
        if "255" in self._ignore_labels and maximum == 255 and not self._scan_cached(path.suffix, *_GRAY_RANGE):
            indices = np.where(values == 255, 0, values)
            if indices.any():  # class indices beside the ignore value, as in the masks
                values, maximum = indices, int(indices.max())
        if values.itemsize > 1 and (maximum > 255 or self._scan_cached(path.suffix, 256, 65534)):
            return values.astype(np.uint16)
        if not 0 < maximum <= MAX_CLASS_INDEX or self._scan_cached(path.suffix, *_GRAY_RANGE):
            return values.astype(np.uint8, copy=False)
        self._notes.add(
            "Predictions that contain only small integers were read as class indices, not as probabilities."
        )
        self._mask_values.update(str(index) for index in range(1, maximum + 1) if (values == index).any())
        if self._labels and self._scan_cached(path.suffix, 2, MAX_CLASS_INDEX):
            return np.isin(values, [int(label) for label in self._labels if label.isdecimal()])
        return values > 0

    def _scan_files(self, suffix: str, low: int, high: int) -> bool:
        """Return whether any file with `suffix` has a value in low..high. Among maps, the first usually does."""
        planes = (_read_plane(path) for path in self._files if path.suffix == suffix)
        return any(plane is not None and ((plane >= low) & (plane <= high)).any() for plane in planes)


def _read_class_names(path: Path) -> list[str]:
    """Return the class names that `endolens predict` stores in a palette PNG, or nothing for any other file."""
    if path.suffix.lower() != ".png":
        return []
    with open_image(path) as image:
        return list(parse_embedded_names(image))


def _read_class_map(path: Path, class_count: int, ignore_labels: Sequence[str]) -> NDArray[Any]:
    """Return the (H, W) palette indices or grey values. Raises FileError unless each is 0, a class or ignored."""
    if path.suffix.lower() == ".npy":
        values = _read_array(path)
    else:
        with open_image(path) as image:
            seek_only_frame(image, path)
            values = np.asarray(apply_exif_orientation(image))
    expected = [*range(class_count + 1), *(int(label) for label in ignore_labels if label.isdecimal())]
    if values.ndim != 2 or not np.isin(values, expected).all():
        raise FileError(
            path,
            f"expected class indices in 0..{class_count}; for other values or colours give --classes NAME=LABEL,..., "
            "and for probability maps use a subdirectory for each class",
        )
    return values


def _read_plane(path: Path) -> NDArray[Any] | None:
    """Return the file's grey values, or None if its content is in colours, a palette or transparency."""
    if path.suffix.lower() == ".npy":
        return _read_array(path)
    with open_image(path) as image:
        seek_only_frame(image, path)
        if image.mode == "L" or image.mode.startswith(("I", "F")):
            return np.asarray(apply_exif_orientation(image))
        red, green, blue = cv2.split(to_rgb(image))
    return red if red.any() and np.array_equal(red, green) and np.array_equal(red, blue) else None


def _read_array(path: Path) -> NDArray[Any]:
    try:
        values = np.lib.format.open_memmap(path, mode="r").squeeze()
    except (ValueError, OSError) as error:
        raise FileError(path, f"not a NumPy array of numbers ({error})") from error
    if values.ndim != 2 or not values.size:
        raise FileError(path, f"a prediction must be (height, width), got {values.shape}")
    check_image_size(path, *values.shape[::-1])
    return np.array(values, order="C")
