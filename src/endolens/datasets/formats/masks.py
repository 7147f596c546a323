"""Mask images: binary, grey, colour, palette or alpha, lossless or lossy."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from endolens.core.arrays import Box, Mask
from endolens.core.errors import FileError
from endolens.core.names import format_list
from endolens.datasets.formats import soft_masks
from endolens.datasets.labels import (
    LabelSelection,
    MaskValue,
    create_selection,
    format_value,
    make_colour_value,
    to_rgb,
)
from endolens.media.images import apply_exif_orientation, encode_image, open_image, seek_only_frame

_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
_VOC_VOID_INDEX, _VOC_VOID_COLOUR = 255, (224, 224, 192)

PaletteIndices = dict[MaskValue, int]
"""The index of each colour in a colour palette. Empty for any other image."""


class BoxLabel(NamedTuple):
    """An object that has a bounding box and no outline."""

    class_index: int
    """The index of its plane in `Target.mask`, or 0 without classes."""
    box: Box


class Target(NamedTuple):
    """A frame's mask, and the values that it was selected from."""

    mask: Mask
    """(H, W) or, with classes, (C, H, W)."""
    values: tuple[str, ...] = ()
    """The class values, colours or categories in the frame, without the background."""
    matched: tuple[str, ...] = ()
    """The labels that matched in the frame."""
    ignored: Mask | None = None
    """The (H, W) pixels that count in no loss or metric, or None if there are none. `mask` is False on them."""
    note: str = ""
    """An assumption that reading the annotation made, for the user to check."""
    boxes: tuple[BoxLabel, ...] = ()
    """The objects without an outline. They are not in `mask`, so their planes have no pixel-level ground truth."""

    def get_boxes(self, class_index: int) -> list[Box]:
        """Return the boxes of the plane `class_index`."""
        return [label.box for label in self.boxes if label.class_index == class_index]

    def with_ignored(self, ignored: Mask | None) -> "Target":
        """Return a copy in which the (H, W) pixels `ignored` are ignored."""
        if ignored is None or not ignored.any():
            return self
        return self._replace(mask=self.mask & ~ignored, ignored=ignored)


class _DecodedMask(NamedTuple):
    path: Path
    samples: NDArray[Any]
    palette_indices: PaletteIndices
    is_lossy: bool


def read_target(
    path: Path, labels: Sequence[str] = (), ignore_labels: Sequence[str] = (), classes: Sequence[str] = ()
) -> Target:
    """Read the mask image at `path`. Raises FileError.

    Args:
        path: An image in any format and bit depth, which may be lossy or have anti-aliased edges.
        labels: The values or colours of the target. By default, all but the background.
        ignore_labels: Those that are neither target nor background, in addition to Pascal VOC's void.
        classes: Instead of `labels`, NAME or NAME=LABEL for each plane of a (C, H, W) mask.
    """
    return read_mask_file(path, create_selection(labels, ignore_labels, classes))


def read_mask_file(path: Path, selection: LabelSelection) -> Target:
    """As `read_target`, with a validated `selection`."""
    with open_image(path) as image:
        is_lossy = image.format in _LOSSY_FORMATS
        seek_only_frame(image, path)
        if label_map := parse_embedded_names(image):
            selection = replace(selection, label_map=label_map)
        samples, palette_indices = _decode_samples(image, path)

    ignored, ignored_values = None, selection.resolve_values(selection.ignore_labels)
    has_void = palette_indices.get(_VOC_VOID_COLOUR) == _VOC_VOID_INDEX
    if has_void and {_VOC_VOID_INDEX, _VOC_VOID_COLOUR}.isdisjoint(selection.resolve_values(selection.labels)):
        ignored_values.append(_VOC_VOID_COLOUR)
    if ignored_values and not is_lossy:  # removed first, since an ignored border around a class resembles a soft edge
        index_map, values = _index_values(samples)
        ignored = _match_values(values, ignored_values, palette_indices)[index_map]
        samples, ignored_values = samples.copy(), []
        samples[ignored] = _find_fill_value(samples, ignored)
    decoded = _DecodedMask(path, samples, palette_indices, is_lossy)
    return _select_values(decoded, selection, ignored_values).with_ignored(ignored)


