"""PNG through ISA-L. With the zlib in OpenCV, a 1080p frame takes longer to save than to analyse."""

import struct

import numpy as np
from isal import isal_zlib

from endolens.core.arrays import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GRAY, _RGB = 0, 2
_UP_FILTER = 2
"""The PNG filter with the best compression of endoscopic frames for its cost."""


def encode_png(pixels: Pixels) -> bytes:
    """Return the PNG bytes of (H, W, 3) RGB or (H, W) gray uint8 `pixels`."""
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    scanlines = np.empty((height, 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0], scanlines[0, 1:] = _UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    header = struct.pack(">IIBBBBB", width, height, 8, _RGB if pixels.ndim == 3 else _GRAY, 0, 0, 0)
    parts = [_SIGNATURE]
    for chunk_type, data in ((b"IHDR", header), (b"IDAT", isal_zlib.compress(scanlines.data, 1)), (b"IEND", b"")):
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
        parts += [len(data).to_bytes(4), chunk_type, data, checksum.to_bytes(4)]
    return b"".join(parts)
