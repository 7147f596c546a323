"""Decoding one compressed DICOM frame by the codestream's own parameters, since the DICOM header is often wrong."""

from collections.abc import Iterator
from typing import Any

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

_APP0, _APP14, _START_OF_SCAN, _LOSSLESS_FRAME, _JPEG_LS_FRAME = 0xE0, 0xEE, 0xDA, 0xC3, 0xF7
_FRAME_MARKERS = {*range(0xC0, 0xD0), _JPEG_LS_FRAME} - {0xC4, 0xC8, 0xCC}
_JPEG_2000_SIGNATURE = b"\xff\x4f\xff\x51"
_MAX_YCBCR_RATIO, _MIN_RGB_RATIO = 1.15, 1.6
"""Chroma detail read as YCbCr over that read as RGB. Endoscopic frames give under 1.1 in YCbCr, over 1.8 in RGB."""


class UnknownCodestreamError(Exception):
    """The frame is not JPEG, JPEG-LS, JPEG 2000 or JPEG XL."""


def decode_codestream(data: bytes, is_declared_ycbcr: bool, max_byte_count: int) -> tuple[NDArray[Any], bool]:
    """Return the samples of the frame `data`, (H, W) or (H, W, 3), and whether they are YCbCr.

    `is_declared_ycbcr` is from the DICOM header. The codec raises if the samples exceed `max_byte_count`.
    """
    buffer: Any = np.empty(max_byte_count, np.uint8).data
    if data.startswith(b"\xff\xd8"):
        return _decode_jpeg(data, is_declared_ycbcr, buffer)
    if imagecodecs.jpegxl_check(data):
        return imagecodecs.jpegxl_decode(data, out=buffer), False
    if _JPEG_2000_SIGNATURE not in data[:65536]:
        raise UnknownCodestreamError
    # The decoder inverts the multiple component transform that the COD segment names, and converts JP2's sYCC.
    is_converted = not data.startswith(_JPEG_2000_SIGNATURE) or data[data.index(b"\xff\x52", 42) + 8] != 0
    return imagecodecs.jpeg2k_decode(data, planar=False, out=buffer), is_declared_ycbcr and not is_converted


def _decode_jpeg(data: bytes, is_declared_ycbcr: bool, buffer: Any) -> tuple[NDArray[Any], bool]:
    segments = list(_read_segments(data))
    frame_marker, frame_header = next(segment for segment in segments if segment[0] in _FRAME_MARKERS)
    if b"\xff\xd9" not in data[data.rindex(b"\xff\xda") :]:  # libjpeg would fill the missing rows with gray
        raise EOFError
    if frame_marker == _JPEG_LS_FRAME:
        samples = imagecodecs.jpegls_decode(data, out=buffer)
        is_planar = samples.ndim == 3 and samples.shape[2] != 3
        return np.moveaxis(samples, 0, -1) if is_planar else samples, is_declared_ycbcr
    if frame_header[5] != 3:
        return imagecodecs.jpeg8_decode(data, out=buffer), False
    samples = imagecodecs.jpeg8_decode(data, colorspace="RGB", outcolorspace="RGB", out=buffer)  # converts nothing
    if len(set(frame_header[7::3])) > 1:  # only chroma is ever subsampled
        return samples, True
    is_marked_ycbcr = _read_ycbcr_markers(segments, frame_header[6::3])
    if is_marked_ycbcr == is_declared_ycbcr or (is_marked_ycbcr is None and is_declared_ycbcr):
        return samples, is_declared_ycbcr
    is_lossy = frame_marker != _LOSSLESS_FRAME
    return samples, _is_ycbcr_content(samples, frame_header[0], default=bool(is_marked_ycbcr) and is_lossy)


def _read_segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and payload of each JPEG segment before the first scan."""
    offset = 2
    while (marker := data[(offset := data.index(b"\xff", offset)) + 1]) != _START_OF_SCAN:
        if marker == 0xFF:  # a fill byte
            offset += 1
            continue
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        yield marker, data[offset + 4 : end]
        offset = end


def _read_ycbcr_markers(segments: list[tuple[int, bytes]], component_ids: bytes) -> bool | None:
    """Return whether the JPEG declares YCbCr (True), RGB (False) or neither (None)."""
    for marker, payload in segments:
        if marker == _APP14 and payload.startswith(b"Adobe") and len(payload) >= 12:
            return payload[11] != 0
    if component_ids.upper() == b"RGB":
        return False
    return any(marker == _APP0 and payload.startswith(b"JFIF") for marker, payload in segments) or None


def _is_ycbcr_content(samples: NDArray[Any], bit_depth: int, default: bool) -> bool:
    """Resolve conflicting declarations: in the right color space, a photograph is in gamut with smooth chroma."""
    subsampled = samples[::4, ::4].astype(np.float32) / (2**bit_depth - 1)
    if np.mean(np.abs(cv2.cvtColor(subsampled.take((0, 2, 1), axis=2), cv2.COLOR_YCrCb2RGB) - 0.5) > 0.6) > 0.03:
        return False
    gradients = np.diff(subsampled, axis=1, append=subsampled[:, -1:])
    as_ycbcr = np.abs(gradients[..., 1:]).sum()
    as_rgb = np.abs(cv2.cvtColor(gradients, cv2.COLOR_RGB2YCrCb)[..., 1:] - 0.5).sum()
    return bool(as_ycbcr <= _MIN_RGB_RATIO * as_rgb if default else as_ycbcr < _MAX_YCBCR_RATIO * as_rgb)
