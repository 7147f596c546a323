"""A dataset and its samples. Files are decoded on demand."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from endolens.core.arrays import Box, Mask, Pixels
from endolens.core.errors import FileError
from endolens.datasets.formats.masks import BoxLabel, Target, read_mask_file
from endolens.datasets.labels import LabelSelection
from endolens.media.images import apply_exif_orientation, open_image, read_image, seek_only_frame

Shape = tuple[int, int]
"""Height and width."""
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class ImageHeader(NamedTuple):
    """An image's `shape` after its EXIF `orientation` is applied."""

    shape: Shape
    orientation: int

    @property
    def is_transposed(self) -> bool:
        """Whether the EXIF orientation swaps the stored width and height."""
        return self.orientation in _TRANSPOSING_ORIENTATIONS


class Annotation(Protocol):
    """The source of a frame's mask."""

    @property
    def path(self) -> Path: ...

    def read(self, header: ImageHeader) -> Target:
        """Return the target at the annotation's own size or, if it has none, at the size in the image's `header`."""


class MaskFileAnnotation(NamedTuple):
    """A mask image."""

    path: Path
    selection: LabelSelection

    def read(self, header: ImageHeader) -> Target:
        return read_mask_file(self.path, self.selection)


class EmptyAnnotation(NamedTuple):
    """The empty mask of a frame that the directory at `path` declares to be polyp-free."""

    path: Path
    selection: LabelSelection = LabelSelection()

    def read(self, header: ImageHeader) -> Target:
        return Target(self.selection.stack_planes([np.zeros(header.shape, bool) for _ in self.selection.plane_labels]))


def read_header(path: Path) -> ImageHeader:
    """Return the header of the image at `path`, without decoding it. Raises FileError."""
    with open_image(path) as image:
        seek_only_frame(image, path)
        # PngImageFile.getexif decodes the pixels to find trailing EXIF data; the base method does not.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        swap_axes = orientation in _TRANSPOSING_ORIENTATIONS and not isinstance(image, TiffImagePlugin.TiffImageFile)
        return ImageHeader(image.size if swap_axes else (image.height, image.width), orientation)


def _orient_mask(mask: Mask, orientation: int) -> Mask:
    """Apply an EXIF `orientation` to a mask from a tool that does not read that tag."""
    if mask.ndim == 3:
        return np.stack([_orient_mask(plane, orientation) for plane in mask])
    stored = Image.fromarray(mask)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(apply_exif_orientation(stored).convert("L")) > 0


def _orient_box(box: Box, stored_shape: Shape, orientation: int) -> Box:
    mask = np.zeros(stored_shape, bool)
    mask[box.slices] = True
    return Box.from_rect(*cv2.boundingRect(_orient_mask(mask, orientation).view(np.uint8)))


class SampleArrays(NamedTuple):
    """A frame's (H, W, 3) RGB `image` and `clean` target, and its (H, W) or, with classes, (C, H, W) `mask`."""

    image: Pixels
    mask: Mask | None
    clean: Pixels | None


@dataclass(frozen=True, eq=False)
class Sample:
    """One frame of a dataset. Its methods raise FileError for an unreadable file or a size mismatch."""

    name: str
    """The image's path inside the dataset, without its suffix."""
    image: Path
    annotation: Annotation | None = None
    clean: Path | None = None
    """The restoration target."""
    group: str | None = None
    """The video or procedure of the frame, if its annotation format names one. It is the default unit of a split."""

    @property
    def is_labelled(self) -> bool:
        return self.annotation is not None

    def read_header(self) -> ImageHeader:
        """Return the image's shape and orientation, without decoding it."""
        return read_header(self.image)

    def read_mask(self) -> Mask:
        """Return the upright (H, W) mask or, with classes, the (C, H, W) mask. Only the image's header is read."""
        return self.read_target().mask

    def read_target(self) -> Target:
        """Return the mask of `read_mask`, with the ignored pixels and the values found."""
        if self.annotation is None:
            raise FileError(self.image, "this frame has no mask")
        shape, orientation = header = self.read_header()
        target = self.annotation.read(header)
        if header.is_transposed and target.mask.shape[-2:] == shape[::-1] != shape:
            target = target._replace(
                mask=_orient_mask(target.mask, orientation),
                ignored=None if target.ignored is None else _orient_mask(target.ignored, orientation),
                boxes=tuple(BoxLabel(i, _orient_box(box, shape[::-1], orientation)) for i, box in target.boxes),
                note="the annotation has the image's stored size, and is rotated by the image's EXIF orientation",
            )
        self._check_shape(shape, "mask", self.annotation.path, target.mask.shape[-2:])
        return target

    def read_images(self) -> tuple[Pixels, Pixels | None]:
        """Return the image and its restoration target, if any, as (H, W, 3) RGB uint8."""
        image = read_image(self.image)
        if self.clean is None:
            return image, None
        clean = read_image(self.clean)
        self._check_shape(image.shape, "clean frame", self.clean, clean.shape)
        return image, clean

    def read(self) -> SampleArrays:
        """Return the image, its mask and its restoration target, all of one size."""
        image, clean = self.read_images()
        if self.annotation is None:
            return SampleArrays(image, None, clean)
        mask = self.read_mask()
        self._check_shape(image.shape, "mask", self.annotation.path, mask.shape[-2:])
        return SampleArrays(image, mask, clean)

    def _check_shape(self, expected: tuple[int, ...], kind: str, path: Path, actual: tuple[int, ...]) -> None:
        if expected[:2] != actual[:2]:
            sizes = f"the image is {expected[1]}x{expected[0]} but its {kind} {path} is {actual[1]}x{actual[0]}"
            raise FileError(self.image, f"{sizes}; save both at one size")


@dataclass(frozen=True)
class Dataset:
    """The samples of one directory or annotation export."""

    name: str
    directory: Path
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)
    """Lines for the user on how the directory was read."""
    problems: list[str] = field(default_factory=list)
    """Empty unless opened with `defer_problems`, when `samples` holds only the frames that could be paired."""
    category_names: list[str] = field(default_factory=list)
    """The labels that the dataset defines by name: COCO categories, masks_NAME/ directories or palette names."""
    class_directory_names: list[str] = field(default_factory=list)
    """The NAME of each masks_NAME/ directory that holds one class."""
    selection: LabelSelection = field(default_factory=LabelSelection)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each plane of the masks. Empty unless opened with `classes`."""
        return tuple(self.selection.classes)

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels of the target, or of all classes."""
        return self.selection.labels

    @property
    def ignore_labels(self) -> tuple[str, ...]:
        return self.selection.ignore_labels

    def __len__(self) -> int:
        return len(self.samples)
