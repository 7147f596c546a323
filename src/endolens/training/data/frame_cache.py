"""Frames decoded once, cropped and resized as in prediction, then kept on the device or streamed from disk."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endolens.core.arrays import Box, Pixels
from endolens.core.parallel import map_in_order
from endolens.core.progress import track_progress
from endolens.datasets.samples import Sample
from endolens.inference.redaction import redact_image
from endolens.media.field_of_view import find_field
from endolens.media.resizing import resize_image
from endolens.training.data.box_labels import rasterise_box_labels
from endolens.training.data.tensor_cache import CacheLocation, TensorCache


class CachedBatch(NamedTuple):
    images: Tensor
    """(B, 3, size, size) uint8. If any frame has a real clean image there are six channels, the clean ones first."""
    labels: Tensor
    """(B, classes + 1, size, size) uint8, from 0 to 255: each class's mask, then the pixels of unknown truth."""
    is_paired: Tensor
    """(B, 1, 1, 1) bool: whether the frame has a real clean image."""


class FrameCache:
    """The frames of `samples` at `size` × `size`.

    Attributes:
        field_fractions: (frames,): the area of the field of view, as a fraction of the whole frame.
        truth_fractions: (frames, classes): the area of each class's mask, as a fraction of the whole frame.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        size: int,
        location: CacheLocation,
        class_count: int = 1,
        *,
        crop: bool = True,
        redact: bool = False,
    ) -> None:
        self.size, self.crop, self.device, self.redact = size, crop, location.device, redact
        self.is_paired = np.array([sample.clean is not None for sample in samples])
        self.has_pairs = bool(self.is_paired.any())
        self.field_fractions, self.truth_fractions = np.zeros(len(samples)), np.zeros((len(samples), class_count))
        self.cache = TensorCache(self._decode_frames(samples), len(samples), location)

    def __len__(self) -> int:
        return len(self.is_paired)

    def get_batch(self, indices: NDArray[np.int64]) -> CachedBatch:
        """Return the frames at `indices` on the device, without synchronising with it."""
        images, labels = self.cache.get_rows(indices).tensor_split([6 if self.has_pairs else 3], dim=1)
        is_paired = torch.from_numpy(self.is_paired[indices]).view(-1, 1, 1, 1)
        return CachedBatch(images, labels, is_paired.to(self.device, non_blocking=True))

    def _decode_frames(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        with track_progress("Loading", len(samples)) as advance:
            for index, (planes, field, truths) in enumerate(map_in_order(self._read_sample, samples)):
                self.field_fractions[index], self.truth_fractions[index] = field, truths
                yield torch.from_numpy(planes)
                advance(1)

    def _read_sample(self, sample: Sample) -> tuple[Pixels, float, NDArray[np.float64]]:
        image, clean = sample.read_images()
        frame = Box.from_size(image.shape[1], image.shape[0])
        field = find_field(image) if self.crop else frame

        def crop_and_resize(pixels: Pixels) -> Pixels:
            return resize_image(pixels[field.slices], self.size, self.size)

        images = [image if clean is None else clean, image] if self.has_pairs else [image]
        colors = [crop_and_resize(redact_image(each) if self.redact else each).transpose(2, 0, 1) for each in images]
        labels = np.zeros((self.truth_fractions.shape[1] + 1, self.size, self.size), np.uint8)
        areas = np.zeros(len(labels) - 1)
        if sample.is_labelled:
            target = rasterise_box_labels(sample.read_target())
            for index, mask in enumerate(target.mask.reshape(-1, *image.shape[:2])):
                labels[index], areas[index] = crop_and_resize(mask * np.uint8(255)), np.count_nonzero(mask)
            if target.ignored is not None:  # rounding must not take the sum with a mask above 255
                labels[-1] = np.minimum(crop_and_resize(target.ignored * np.uint8(255)), 255 - labels.max(0))
        else:
            labels[-1] = 255
        return np.ascontiguousarray(np.concatenate([*colors, labels])), field.area / frame.area, areas / frame.area