def parse_embedded_names(image: Image.Image) -> dict[str, MaskValue]:
    """Return the palette index of each class name in the PNG text chunk `classes`, which `predict` writes."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(names := json.loads(image.info["classes"]), list):
            return {str(name): index for index, name in enumerate(names, 1)}
    return {}


def encode_target(mask: Mask, ignored: Mask | None) -> bytes:
    """Return a PNG of 0 and 255 or, with `ignored` pixels, a palette PNG that has them as Pascal VOC's void."""
    if ignored is None:
        return encode_image(mask, ".png")
    image, file = Image.fromarray(np.where(ignored, _VOC_VOID_INDEX, mask).astype(np.uint8)), io.BytesIO()
    image.putpalette([0, 0, 0, *(255, 255, 255) * (_VOC_VOID_INDEX - 1), *_VOC_VOID_COLOUR])
    image.save(file, "PNG")
    return file.getvalue()


def _match_values(
    values: Sequence[MaskValue], expected: Sequence[MaskValue], palette_indices: PaletteIndices, tolerance: int = 0
) -> Mask:
    """Return, for each of `values`, whether it is within `tolerance` of one of `expected`, or its index is one."""
    is_match = np.array([palette_indices.get(value) in expected for value in values])
    for other in expected:
        is_match |= np.abs(np.subtract(list(map(to_rgb, values)), to_rgb(other))).max(axis=1) <= tolerance
    return is_match


def _find_fill_value(samples: NDArray[Any], ignored: Mask) -> Any:
    """Return a value for the `ignored` pixels that adds no class: black, unless no other pixel is black."""
    if ignored.all() or not (levels := soft_masks.compute_brightness(samples)[~ignored]).all():
        return 0
    return samples[~ignored][levels.argmin()]


def _select_values(image: _DecodedMask, selection: LabelSelection, ignored_values: Sequence[MaskValue]) -> Target:
    path, samples, palette_indices, is_lossy = image
    labels, selected_values = selection.labels, selection.resolve_values(selection.labels)
    if not (labels or ignored_values) and samples.ndim == 2 and (target := _read_binary_mask(samples, is_lossy)):
        return target
    brightness = soft_masks.compute_brightness(samples)
    is_exact = not is_lossy and bool(selection.classes) and _has_exact_classes(image, selected_values)
    if not is_exact and (is_lossy or soft_masks.has_soft_edges(brightness)):
        scaled = samples if samples.dtype == np.uint8 else (samples * (255 / brightness.max())).round().astype(np.uint8)
        index_map, values = soft_masks.classify_pixels(scaled, [*selected_values, *ignored_values], path)
        tolerance = soft_masks.NOISE_LEVEL
    else:
        (index_map, values), tolerance = _index_values(samples), 0

    def match_labels(labels: Sequence[str]) -> Mask:
        return _match_values(values, selection.resolve_values(labels), palette_indices, tolerance)

    is_background = _find_background(values, palette_indices)
    is_ignored = _match_values(values, ignored_values, palette_indices, tolerance)
    names = tuple(map(format_value, compress(values, ~is_background & ~is_ignored)))
    if not labels and not is_background.any() and len(values) > 1:
        raise FileError(path, f"no value is black, so the background is unknown; give --label: {format_list(names)}")
    planes = [(match_labels(group) if group else ~is_background)[index_map] for group in selection.plane_labels]
    target = Target(selection.stack_planes(planes), names, tuple(each for each in labels if any(match_labels([each]))))
    return target.with_ignored(is_ignored[index_map] if any(is_ignored) else None)


def _has_exact_classes(image: _DecodedMask, class_values: Sequence[MaskValue]) -> bool:
    """Whether `class_values` are palette indices or cover every value, so that a thin class is not a soft edge."""
    if image.palette_indices and all(isinstance(value, int) for value in class_values):
        return True
    return set(_index_values(image.samples)[1]) <= {0, *class_values}


def _find_background(values: Sequence[MaskValue], palette_indices: PaletteIndices) -> Mask:
    """Return, for each of `values`, whether it is black or, if none is, palette index 0."""
    return np.array([value == 0 or (0 not in values and palette_indices.get(value) == 0) for value in values])


