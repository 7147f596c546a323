"""Perceptual hashes that match a frame after re-encoding, resizing or padding."""

import base64
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Pixels
from endolens.core.errors import EndolensError
from endolens.media.field_of_view import find_field
from endolens.media.resizing import resize_image

HASH_BYTES = 16
MAX_HAMMING_DISTANCE = 24
"""Hashes that differ in at most this many bits are near-duplicates. `benchmarks/hashes.py` measures the choice."""
_PREFIX = "dct3:"
_THUMBNAIL_SIZE = 64
_CENTRE_BOX = Box(12, 8, 52, 40)
"""Excludes the border and the lower corners' insets, which all frames of one endoscope model have in common."""
_MAX_NESTED_MARGINS = 3
_SQUARED_FREQUENCIES = (np.indices(_CENTRE_BOX.size[::-1]) ** 2).sum(axis=0)
_LOW_FREQUENCY_INDICES = np.argsort(_SQUARED_FREQUENCIES, axis=None, kind="stable")[1:129]
_BLANK_HASH = bytes(HASH_BYTES)


def compute_frame_hash(pixels: Pixels) -> bytes:
    """Return the signs of the 128 lowest DCT frequencies of the centre of the field of view in RGB `pixels`."""
    for _ in range(_MAX_NESTED_MARGINS):  # black padding may surround the recording's own dark grey margin
        field = find_field(pixels)
        if field.size == pixels.shape[1::-1]:
            break
        pixels = pixels[field.slices]
    thumbnail = resize_image(pixels, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)[_CENTRE_BOX.slices].astype(np.float32)
    if grey.std() < 1:
        return _BLANK_HASH
    texture = np.tanh((grey - cv2.GaussianBlur(grey, (0, 0), 3)) / 4)  # saturated, so that no edge dominates
    return np.packbits(cv2.dct(texture).ravel()[_LOW_FREQUENCY_INDICES] > 0).tobytes()


def pack_hashes(hashes: Iterable[bytes]) -> str:
    """Return the distinct, non-blank `hashes` as one string for a model's metadata."""
    return _PREFIX + base64.b64encode(b"".join(sorted(set(hashes) - {_BLANK_HASH}))).decode()


def unpack_hashes(packed: str) -> list[bytes]:
    """Return the hashes in `packed`, or none if another algorithm made them. Raises EndolensError."""
    if not packed.startswith(_PREFIX):
        return []
    try:
        rows = np.frombuffer(base64.b64decode(packed.removeprefix(_PREFIX), validate=True), f"V{HASH_BYTES}")
    except ValueError as error:
        raise EndolensError(f"The model's hashes of its training frames are damaged ({error}).") from error
    return rows.tolist()


def find_near_duplicates(hashes: Sequence[bytes], packed: str) -> list[bool]:
    """Return, for each of `hashes`, whether `packed` holds a near-duplicate. Blank frames match nothing."""
    return list(map(HashIndex(unpack_hashes(packed)).has_match, hashes))


class HashIndex:
    """Frame hashes to search for near-duplicates. Blank frames match nothing."""

    def __init__(self, hashes: Sequence[bytes]) -> None:
        self._planes = np.frombuffer(b"".join(hashes), np.uint64).reshape(-1, HASH_BYTES // 8).T.copy()
        self._is_textured = self._planes.any(axis=0)

    def __len__(self) -> int:
        return int(self._planes.shape[1])

    def find_matches(self, frame_hash: bytes) -> NDArray[np.bool_]:
        """Return whether each hash of the index is a near-duplicate of `frame_hash`."""
        distances = np.bitwise_count(self._planes ^ np.frombuffer(frame_hash, np.uint64)[:, None]).sum(0, np.uint8)
        return np.asarray((distances <= MAX_HAMMING_DISTANCE) & self._is_textured & (frame_hash != _BLANK_HASH))

    def has_match(self, frame_hash: bytes) -> bool:
        """Return whether the index holds a near-duplicate of `frame_hash`."""
        return bool(self.find_matches(frame_hash).any())