def _read_binary_mask(grey: NDArray[Any], is_lossy: bool) -> Target | None:
    """A fast path for black and one other level, or black and white with faint noise. Otherwise return None."""

    def has_levels(low: Any, high: Any) -> bool:
        return cv2.hasNonZero(cv2.inRange(grey, low, high))

    if not (max_level := int(grey.max())):
        return Target(np.zeros(grey.shape, bool))
    if grey.dtype != np.uint8:
        return None
    if not is_lossy and not has_levels(1, max_level - 1):
        return Target(grey > 0, (str(max_level),))
    dark, light = soft_masks.NOISE_LEVEL, 255 - soft_masks.NOISE_LEVEL
    if max_level > light and not has_levels(dark, light) and (is_lossy or has_levels(light, max_level - 1)):
        return Target(grey > 128, ("255",))
    return None


def _decode_samples(image: Image.Image, path: Path) -> tuple[NDArray[Any], PaletteIndices]:
    """Return (H, W) integers, or (H, W, 3) RGB if `image` has colour, and the palette indices."""
    if isinstance(image, PngImageFile) and image.mode == "RGB" and ";16" in str(image.tile):
        # Pillow keeps only the high byte, which would zero small class values.
        samples_16 = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
        if samples_16 is not None and samples_16.max() < 256:
            image = Image.fromarray(samples_16.astype(np.uint8))
    image = apply_exif_orientation(image)
    if image.mode.startswith(("I", "F")):
        return _to_unsigned(np.asarray(image), path), {}
    indices: PaletteIndices = {}
    if image.mode == "P":
        palette = (image.getpalette() or []) + [0] * 768
        used_indices = [index for index, count in enumerate(image.histogram()) if count]
        colours = {make_colour_value(*palette[3 * index : 3 * index + 3]): index for index in used_indices}
        if list(colours) == [0] and len(used_indices) > 1:  # class indices with an all-black palette
            return np.asarray(image), {}
        if any(isinstance(colour, tuple) for colour in colours):
            indices = colours
    if image.has_transparency_data and image.mode not in ("1", "L", "RGB"):
        samples = _flatten_alpha(np.asarray(image.convert("RGBA")))
    elif image.mode in ("L", "RGB"):
        samples = np.asarray(image)
    else:
        samples = np.asarray(image.convert("L" if image.mode == "1" else "RGB"))
    if samples.ndim == 3:
        red, green, blue = cv2.split(samples)
        if np.array_equal(red, green) and np.array_equal(red, blue):
            return red, indices
    return samples, indices


def _flatten_alpha(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the opaque colours, or the alpha channel if they are black or photographic."""
    colour, alpha = np.ascontiguousarray(rgba[..., :3]), np.ascontiguousarray(rgba[..., 3])
    if alpha.min() == alpha.max():
        is_blank = not alpha.any() and (colour == colour[0, 0]).all()
        return alpha if is_blank else colour
    visible = colour * (alpha > soft_masks.get_threshold(int(alpha.max())))[..., None]
    is_cut_out = Image.fromarray(visible).getcolors(256) is None
    return alpha if is_cut_out or not visible.any() else visible


def _to_unsigned(samples: NDArray[Any], path: Path) -> NDArray[Any]:
    if not 0 <= samples.min() <= samples.max() < 2**31:
        raise FileError(path, "the mask holds negative or undefined values; save it with 0 as the background")
    if samples.dtype.kind == "f":
        is_normalised = samples.max() <= 1 and (samples % 1).any()
        samples = (samples * (255 if is_normalised else 1)).round()
    return samples.astype(np.uint8 if samples.max() < 256 else np.uint32)


def _index_values(samples: NDArray[Any]) -> tuple[NDArray[Any], list[MaskValue]]:
    """Return each pixel's index into the list of distinct values, and that list."""
    is_rgb = samples.ndim == 3
    codes = cv2.cvtColor(samples, cv2.COLOR_RGB2RGBA).view("<u4")[..., 0] if is_rgb else samples
    flat = codes.ravel()
    unique = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))  # one sample per run is enough
    values = [make_colour_value(*code.to_bytes(4, "little")[:3]) if is_rgb else code for code in unique.tolist()]
    return np.searchsorted(unique, codes), values
